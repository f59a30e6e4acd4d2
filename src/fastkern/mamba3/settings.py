"""Checks the mixer's constructor arguments."""

from __future__ import annotations

import difflib
import inspect
import math
import warnings
from collections.abc import Callable, Iterable

from fastkern.mamba3.layer import Sizes
from fastkern.runtime.checks import as_count, as_scalar

ACTIVATIONS = ("heavy_tail", "softplus")
UNKNOWN_ACTIVATION = (
    "a checkpoint does not reveal which a_activation trained it, and 'heavy_tail' is assumed; "
    "build the mixer with a_activation='softplus' for mamba-ssm 2.3.2, or with 'heavy_tail'"
)
_WITHOUT_EFFECT = ("dropout", "fuse_pregate_headwise_norm", "layer_idx", "n_layer")


def warn_of_unknown(keywords: Iterable[str], callee: Callable[..., object]) -> None:
    """`mamba-ssm` accepts any keyword, so a misspelt one cannot be an error."""
    for name in keywords:
        if name not in _WITHOUT_EFFECT:
            close = difflib.get_close_matches(name, inspect.signature(callee).parameters, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            warnings.warn(f"Mamba-3 has no argument {name!r} and ignores it{hint}", stacklevel=3)


def sizes_for(
    d_model: int,
    d_state: int,
    expand: float,
    headdim: int,
    ngroups: int,
    rope_fraction: float,
    mimo_rank: int,
    is_mimo: bool,
) -> Sizes:
    d_model, d_state, headdim, ngroups, mimo_rank = (
        as_count(name, value, min=1)
        for name, value in {
            "d_model": d_model,
            "d_state": d_state,
            "headdim": headdim,
            "ngroups": ngroups,
            "mimo_rank": mimo_rank,
        }.items()
    )
    if not 1 <= as_scalar("expand", "float", expand) * d_model < math.inf:
        raise ValueError(f"expand must be finite and at least 1 / d_model, got {expand}")
    inner = int(expand * d_model)
    if inner % headdim:
        raise ValueError(f"headdim must divide expand * d_model = {inner}, got {headdim}")
    if inner // headdim % ngroups:
        raise ValueError(f"ngroups must divide the {inner // headdim} heads, got {ngroups}")
    if rope_fraction not in (0.5, 1):
        raise ValueError(f"rope_fraction must be 0.5 or 1.0, got {rope_fraction!r}")
    angles = int(d_state * rope_fraction) // 2
    if d_state % 2 or angles == 0:
        raise ValueError(f"d_state must be even and leave a pair to rotate, got {d_state}")
    return Sizes(inner // headdim, headdim, d_state, ngroups, mimo_rank, angles, is_mimo)


def check_rates(
    A_floor: float, dt_min: float, dt_max: float, dt_init_floor: float, a_activation: str | None
) -> None:
    for name, value in {"A_floor": A_floor, "dt_init_floor": dt_init_floor}.items():
        if not 0 <= as_scalar(name, "float", value) < math.inf:
            raise ValueError(f"{name} must be finite and not negative, got {value}")
    if not 0 < as_scalar("dt_min", "float", dt_min) <= as_scalar("dt_max", "float", dt_max) < 1e38:
        raise ValueError(f"dt_min must be positive and at most dt_max, got {dt_min} and {dt_max}")
    if a_activation not in (None, *ACTIVATIONS):
        raise ValueError(f"a_activation must be 'heavy_tail' or 'softplus', got {a_activation!r}")
