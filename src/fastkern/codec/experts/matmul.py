"""Sorted pairs times their experts' dense weights, with the gather and the scatter inside."""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import release_successor, wait_for_predecessor


@triton.jit
def grouped_matmul_kernel(
    out_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    out_strides: tl.tuple,
    x_strides: tl.tuple,
    bias_strides: tl.tuple,
    repeats: tl.int32,
    turns: tl.int32,
    IN_FEATURES: tl.constexpr,
    OUT_FEATURES: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    IN_STRIDE: tl.constexpr,
    X_VECTOR: tl.constexpr,
    OUT_VECTOR: tl.constexpr,
    TILE: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """`turns` programs share an expert's tiles of pairs. Row strides count vectors."""
    expert = tl.program_id(1).to(tl.int64)
    output = tl.program_id(0) // turns * TILE.outputs + tl.arange(0, TILE.outputs)
    has_output = (output < OUT_FEATURES)[None, :]
    output = output.to(tl.int64)[None, :]
    weight_ptr += expert * EXPERT_STRIDE + output * OUT_STRIDE
    x_stride = 1 if X_VECTOR > 1 else x_strides[1]
    out_stride = 1 if OUT_VECTOR > 1 else out_strides[1]

    wait_for_predecessor(ARCH)
    release_successor(ARCH)
    first = tl.load(starts_ptr + expert) + tl.program_id(0) % turns * TILE.pairs
    end = tl.load(starts_ptr + expert + 1)
    while first < end:
        place = first + tl.arange(0, TILE.pairs)
        # Places past the end repeat the last, and are not stored.
        pair = tl.load(order_ptr + tl.minimum(place, end - 1))
        token_ptr = x_ptr + (pair // repeats * x_strides[0] * X_VECTOR)[:, None]
        sums = tl.zeros((TILE.pairs, TILE.outputs), tl.float32)
        for start in range(0, IN_FEATURES, TILE.depth):
            column = start + tl.arange(0, TILE.depth)
            inside = column < IN_FEATURES
            tokens = tl.load(token_ptr + column[None, :] * x_stride, inside[None, :], other=0.0)
            offsets = column.to(tl.int64)[:, None] * IN_STRIDE
            weights = tl.load(weight_ptr + offsets, inside[:, None] & has_output, other=0.0)
            sums = tl.dot(tokens, weights, sums)
        if bias_ptr is not None:
            offsets_of_bias = expert * bias_strides[0] + output * bias_strides[1]
            sums += tl.load(bias_ptr + offsets_of_bias, has_output).to(tl.float32)
        row_ptr = out_ptr + (pair * out_strides[0] * OUT_VECTOR)[:, None]
        tl.store(row_ptr + output * out_stride, sums, (place < end)[:, None] & has_output)
        first += turns * TILE.pairs
