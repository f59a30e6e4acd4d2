"""From sizes, strides and a `Gpu` to launches. None of it needs a GPU."""
