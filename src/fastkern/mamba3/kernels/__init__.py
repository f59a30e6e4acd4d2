"""The Mamba-3 kernels. In all of them, `CONFIG` is a `planning.arguments.Config`."""
