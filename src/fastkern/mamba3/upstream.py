"""The keywords of `mamba-ssm`'s `Mamba3.forward` and `Mamba3.step`, in the mixer's own terms."""

from __future__ import annotations

import warnings
from collections.abc import Mapping

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.mamba3.cache import Mamba3Cache

_STATES = ("angle_state", "ssm_state", "k_state", "v_state")


def check_forward_keywords(cu_seqlens: Tensor | None, inference_params: object) -> None:
    """For a call that gave `seq_idx` or `inference_params`."""
    if inference_params is not None:
        raise TypeError(
            f"inference_params must be None, got {type(inference_params).__name__}; "
            "pass the Mamba3Cache that the last call returned as cache"
        )
    if cu_seqlens is None and not is_dynamo_compiling():
        message = "seq_idx has no effect, as in mamba-ssm; cu_seqlens separates packed sequences"
        warnings.warn(message, stacklevel=3)


def step_arguments(
    token: Tensor | None, cache: Mamba3Cache | None, aliases: Mapping[str, Tensor]
) -> tuple[Tensor | None, Mamba3Cache | None]:
    if unknown := [name for name in aliases if name not in ("u", *_STATES)]:
        raise TypeError(f"step got an unexpected keyword argument {unknown[0]!r}")
    if "u" in aliases and token is not None:
        raise TypeError("step takes either token or u, got both")
    if given := [name for name in _STATES if name in aliases]:
        if cache is not None or len(given) != len(_STATES):
            found = ", ".join(["cache"] * (cache is not None) + given)
            raise TypeError(f"step takes either cache or all of {', '.join(_STATES)}, got {found}")
        cache = Mamba3Cache(*[aliases[name] for name in _STATES])
    return aliases.get("u", token), cache
