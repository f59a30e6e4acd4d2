"""The kernels of a prefill's backward pass. `planning.backward` gives their order.

`d_name` is the gradient of `name`, and `TILING` is a `planning.backward.Tiling`. A chunk has a row
per token and rank. Rotated queries and keys are never stored: each kernel makes the pairs that it
needs from B and C, which the heads share. Nothing is added atomically. A parameter's gradient is
stored in `partial_name`, with a row for each chunk, and summed last.
"""
