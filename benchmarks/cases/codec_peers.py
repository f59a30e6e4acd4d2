"""The codec's ops as a PyTorch user would write them, dense cuBLAS, and others' kernels."""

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
HUMMING, HUMMING_ROTATED, INT4 = "Humming", "Humming, rotated", "torch int4"
_PEER_GROUP = 128
"""Weights per scale in the low-bit peers, and the block of Humming's rotation."""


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


def _requantized(inputs: Inputs, call: Callable[[], Tensor], held: Callable[[], Tensor]) -> Calls:
    """Binds a peer that has rounded the weight its own way, to `held()`.

    What that rounding changes is taken out before the check, which so sees the kernel's own error.
    """
    x, *packed = inputs

    def verified() -> Tensor:
        rounding = F.linear(x.double(), held().double() - codec_truth.weight(*packed))
        return (call() - rounding).to(x.dtype)

    return Calls(call, verified=verified)


def humming(inputs: Inputs, rotates: bool) -> Calls:
    layer_type = importlib.import_module("humming.layer").HummingLayer
    x, *packed = inputs
    if not x.is_cuda:
        raise Unsupported
    weight, block = codec_truth.weight(*packed).to(x.dtype), _PEER_GROUP if rotates else 0
    config = {"dtype": f"uint{len(packed[0])}", "group_size": _PEER_GROUP}
    layer = layer_type(
        shape_n=weight.shape[0],
        shape_k=weight.shape[1],
        weight_config=config | {"hadamard_block_size": block},
        pad_n_to_multiple=256,
        torch_dtype=x.dtype,
    ).to(x.device)
    layer.load_from_unquantized(weight)
    stored = {name: tensor.clone() for name, tensor in layer.state_dict().items()}
    held = functools.partial(layer.weight_schema.dequant_tensors, stored)
    layer.transform()
    return _requantized(inputs, lambda: layer(x, hadamard_block_size=block), held)


def int4(inputs: Inputs) -> Calls:
    """PyTorch's own kernel, `_weight_int4pack_mm`, which takes 4 bits and on a GPU only bf16."""
    x, *packed = inputs
    if len(packed[0]) != 4 or x.dtype != torch.bfloat16:
        raise Unsupported
    groups = codec_truth.weight(*packed).float().unflatten(1, (-1, _PEER_GROUP))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    steps = (high - low) / 15
    codes = ((groups - low) / steps).round().to(torch.uint8)
    scales, zeros = steps.to(x.dtype), (low + 8 * steps).to(x.dtype)
    table, flat = torch.cat([scales, zeros], -1).transpose(0, 1).contiguous(), codes.flatten(1)
    if x.is_cuda:
        weight = torch._convert_weight_to_int4pack(flat[:, ::2] << 4 | flat[:, 1::2], 8)
        product = torch._weight_int4pack_mm
    else:
        weight = torch._convert_weight_to_int4pack_for_cpu(flat.int(), 1)
        product = torch._weight_int4pack_mm_for_cpu
    return _requantized(
        inputs,
        lambda: product(x, weight, _PEER_GROUP, table),
        lambda: ((codes.double() - 8) * scales + zeros).flatten(1),
    )
