"""The codec's ops on tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.codec import checks, planning, reference, samples
from fastkern.codec.planning import limits
from fastkern.runtime import autocast, program
from fastkern.runtime.checks import check_matches, check_memory
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.op import Batch, Op
from fastkern.runtime.registry import register

MAX_TOKENS = limits.MAX_TOKENS
SLAB_BYTES = 60_000_000
"""The most of a dense weight that a product holds at once."""
# A slab of whole cuBLAS tiles wastes none, and starts at an aligned column of the output.
_SLAB_ROW_MULTIPLE = 256

_STORED = dict.fromkeys(("codebooks", "indices", "scales"), "Tensor")
_PACKED = _STORED | dict.fromkeys(("row_scales", "signs"), "Tensor")

DECODE = Op("decode", _STORED, checks.decode, reference.decode, planning.decode)


@register(
    samples.decode,
    reference.decode,
    dtypes=[torch.float16],
    exact=True,
    max_sizes={"groups": 9, "bits": 4},
)
def decode(codebooks: Tensor, indices: Tensor, scales: Tensor, out: Tensor | None = None) -> Tensor:
    """Decodes N weights of S stages, which stay rotated. It sums in fp32 and rounds once.

    `w[8 * i + j] = scales[i // 256] * sum(codebooks[s, indices[s, i], j] for s in range(S))`

    Args:
        codebooks: fp16 `(S, 256, 8)`, where S is 2, 3 or 4.
        indices: uint8 `(S, N / 8)`, where 2048 divides N.
        scales: fp16 `(N / 2048, 1)` or `(N / 2048,)`.
        out: Receives the result, if given. It must not overlap the inputs.

    Returns:
        fp16 `(N,)`.

    Raises:
        TypeError: An argument is no tensor, or has another dtype.
        ValueError: A shape or device is wrong, or `out` overlaps an input.
    """
    call = DECODE.traced if is_dynamo_compiling() else DECODE.eager
    result: Tensor = call(out, codebooks, indices, scales)
    return result


def _fwht_backward(gradient: Tensor, x: Tensor, scale: float) -> Tensor:
    # The matrix is symmetric.
    return fwht(gradient, scale)


FWHT = Op(
    "fwht",
    {"x": "Tensor", "scale": "SymFloat"},
    checks.fwht,
    reference.fwht,
    planning.fwht,
    backward=_fwht_backward,
    batch=Batch(("x",), core_ndim=1),
)


@register(samples.fwht, reference.fwht, max_sizes={"batch": 3, "rows": 4, "width": 8192})
def fwht(x: Tensor, scale: float | None = None, out: Tensor | None = None) -> Tensor:
    """Applies the Walsh-Hadamard transform, in Sylvester order, to the last axis.

    Args:
        x: `(..., width)` in fp16, bf16 or fp32, where `width` is a power of two up to 32768.
        scale: Multiplies the result. The default, `width ** -0.5`, makes the transform orthonormal
            and its own inverse.
        out: Receives the result, if given. It must not overlap `x`.

    Returns:
        A tensor of `x`'s shape and dtype, summed in fp32 and rounded once.

    Raises:
        TypeError: `x` or `out` has another dtype, or `scale` is no number.
        ValueError: The width is not offered, `scale` is not finite in fp32, or `out` has another
            shape or device or overlaps `x`.
    """
    if scale is None:
        # The op's own check explains any input that has no width.
        width = x.shape[-1] if getattr(x, "ndim", 0) else 0
        scale = width**-0.5 if width else 1.0
    call = FWHT.traced if is_dynamo_compiling() else FWHT.eager
    result: Tensor = call(out, x, scale)
    return result


DEQUANTIZE = Op(
    "dequantize",
    {**_PACKED, "like": "Tensor"},
    checks.dequantize,
    reference.dequantize,
    planning.dequantize,
)


DEQUANTIZE_ROWS = Op(
    "dequantize_rows",
    {**_PACKED, "like": "Tensor", "first_row": "int", "rows": "int"},
    checks.dequantize_rows,
    reference.dequantize,
    planning.dequantize,
)


def max_tokens(signs: Tensor, is_on_grid: bool) -> int:
    """The most tokens that a layer with these signs multiplies without restoring its weight."""
    if not is_on_grid:
        return limits.max_off_grid_tokens(signs.numel())
    is_real = signs.is_cuda and type(signs) is Tensor
    has_warpgroups = is_real and program.describe_gpu(signs.get_device()).has_warpgroups
    return limits.max_grid_tokens(signs.numel(), has_warpgroups)


def _slab_rows(rows: int, row_bytes: int) -> int:
    """Cuts the rows into as few slabs as fit, of about equal size."""
    most = max(SLAB_BYTES // row_bytes, 1)
    multiple = _SLAB_ROW_MULTIPLE if rows > most >= _SLAB_ROW_MULTIPLE else 1
    slabs = cdiv(rows, most // multiple * multiple)
    return cdiv(rows, slabs * multiple) * multiple


def _dense_product(x: Tensor, packed: Sequence[Tensor], bias: Tensor | None, rows: int) -> Tensor:
    like, slab_rows = x.new_empty(0), _slab_rows(rows, x.shape[-1] * x.itemsize)
    if slab_rows == rows:
        return F.linear(x, DEQUANTIZE.execute(None, *packed, like), bias).contiguous()
    result, tokens = x.new_empty(*x.shape[:-1], rows), x.reshape(-1, x.shape[-1])
    slab = x.new_empty(slab_rows, x.shape[-1])
    for first in range(0, rows, slab_rows):
        count = min(slab_rows, rows - first)
        weight = DEQUANTIZE_ROWS.execute(slab[:count], *packed, like, first, count)
        part = result.view(-1, rows)[:, first : first + count]
        if bias is None:
            torch.mm(tokens, weight.T, out=part)
        else:
            torch.addmm(bias[first : first + count], tokens, weight.T, out=part)
    return result


class _PackedLinear(Op):
    """Switches to a dense product when it runs, so that one traced graph serves any length."""

    is_on_grid = False

    def execute(self, out: Tensor | None, *inputs: Any) -> Any:
        x, *packed, bias = inputs
        if math.prod(x.shape[:-1]) <= max_tokens(packed[-1], self.is_on_grid):
            return super().execute(out, *inputs)
        expected = self.check(*inputs)
        if out is not None:
            check_matches("out", out, expected)
        check_memory(self.tensors(out, inputs), None)
        with autocast.suspended(x.device), torch.no_grad():
            result = _dense_product(x, packed, bias, expected.shape[-1])
        return result if out is None else out.copy_(result)


class _GridLinear(_PackedLinear):
    is_on_grid = True


def _packed_linear_backward(
    gradient: Tensor,
    x: Tensor,
    codebooks: Tensor,
    indices: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    signs: Tensor,
    bias: Tensor | None,
) -> tuple[Tensor | None, ...]:
    packed = codebooks, indices, scales, row_scales, signs
    weight = DEQUANTIZE(*packed, scales.new_empty(0, dtype=x.dtype))
    with autocast.suspended(x.device):
        x_gradient = gradient @ weight
        bias_gradient = None if bias is None else gradient.sum_to_size(bias.shape)
    # The reference gives the packed tensors' gradients, if any is needed.
    return x_gradient, *[None] * len(packed), bias_gradient


PACKED_LINEAR = _PackedLinear(
    "packed_linear",
    {"x": "Tensor", **_PACKED, "bias": "Tensor?"},
    checks.packed_linear,
    reference.packed_linear,
    planning.packed_linear,
    backward=_packed_linear_backward,
    batch=Batch(("x",), core_ndim=1),
)

# It is right for any weight, and quick for one on the byte grid.
GRID_LINEAR = _GridLinear(
    "grid_linear",
    PACKED_LINEAR.parameters,
    checks.packed_linear,
    reference.packed_linear,
    planning.grid_linear,
    backward=_packed_linear_backward,
    batch=PACKED_LINEAR.batch,
)
