"""How many bits each layer gets."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from numbers import Integral, Real

from fastkern.codec.format import BITS_PER_STAGE, STAGES, stages_for
from fastkern.codec.targets import matching

OFFERED = [stages * BITS_PER_STAGE for stages in STAGES]
# One more bit divides the squared error by this, as measured on Gaussian weights.
_GAIN_PER_BIT = 3.65


def is_budget(bits: object) -> bool:
    """Whether `bits` is a mean that lies between two offered numbers."""
    if not isinstance(bits, Real) or isinstance(bits, Integral):
        return False
    return OFFERED[0] < float(bits) < OFFERED[-1] and bits not in OFFERED


def bits_by_name(
    bits: float | Mapping[str, int], layers: Sequence[str], modules: Collection[str]
) -> dict[str, int]:
    """Where entries of a mapping overlap, the one that covers the fewest layers wins."""
    if not isinstance(bits, Mapping):
        if isinstance(bits, bool) or not isinstance(bits, Real) or bits not in OFFERED:
            raise ValueError(
                f"bits must be 2, 3 or 4, got {bits!r}; with calibration, it may lie between them"
            )
        return dict.fromkeys(layers, int(bits))
    covered = {}
    for entry, value in bits.items():
        stages_for(value, f"bits[{entry!r}]")
        if not (holders := tuple(f"{name}." for name in matching(modules, entry))):
            raise ValueError(f"bits must name modules of the model, got {entry!r}")
        covered[entry] = [name for name in layers if f"{name}.".startswith(holders)]
    widest_first = sorted(covered, key=lambda entry: -len(covered[entry]))
    chosen = {name: int(bits[entry]) for entry in widest_first for name in covered[entry]}
    if missing := [name for name in layers if name not in chosen]:
        raise ValueError(
            f"bits must cover every layer that is quantised, got none for {len(missing)}, such as "
            f"{missing[0]}; add '*' for the rest, or name them in skip"
        )
    return {name: chosen[name] for name in layers}


def allocate(
    budget: float, sizes: Mapping[str, int], sensitivities: Mapping[str, float]
) -> dict[str, int]:
    """Spends a mean of at most `budget` bits, each where it saves the most loss for its bytes.

    A layer's sensitivity is its loss at any one number of bits.
    """
    chosen = dict.fromkeys(sizes, OFFERED[0])
    spare = (budget - OFFERED[0]) * sum(sizes.values())
    steps = [(name, bits) for bits in OFFERED[1:] for name in sizes]

    def saving(step: tuple[str, int]) -> float:
        name, bits = step
        return sensitivities.get(name, 0.0) / _GAIN_PER_BIT**bits / sizes[name]

    for name, bits in sorted(steps, key=saving, reverse=True):
        if sizes[name] <= spare:
            chosen[name], spare = bits, spare - sizes[name]
    return chosen
