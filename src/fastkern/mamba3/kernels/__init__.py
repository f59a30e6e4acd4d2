"""The Mamba-3 kernels. `FORM` is a `planning.Form` in all of them."""
