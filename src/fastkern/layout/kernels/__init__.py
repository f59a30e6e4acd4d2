"""The layout kernels. All modules but `arguments` import Triton."""
