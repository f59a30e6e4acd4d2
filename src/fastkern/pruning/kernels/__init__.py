"""The pruning kernels, in Triton and in CUDA C++."""
