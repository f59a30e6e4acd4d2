"""After which layers to prune, and to how many tokens."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral, Real
from typing import Literal

Share = float | Literal["rank"]
Schedule = dict[int, Share]

# Chosen by scripts/pruning_quality.py: answers need the image until late, and little of it then.
_FIRST_DEPTH, _SECOND_DEPTH, _SECOND_SHARE = 1 / 12, 0.8, 1 / 6


def _two_steps(average: float, layers: int) -> Schedule:
    """A schedule under which the layers hold that share of the visual tokens, on average."""
    first = max(int(_FIRST_DEPTH * layers), 1)
    second = min(round(_SECOND_DEPTH * layers), layers - 1)
    if not first / layers <= average <= 1:
        raise ValueError(
            f"keep must lie in [{first}/{layers}, 1], as that share of the decoder's layers sees "
            f"every token, got {average}"
        )
    left, middle, last = max(average * layers - first, 0), second - first, layers - second
    share = min(left / (middle + _SECOND_SHARE * last), 1.0)
    return {first - 1: share, second - 1: (left - share * middle) / last}


def as_schedule(keep: float | Mapping[int, Share], layers: int) -> Schedule:
    """Checks `keep` for a decoder of that many layers. Returns its steps, sorted by layer."""
    if isinstance(keep, Real) and not isinstance(keep, bool):
        return _two_steps(float(keep), layers)
    if not isinstance(keep, Mapping):
        raise TypeError(f"keep must be a share or a dict such as {{2: 0.5}}, got {keep!r}")
    if not keep:
        raise ValueError("keep must name at least one layer, got none")
    for layer in keep:
        if isinstance(layer, bool) or not isinstance(layer, Integral):
            raise TypeError(f"keep's layers must be integers, got {layer!r}")
        if not 0 <= layer < layers - 1:
            raise ValueError(
                f"keep's layers must lie in [0, {layers - 2}], before the last of the decoder's "
                f"{layers}, got {layer}"
            )
    schedule: Schedule = {}
    least = 1.0
    for layer, share in sorted(keep.items()):
        if share == "rank":
            schedule[int(layer)] = "rank"
            continue
        if isinstance(share, bool) or not isinstance(share, Real):
            raise TypeError(f"keep[{layer}] must be a number or 'rank', got {share!r}")
        if not 0 <= share <= least:
            raise ValueError(
                f"keep[{layer}] must lie in [0, {least:g}], got {share}: it is a share of the "
                "original visual tokens, and dropped ones never return"
            )
        schedule[int(layer)] = least = float(share)
    return schedule


def token_count(share: float, tokens: int) -> int:
    """That share of the tokens, to the nearest. Only a share of 0 leaves none."""
    return min(max(round(share * tokens), 1), tokens) if share else 0
