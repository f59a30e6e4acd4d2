"""Refuses bad arguments of the mixer's calls, before its projections run."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3.cache import Mamba3Cache, state_of
from fastkern.mamba3.checks.layer import cached_dtype, check_cache
from fastkern.mamba3.checks.slots import check_slots, pool_rows
from fastkern.mamba3.layer import Sizes, State
from fastkern.mamba3.submodules import weight_of
from fastkern.runtime import autocast, checks
from fastkern.runtime.torch_compat import is_any_autocast_enabled, modules_of


def computed_in(tensor: Tensor, device: torch.device | None = None) -> torch.dtype:
    """The dtype that a linear layer gives for it, on its own device or the given one."""
    if is_any_autocast_enabled() and tensor.dtype in checks.FLOATS:
        device = device or tensor.device
        if autocast.is_enabled(device):
            return torch.get_autocast_dtype(device.type)
    return tensor.dtype


def checked_shape(mixer: Any, name: str, tokens: Tensor) -> torch.Size:
    if type(tokens) is not Tensor:
        checks.check_is_tensor(name, tokens)
    shape = tokens.shape
    if len(shape) < 2 or shape[-1] != mixer.d_model:
        wanted = f"(batch, ..., {mixer.d_model})"
        raise ValueError(f"{name} must have shape {wanted}, got {tuple(shape)}")
    like = weight_of(modules_of(mixer)["B_norm"])
    if tokens.dtype != like.dtype or tokens.device != like.device:
        # An offloaded norm's weight is away until the norm is called.
        device = mixer.D.device if like.is_meta else like.device
        if computed_in(tokens) != computed_in(like, device):
            checks.check_dtype(name, tokens, [like.dtype])
        checks.check_device(name, tokens, device)
    return shape


def prefill_rows(mixer: Any, u: Tensor, cu_seqlens: Tensor | None) -> int:
    """The number of sequences."""
    shape = checked_shape(mixer, "u", u)
    if len(shape) != 3 or shape[1] == 0 or (cu_seqlens is not None and shape[0] != 1):
        batch = "batch" if cu_seqlens is None else "1"
        wanted = f"({batch}, length of 1 or more, {mixer.d_model})"
        raise ValueError(f"u must have shape {wanted}, got {tuple(shape)}")
    if cu_seqlens is None:
        return shape[0]
    checks.check_offsets("cu_seqlens", cu_seqlens, u.device)
    return cu_seqlens.shape[0] - 1


def step_rows(mixer: Any, token: Tensor, cache: Mamba3Cache) -> int:
    shape = checked_shape(mixer, "token", token)
    if len(shape) > 2 and (len(shape) > 3 or shape[1] != 1):
        wanted = f"(batch, {mixer.d_model}) or (batch, 1, {mixer.d_model})"
        raise ValueError(f"token must have shape {wanted}, got {tuple(shape)}")
    as_cache(cache)
    return shape[0]


def as_cache(cache: object) -> Mamba3Cache:
    if not isinstance(cache, Mamba3Cache):
        raise TypeError(f"cache must be a Mamba3Cache, got {type(cache).__name__}")
    return cache


def checked_state(
    sizes: Sizes,
    cache: Mamba3Cache,
    rows: int,
    tokens: Tensor,
    slots: Tensor | None = None,
    padding_slot: int = -1,
) -> State[Tensor]:
    state, dtype = state_of(as_cache(cache)), computed_in(tokens)
    if is_any_autocast_enabled() and autocast.is_enabled(tokens.device):
        dtype = cached_dtype(state, dtype)
    if slots is not None:
        check_slots(slots, padding_slot, rows, tokens.device)
        rows = pool_rows(state)
    check_cache(state, sizes, rows, dtype, tokens.device)
    return state


def state_to_continue(sizes: Sizes, cache: Mamba3Cache, rows: int, tokens: Tensor) -> State[Tensor]:
    """The cache's tensors, checked, and in the dtype that the tokens are computed in."""
    state, dtype = checked_state(sizes, cache, rows, tokens), computed_in(tokens)
    if state.k.dtype == dtype:
        return state
    return State(state.angle, state.ssm, state.k.to(dtype), state.v.to(dtype))
