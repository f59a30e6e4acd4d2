"""Small valid calls of the mixer, for the registry."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.mamba3.modules import Mamba3Mixer
from fastkern.runtime.registry import TensorFactory, register

_MAX_SIZES = {"headdim": 128, "d_state": 256, "ngroups": 2, "expand": 2, "mimo_rank": 5, "batch": 2}
_USUAL_HEADS = {"headdim": 64, "d_state": 128, "dtype": torch.bfloat16}
"""These have kernels of their own."""


def mixer_and_tokens(
    make: TensorFactory,
    *,
    batch: int = 2,
    length: int = 20,
    headdim: int = 32,
    d_state: int = 32,
    ngroups: int = 1,
    expand: int = 2,
    mimo_rank: int = 4,
    is_mimo: bool = False,
    is_outproj_norm: bool = False,
    rotates_all: bool = False,
    dtype: torch.dtype | None = None,
) -> tuple[Mamba3Mixer, Tensor]:
    """A mixer with `expand` heads in each group, and its input."""
    mixer = Mamba3Mixer(
        headdim * ngroups,
        max(d_state + d_state % 2, 4),
        expand,
        headdim,
        ngroups,
        1.0 if rotates_all else 0.5,
        is_outproj_norm=is_outproj_norm,
        is_mimo=is_mimo,
        mimo_rank=mimo_rank,
        dtype=dtype or make.dtype,
    ).requires_grad_(False)
    for parameter in mixer.parameters():
        # Constant initial values would hide swapped axes.
        parameter.mul_(0.5 + torch.rand(parameter.shape, generator=make.generator))
    return mixer.to(make.device), make.normal(batch, length, mixer.d_model).to(dtype)


def prefill_twice(mixer: Mamba3Mixer, u: Tensor) -> tuple[Tensor, Tensor]:
    """Mixes `u` without a cache, and then the first half of it after that."""
    first, cache = mixer(u)
    second, cache = mixer(u[:, : (u.shape[1] + 1) // 2], cache)
    return torch.cat([first, second], 1), cache.ssm


def prefill_gradient(mixer: Mamba3Mixer, u: Tensor) -> Tensor:
    """That of `u`, through `prefill_twice`."""
    u = u.detach().requires_grad_()
    with torch.enable_grad():
        y = prefill_twice(mixer, u)[0]
    return torch.autograd.grad(y, u, y.detach())[0]


def step_twice(mixer: Mamba3Mixer, u: Tensor) -> tuple[Tensor, Tensor]:
    """Decodes the first and the last token of `u`, after a prefill of one into a pool."""
    slots = torch.arange(len(u), device=u.device).flip(0)
    pool = mixer(u[:, :1], mixer.empty_cache(len(u)), slots=slots)[1]
    first, cache = mixer.step(u[:, 0], pool, slots=slots)
    second, cache = mixer.step(u[:, -1], cache)
    return torch.stack([first, second], 1), cache.ssm


# In float64 on the CPU, each is its own reference. Programs share a head of 128 channels.
register(
    mixer_and_tokens,
    prefill_twice,
    name="Mamba3Mixer",
    max_sizes=_MAX_SIZES,
    other_sizes=[{"headdim": 128, "expand": 1, "batch": 1}],
)(prefill_twice)
register(
    mixer_and_tokens,
    prefill_gradient,
    name="Mamba3Mixer.forward",
    max_sizes=_MAX_SIZES | {"length": 12, "batch": 1, "ngroups": 1, "d_state": 64},
    other_sizes=[_USUAL_HEADS | {"expand": 8, "batch": 1, "length": 2}],
)(prefill_gradient)
register(
    mixer_and_tokens,
    step_twice,
    name="Mamba3Mixer.step",
    max_sizes=_MAX_SIZES,
    other_sizes=[
        {"batch": 5, "expand": 1},
        _USUAL_HEADS | {"batch": 1, "expand": 1, "is_mimo": True},
    ],
)(step_twice)
