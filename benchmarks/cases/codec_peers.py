"""The codec's ops as a PyTorch user would write them, dense cuBLAS, and fast-hadamard-transform."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.cases import codec_truth
from benchmarks.cases.codec_truth import GROUP
from benchmarks.harness import peers
from benchmarks.harness.case import Calls, Inputs, Unsupported

DENSE, FAST_HADAMARD = "dense", "fast-hadamard-transform"


def _decode(codebooks: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
    terms = (codebooks[s][indices[s].int()].float() for s in range(codebooks.shape[0]))
    return (sum(terms).view(-1, GROUP) * scales).flatten().half()


def _fwht(x: Tensor, outer: Tensor, inner: Tensor) -> Tensor:
    return (outer @ (x.unflatten(-1, (len(outer), len(inner))) @ inner)).flatten(-2)


def _product(
    x: Tensor, stored: Inputs, row_scales: Tensor, signs: Tensor, *factors: Tensor
) -> Tensor:
    rotated = _fwht((x * signs).unflatten(-1, (-1, GROUP)), *factors).flatten(-2)
    return F.linear(rotated, _decode(*stored).view(len(row_scales), -1)).mul_(row_scales)


@functools.cache
def _factors(width: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, ...]:
    """Two small orthonormal matrices whose Kronecker product is the transform."""
    inner = min(width, 64)
    return tuple(
        (codec_truth.sylvester(n, device) / n**0.5).to(dtype) for n in (width // inner, inner)
    )


def plain(op: str, inputs: Inputs, compiled: bool = False) -> Calls:
    x = inputs[0]
    function: Callable[..., Tensor]
    if op == "decode":
        function, arguments = _decode, inputs
    elif op == "fwht":
        function, arguments = _fwht, (x, *_factors(x.shape[-1], x.dtype, x.device))
    else:
        factors = _factors(GROUP, x.dtype, x.device)
        function, arguments = _product, (x, inputs[1:4], *inputs[4:], *factors)
    if compiled:
        function = peers.compiled(function, inputs)
    return Calls(lambda: function(*arguments))


def dense(inputs: Inputs) -> Calls:
    """The layer that the packed one replaces."""
    x, *packed = inputs
    weight = codec_truth.weight(*packed).to(x.dtype)
    layer = nn.Linear(*weight.shape[::-1], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    return Calls(lambda: layer(x))


def fast_hadamard(inputs: Inputs) -> Calls:
    transform = importlib.import_module("fast_hadamard_transform").hadamard_transform
    if not inputs[0].is_cuda:
        raise Unsupported
    return Calls(lambda: transform(*inputs))
