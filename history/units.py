"""Real units. Some tracks store a shifted or damped value, to suit asv's one threshold."""

from __future__ import annotations

import math
import re
import unicodedata
from typing import Any, NamedTuple

WORST = 1e6
"""The suite caps errors here, and gives it for NaN or a crash."""
TIMES = "\N{MULTIPLICATION SIGN}"


class Unit(NamedTuple):
    name: str
    """Of the real value: `s`, `bytes`, `ULP`. Empty for a plain number."""
    offset: int = 0
    scale: int = 1
    power: int = 1
    is_capped: bool = False

    def real(self, stored: Any) -> Any:
        """Of a number or a NumPy array."""
        return (stored - self.offset) ** self.power * self.scale

    def stored(self, real: float) -> float:
        return (real / self.scale) ** (1 / self.power) + self.offset

    def is_worst(self, stored: Any) -> Any:
        """Whether the value stands for NaN, a crash or an error past the cap."""
        return (stored >= WORST) & self.is_capped


_UNITS = {
    "seconds": Unit("s"),
    "unit": Unit(""),
    "ratio": Unit(TIMES),
    "ratio^0.25": Unit(TIMES, power=4),
    "1 + ULP": Unit("ULP", offset=1, is_capped=True),
    "1 + bytes": Unit("bytes", offset=1, is_capped=True),
    "1 + share": Unit("% of tolerance", offset=1, scale=100, is_capped=True),
    "relative L2": Unit("relative L2", is_capped=True),
    "MSE": Unit("MSE", is_capped=True),
}
_MULTIPLES = {
    "s": {"ns": 1e-9, "µs": 1e-6, "ms": 1e-3, "s": 1},
    "bytes": {"bytes": 1, "kB": 1e3, "MB": 1e6, "GB": 1e9},
}
_OTHER_SPELLINGS = {"us": "µs", "seconds": "s", "b": "bytes", "x": TIMES, "%": "% of tolerance"}
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)\s*(.*)")


def of(stored_unit: str) -> Unit:
    """An ordinary benchmark's unit is taken at its word."""
    return _UNITS.get(stored_unit) or Unit(stored_unit)


def _multiples(unit: Unit) -> dict[str, float]:
    return _MULTIPLES.get(unit.name, {unit.name: 1})


def quantity(stored: float, stored_unit: str) -> str:
    """The real value and its unit, in a form that `parse` reads."""
    real, multiples = of(stored_unit).real(stored), _multiples(of(stored_unit))
    fitting = [name for name, size in multiples.items() if abs(real) >= size]
    name = fitting[-1] if fitting else next(iter(multiples))
    number = f"{float(f'{real / multiples[name]:.4g}'):.9g}"
    return number + name if name[:1] in ("", "%", TIMES) else f"{number} {name}"


def show(stored: float | None, stored_unit: str) -> str:
    """`show(1.5, "1 + ULP")` is `0.5 ULP`."""
    if stored is None:
        return "failed"
    if of(stored_unit).is_worst(stored):
        return "no valid result"
    return "passed" if stored_unit == "passed" else quantity(stored, stored_unit)


def ratio(before: float, after: float, stored_unit: str) -> float:
    """Of the real values. It is infinite for a rise from zero or less."""
    old, new = map(of(stored_unit).real, (before, after))
    if old > 0 and new >= 0:
        return new / old
    return 1.0 if new == old else math.inf if new > old else 0.0


def change(before: float, after: float, stored_unit: str) -> str:
    """As in `1.60× worse`, of the real values."""  # noqa: RUF002
    found = ratio(before, after, stored_unit)
    word = "worse" if found > 1 else "better"
    if found in (0, math.inf) or any(map(of(stored_unit).is_worst, (before, after))):
        return word
    return "unchanged" if found == 1 else f"{max(found, 1 / found):.2f}{TIMES} {word}"


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().strip()


def parse(text: str, stored_unit: str) -> float:
    """The stored value for a real one, such as `28 µs`. Raises ValueError."""
    unit = of(stored_unit)
    multiples = _multiples(unit)
    known = {_folded(name): size for name, size in multiples.items()}
    known |= {n: multiples[usual] for n, usual in _OTHER_SPELLINGS.items() if usual in multiples}
    if len(multiples) == 1 and unit.scale == 1:
        known[""] = 1
    found = _QUANTITY.fullmatch(_folded(text))
    if not found or found[2] not in known:
        wanted = f"a number and {' or '.join(multiples)}" if unit.name else "a number"
        raise ValueError(f"expected {wanted}, got {text!r}")
    real = float(found[1]) * known[found[2]]
    if not math.isfinite(real) or (real < 0 and stored_unit in _UNITS and unit.name):
        raise ValueError(f"expected a finite number of 0 or more, got {text!r}")
    return unit.stored(real)
