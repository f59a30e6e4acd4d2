"""The Mamba-3 ops in plain PyTorch, in fp32 or wider."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.mamba3.layer import (
    DIFFERENTIABLE,
    NORM_EPSILON,
    PARAMETERS,
    BackwardInputs,
    Layer,
    PrefillInputs,
    PrefillOutputs,
    SlotInputs,
    State,
    StepInputs,
    cache_dtypes,
)
from fastkern.mamba3.scan import Scan, chunked_scan
from fastkern.runtime import autocast

# This bounds the temporaries, and keeps the sums in `_turns` exact.
_TOKENS_AT_ONCE = 1024


def _normalized(values: Tensor, weight: Tensor) -> Tensor:
    return values * (values.square().mean(-1, keepdim=True) + NORM_EPSILON).rsqrt() * weight


def _turns(start: Tensor, increments: Tensor) -> Tensor:
    """Running sums modulo 1. The coarse parts add up exactly, and the rest stays small."""
    coarse = (increments * 256).round() / 256
    whole = (coarse - coarse.round()).cumsum(2)
    total = whole - whole.round() + (increments - coarse).cumsum(2) + start[:, :, None]
    return total - total.floor()


def _rotated(values: Tensor, angles: Tensor, is_mimo: bool) -> Tensor:
    pairs, axis = ((2, -1), -2) if is_mimo else ((-1, 2), -1)
    first, second = values.unflatten(-1, pairs).unbind(axis)
    angles = F.pad(angles, (0, first.shape[-1] - angles.shape[-1]))[..., None, :]
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)


def _mix_piece(
    layer: Layer[Tensor], projected: Tensor, state: State[Tensor], scan: Scan
) -> tuple[Tensor, State[Tensor]]:
    sizes, (angle, ssm, last_k, last_x) = layer.sizes, state
    z, x, B, C, dt, a, trap, angle_rates = projected.to(ssm.dtype).split(list(sizes.pieces), -1)

    def by_head(values: Tensor) -> Tensor:
        return torch.unflatten(values, -1, (sizes.heads, sizes.headdim)).transpose(1, 2)

    def by_rank(values: Tensor, weight: Tensor | None) -> Tensor:
        return values[..., None, :] if weight is None else values[..., None, :] * weight[:, None]

    delta = F.softplus(dt + layer.dt_bias).mT
    rate = F.softplus(a) if layer.softplus else a.clamp(min=0) + 1 / (1 - a.clamp(max=0))
    own, previous = delta * trap.sigmoid().mT, delta * (-trap).sigmoid().mT
    # A token's update is counted again by the next token, with that one's coefficient.
    later = own + F.pad(previous[..., 1:], (0, 1))
    coefficients = torch.stack([-delta * rate.clamp(min=layer.A_floor).mT, own, later], -1)
    angles = math.tau * _turns(angle / math.tau, angle_rates.tanh()[:, None] * delta[..., None] / 2)

    def keys(raw: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        grouped = _normalized(raw.unflatten(-1, (sizes.rank, sizes.groups, -1)), weight)
        each = grouped.permute(0, 3, 1, 2, 4).repeat_interleave(sizes.heads // sizes.groups, 1)
        return _rotated(each + bias[:, None], angles, sizes.is_mimo)

    q, k = keys(C, layer.C_norm, layer.C_bias), keys(B, layer.B_norm, layer.B_bias)
    v = by_rank(by_head(x), layer.mimo_x)
    last_update = by_rank(last_x[:, :, None], layer.mimo_x)[:, :, 0].mT @ last_k.transpose(1, 2)
    out, ssm = scan(
        q, k, v, coefficients, ssm + previous[..., :1, None] * last_update, layer.chunk_size
    )

    out = out + layer.D[:, None, None, None] * v
    if layer.norm is not None:
        out = _normalized(out, layer.norm.view(sizes.heads, 1, 1, -1))
    out = out * F.silu(by_rank(by_head(z), layer.mimo_z))
    y = (out if layer.mimo_o is None else out * layer.mimo_o[:, None]).sum(3)
    last = State(angles[:, :, -1], ssm, k[:, :, -1].transpose(1, 2), by_head(x)[:, :, -1])
    return y.transpose(1, 2).flatten(2).to(projected.dtype), last


def mix(
    layer: Layer[Tensor], projected: Tensor, state: Sequence[Tensor] | None, scan: Scan
) -> tuple[Tensor, State[Tensor]]:
    """From `(batch, length, width)` and a cache to `(batch, length, inner)` and a new cache."""
    dtypes, shapes = cache_dtypes(projected.dtype), layer.sizes.cache_shapes(projected.shape[0])
    wide, size = dtypes.ssm, max(_TOKENS_AT_ONCE // layer.chunk_size, 1) * layer.chunk_size
    layer = Layer._make(value.to(wide) if isinstance(value, Tensor) else value for value in layer)
    given = [projected.new_zeros(shape) for shape in shapes] if state is None else state
    carried = State(*[tensor.to(wide) for tensor in given])
    results = [projected[:, :0, : layer.sizes.inner]]
    for start in range(0, projected.shape[1], size):
        y, carried = _mix_piece(layer, projected[:, start : start + size], carried, scan)
        results.append(y)
    dense = torch.contiguous_format
    new = [t.to(d, copy=True, memory_format=dense) for t, d in zip(carried, dtypes, strict=True)]
    return torch.cat(results[1:] or results, 1), State(*new)


def mix_packed(
    layer: Layer[Tensor],
    projected: Tensor,
    state: Sequence[Tensor] | None,
    lengths: list[int] | None,
    scan: Scan,
) -> tuple[Tensor, State[Tensor]]:
    """`mix` for each of the packed sequences, if there are any, and whatever autocast says."""
    if autocast.is_enabled(projected.device):
        with autocast.suspended(projected.device):
            return mix_packed(layer, projected, state, lengths, scan)
    if lengths is None:
        return mix(layer, projected, state, scan)
    results = [
        mix(layer, tokens, state and [tensor[i : i + 1] for tensor in state], scan)
        for i, tokens in enumerate(projected.split(lengths, 1))
    ]
    ys, states = zip(*results, strict=True)
    return torch.cat(ys, 1), State(*[torch.cat(parts) for parts in zip(*states, strict=True)])


def prefill(inputs: PrefillInputs[Tensor]) -> PrefillOutputs[Tensor]:
    lengths = None if inputs.cu_seqlens is None else inputs.cu_seqlens.diff().tolist()
    y, state = mix_packed(inputs.layer, inputs.projected, inputs.state, lengths, chunked_scan)
    return PrefillOutputs(y, *state)


def backward(inputs: BackwardInputs[Tensor]) -> tuple[Tensor, ...]:
    layer, projected, offsets, state = inputs.prefill
    given = {name: t for name, t in inputs.prefill.differentiable().items() if t is not None}

    def of_tensors(tensors: dict[str, Any]) -> PrefillOutputs[Tensor]:
        own_layer = layer._replace(**{name: tensors[name] for name in PARAMETERS if name in given})
        own_state = state and State(*[tensors[name] for name in State._fields])
        return prefill(PrefillInputs(own_layer, tensors["projected"], offsets, own_state))

    # Inside an op, autograd itself is switched off.
    (found,) = torch.func.vjp(of_tensors, given)[1](inputs.gradients)
    # A gradient may be a view of one that came in.
    return tuple(found.get(name, projected.new_empty(0)).clone() for name in DIFFERENTIABLE)


def _is_live(inputs: SlotInputs[Tensor]) -> Tensor:
    slots = inputs.slots.long()
    return (slots != inputs.padding_slot) & (slots >= 0) & (slots < len(inputs.pool.ssm))


def read_slots(inputs: SlotInputs[Tensor]) -> State[Tensor]:
    """Padding, and a slot that is no row of the pool, give zeros."""
    is_live = _is_live(inputs)
    state = State(*[tensor.new_zeros(len(is_live), *tensor.shape[1:]) for tensor in inputs.pool])
    for own, pooled in zip(state, inputs.pool, strict=True):
        own[is_live] = pooled[inputs.slots[is_live]]
    return state


def write_slots(inputs: SlotInputs[Tensor]) -> Tensor:
    """Returns 1 for each slot that was written, and 0 for the others."""
    assert inputs.new is not None
    is_live = _is_live(inputs)
    for own, pooled in zip(inputs.new, inputs.pool, strict=True):
        pooled[inputs.slots[is_live]] = own[is_live].to(pooled.dtype)
    return is_live.int()


def step(inputs: StepInputs[Tensor]) -> Tensor:
    """Writes the new state over the old."""
    layer, token = inputs.layer, inputs.token
    projected = token if inputs.in_weight is None else F.linear(token, inputs.in_weight)
    projected = projected.view(-1, 1, layer.sizes.width)
    if inputs.slots is None:
        y, state = mix_packed(layer, projected, inputs.state, None, chunked_scan)
        for old, new in zip(inputs.state, state, strict=True):
            old.copy_(new)
    else:
        pooled = SlotInputs(inputs.slots, inputs.padding_slot, inputs.state, None)
        y, state = mix_packed(layer, projected, read_slots(pooled), None, chunked_scan)
        y[write_slots(pooled._replace(new=state)) == 0] = 0
    y = y if token.ndim == 3 else y[:, 0]
    return y if inputs.out_weight is None else F.linear(y, inputs.out_weight)
