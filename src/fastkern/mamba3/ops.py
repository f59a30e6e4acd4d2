"""Joins the kernels to the launch path, and the prefill to autograd and the compilers."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.mamba3 import planning, reference, shapes
from fastkern.mamba3.layer import SCHEMA, Layer, cache_dtypes
from fastkern.mamba3.reference import State
from fastkern.runtime import checks, registration, routing
from fastkern.runtime.op import Op

_PREFILL_INPUTS = SCHEMA | {"projected": "Tensor", "cu_seqlens": "Tensor?"}
_PREFILL_INPUTS |= dict.fromkeys(shapes.CACHE, "Tensor?")


def _portable(*inputs: Any) -> tuple[Tensor, ...]:
    layer, (projected, offsets, *state) = Layer.split(inputs)
    lengths = None if offsets is None else offsets.diff().tolist()
    y, new = reference.mix_packed(layer, projected, None if state[0] is None else state, lengths)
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


def _blank_cache(*inputs: Any) -> list[Tensor]:
    layer, (projected, offsets, *_) = Layer.split(inputs)
    rows = projected.shape[0] if offsets is None else offsets.shape[0] - 1
    kinds = zip(layer.sizes.cache_shapes(rows), cache_dtypes(projected.dtype), strict=True)
    return [projected.new_empty(shape, dtype=dtype) for shape, dtype in kinds]


def _check_offsets(*inputs: Any) -> None:
    projected, offsets = inputs[len(SCHEMA) : len(SCHEMA) + 2]
    # A graph cannot wait for the offsets. The kernels stay in bounds whatever they hold.
    if offsets is not None and not (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        checks.sequence_lengths("cu_seqlens", offsets, projected.shape[1], projected.device)


def _execute(*inputs: Any) -> tuple[Tensor, ...]:
    _check_offsets(*inputs)
    new = _blank_cache(*inputs)
    return PREFILL.execute(None, *inputs, *new), *new


def _fake(*inputs: Any) -> tuple[Tensor, ...]:
    shape, dtype, device = shapes.prefill(*inputs)
    return torch.empty(shape, dtype=dtype, device=device), *_blank_cache(*inputs)


_REGISTERED = registration.define_with_opaque_gradient(
    "mamba3_prefill", _PREFILL_INPUTS, 5, _execute, _fake, _portable
)


def prefill(
    layer: Layer, projected: Tensor, offsets: Tensor | None, state: State | None
) -> tuple[Tensor, ...]:
    """What goes into the output projection, and the new cache's tensors."""
    inputs = *layer, projected, offsets, *(state or (None,) * 4)
    if not is_dynamo_compiling():
        named = zip(_PREFILL_INPUTS, inputs, strict=True)
        tensors = {name: value for name, value in named if isinstance(value, Tensor)}
        if not routing.needs_dispatcher(tensors.values()):
            return _execute(*inputs)
        checks.check_no_tangent(tensors)
    results: tuple[Tensor, ...] = _REGISTERED(*inputs)
    return results
