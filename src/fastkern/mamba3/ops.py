"""Joins the kernels to the launch path, and the prefill to autograd and the compilers."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.mamba3 import planning, reference, shapes
from fastkern.mamba3.layer import SCHEMA, Layer, Sizes, cache_dtypes
from fastkern.mamba3.reference import State
from fastkern.mamba3.scan import chunked_scan
from fastkern.runtime import checks, registration
from fastkern.runtime.op import Op

_PREFILL_INPUTS = SCHEMA | {"projected": "Tensor", "cu_seqlens": "Tensor?"}
_PREFILL_INPUTS |= dict.fromkeys(shapes.CACHE, "Tensor?")


def _portable(*inputs: Any) -> tuple[Tensor, ...]:
    layer, (projected, offsets, *state) = Layer.split(inputs)
    lengths = None if offsets is None else offsets.diff().tolist()
    given = None if state[0] is None else state
    y, new = reference.mix_packed(layer, projected, given, lengths, chunked_scan)
    return y, *new


def _prefill_into(*inputs: Any) -> Tensor:
    y, *new = _portable(*inputs[:-4])
    torch._foreach_copy_(inputs[-4:], new)
    return y


def _step_in_place(*inputs: Any) -> Tensor:
    layer, (token, in_weight, out_weight, *state) = Layer.split(inputs)
    projected = token if in_weight is None else F.linear(token, in_weight)
    y = _prefill_into(*layer, projected.view(-1, 1, layer.sizes.width), None, *state, *state)
    y = y if token.ndim == 3 else y[:, 0]
    return y if out_weight is None else F.linear(y, out_weight)


PREFILL = Op(
    "mamba3_prefill_into",
    _PREFILL_INPUTS | {f"new_{name}": "Tensor!" for name in shapes.CACHE},
    shapes.prefill,
    _prefill_into,
    planning.prefill,
)
STEP = Op(
    "mamba3_step",
    SCHEMA
    | {"token": "Tensor", "in_weight": "Tensor?", "out_weight": "Tensor?"}
    | dict.fromkeys(shapes.CACHE, "Tensor!"),
    shapes.step,
    _step_in_place,
    planning.step,
)


def _blank_cache(sizes: Sizes, projected: Tensor, offsets: Tensor | None) -> list[Tensor]:
    rows = projected.shape[0] if offsets is None else offsets.shape[0] - 1
    angle, ssm, k, v = sizes.cache_shapes(rows)
    wide, new = cache_dtypes(projected.dtype)[0], projected.new_empty
    return [new(angle, dtype=wide), new(ssm, dtype=wide), new(k), new(v)]


def _with_blank_cache(inputs: tuple[Any, ...]) -> list[Any]:
    # Inductor may pad what it passes.
    dense = [value.contiguous() if isinstance(value, Tensor) else value for value in inputs]
    layer, (projected, offsets, *_) = Layer.split(dense)
    return [*dense, *_blank_cache(layer.sizes, projected, offsets)]


def _check_offsets(*inputs: Any) -> None:
    projected, offsets = inputs[len(SCHEMA) : len(SCHEMA) + 2]
    # A graph cannot wait for the offsets. The kernels stay in bounds whatever they hold.
    if offsets is not None and not (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        checks.sequence_lengths("cu_seqlens", offsets, projected.shape[1], projected.device)


def _execute(*inputs: Any) -> tuple[Tensor, ...]:
    _check_offsets(*inputs)
    every = _with_blank_cache(inputs)
    return PREFILL.execute(None, *every), *every[-4:]


def _fake(*inputs: Any) -> tuple[Tensor, ...]:
    every = _with_blank_cache(inputs)
    shape, dtype, device = shapes.prefill(*every)
    return torch.empty(shape, dtype=dtype, device=device), *every[-4:]


_REGISTERED = registration.define_with_opaque_gradient(
    "mamba3_prefill", _PREFILL_INPUTS, 5, _execute, _fake, _portable
)


def prefill(
    sizes: Sizes,
    layer: tuple[Any, ...],
    projected: Tensor,
    offsets: Tensor | None,
    state: State | None,
) -> tuple[Tensor, ...]:
    """What goes into the output projection, and the new cache's tensors."""
    inputs = *layer, projected, offsets, *(state or (None,) * 4)
    if not is_dynamo_compiling():
        is_tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
        if offsets is None and not is_tracked:
            new = _blank_cache(sizes, projected, None)
            return PREFILL.eager(None, *inputs, *new), *new
        checks.check_no_tangent(PREFILL.tensors(None, (*inputs, *[projected] * 4)))
    results: tuple[Tensor, ...] = _REGISTERED(*inputs)
    return results
