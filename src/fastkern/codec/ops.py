"""The codec's ops on tensors."""

from __future__ import annotations

from functools import partial

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.codec import hadamard, planning, products, reference, shapes
from fastkern.runtime.op import define

_STORED = dict.fromkeys(("codebooks", "indices", "scales"), "Tensor")
_PACKED = _STORED | dict.fromkeys(("row_scales", "signs"), "Tensor")


_define = partial(define, shapes, reference)
DECODE = _define(planning.decode, **_STORED)
FWHT = _define(hadamard.fwht, x="Tensor", scale="float")
DEQUANTIZE = _define(planning.dequantize, **_PACKED, like="Tensor")
PACKED_LINEAR = _define(products.packed_linear, x="Tensor", **_PACKED, bias="Tensor?")


def decode(codebooks: Tensor, indices: Tensor, scales: Tensor, out: Tensor | None = None) -> Tensor:
    """The flat fp16 weights `w[8i + j] = scales[i // 256] * sum(codebooks[s, indices[s, i], j])`.

    For N weights in S stages, `codebooks` is fp16 `(S, 256, 8)`, `indices` is uint8 `(S, N / 8)`
    and `scales` is fp16 `(N / 2048, 1)` or `(N / 2048,)`.
    """
    call = DECODE.traced if is_dynamo_compiling() else DECODE.eager
    return call(out, codebooks, indices, scales)


def fwht(x: Tensor, scale: float | None = None, out: Tensor | None = None) -> Tensor:
    """The Walsh-Hadamard transform of the last axis in Sylvester order, times `scale`.

    The width must be a power of two up to 32768. The default scale, `width ** -0.5`, makes the
    transform orthonormal and its own inverse.
    """
    if scale is None:
        # The op's own check explains any input that has no width.
        width = x.shape[-1] if getattr(x, "ndim", 0) else 0
        scale = width**-0.5 if width else 1.0
    call = FWHT.traced if is_dynamo_compiling() else FWHT.eager
    return call(out, x, scale)
