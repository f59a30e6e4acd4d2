"""Mamba-3 token by token in float64, written from its definition and not from fastkern's code."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def randomize(layer: nn.Module, seed: int = 0) -> nn.Module:
    """Constant initial values would hide swapped axes. The draws do not depend on the device."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in sorted(layer.named_parameters()):
        noise = torch.randn(parameter.shape, generator=generator)
        if "proj" in name:
            parameter.data.copy_(noise / parameter.shape[1] ** 0.5)
        else:
            parameter.data.copy_(noise - 4 if name == "dt_bias" else 0.5 + 0.5 * noise)
    return layer


def _rms(values: Tensor) -> Tensor:
    return values / (values.square().mean(-1, keepdim=True) + 1e-5).sqrt()


def _turned(values: Tensor, angles: Tensor, is_mimo: bool) -> Tensor:
    index = torch.arange(angles.shape[-1], device=values.device)
    m, n = (index, index + values.shape[-1] // 2) if is_mimo else (2 * index, 2 * index + 1)
    cos, sin, result = angles.cos()[..., None, :], angles.sin()[..., None, :], values.clone()
    result[..., m] = values[..., m] * cos - values[..., n] * sin
    result[..., n] = values[..., m] * sin + values[..., n] * cos
    return result


def recurrence(
    weights: Mapping[str, Tensor],
    u: Tensor,
    ngroups: int = 1,
    a_activation: str = "heavy_tail",
    A_floor: float = 1e-4,
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """The output for a `state_dict`, and the cache's angle, ssm, k and v."""
    w = {name: weight.double() for name, weight in weights.items()}
    (H, R, N), E, is_mimo = w["B_bias"].shape, w["out_proj.weight"].shape[1], "mimo_x" in w
    projected = u.double() @ w["in_proj.weight"].T
    widths = [E, E, R * ngroups * N, R * ngroups * N, H, H, H]
    z, x, B, C, dt, a, trap, speed = projected.split([*widths, projected.shape[2] - sum(widths)], 2)
    z, x = z.unflatten(2, (H, 1, -1)), x.unflatten(2, (H, 1, -1))

    delta = F.softplus(dt + w["dt_bias"], threshold=40)
    rate = torch.where(a >= 0, 1 + a, 1 / (1 + a.abs()))
    rate = F.softplus(a, threshold=40) if a_activation == "softplus" else rate
    alpha = (-delta * rate.clamp(min=A_floor)).exp()
    beta, gamma = (1 - trap.sigmoid()) * delta * alpha, trap.sigmoid() * delta
    angles = (math.pi * speed.tanh()[:, :, None] * delta[..., None]).cumsum(1)

    def keys(raw: Tensor, name: str) -> Tensor:
        normal = _rms(raw.unflatten(2, (R, ngroups, N))) * w[f"{name}_norm.weight"]
        per_head = normal[:, :, :, [h // (H // ngroups) for h in range(H)]].transpose(2, 3)
        return _turned(per_head + w[f"{name}_bias"], angles, is_mimo)

    k, q, v = keys(B, "B"), keys(C, "C"), x * w.get("mimo_x", 1)
    state = update = u.new_zeros(len(u), H, E // H, N, dtype=torch.float64)
    outputs, scalars = [], (each[..., None, None] for each in (alpha, beta, gamma))
    for q_t, k_t, v_t, *scalar in zip(*(t.unbind(1) for t in (q, k, v, *scalars)), strict=True):
        last_update, update = update, v_t.mT @ k_t
        state = scalar[0] * state + scalar[1] * last_update + scalar[2] * update
        outputs.append(q_t @ state.mT)
    out = torch.stack(outputs, 1) + w["D"][:, None, None] * v
    if "norm.weight" in w:
        out = _rms(out) * w["norm.weight"].view(H, 1, -1)
    y = (w.get("mimo_o", 1) * out * F.silu(z * w.get("mimo_z", 1))).sum(3).flatten(2)
    cache = angles[:, -1] % math.tau, state, k[:, -1].transpose(1, 2), x[:, -1, :, 0]
    return y @ w["out_proj.weight"].T, cache
