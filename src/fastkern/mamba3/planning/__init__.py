"""Plans the Mamba-3 kernels.

A call's sizes and offsets are run-time arguments, and a pointer promises only the alignment that
its kernel gains from. So a layer has few variants, and a first call compiles later calls' too.
"""
