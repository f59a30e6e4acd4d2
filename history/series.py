"""A series is one benchmark with one combination of its parameters. This names and titles them."""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from history import units

RIGHT, SHARE, SPILLS = "track_within_tolerance", "track_tolerance_used", "track_spills"

_SPELLINGS = {"gpu": "GPU", "cpu": "CPU", "dma": "DMA", "nki": "NKI", "sm90": "sm_90"}
_KINDS = {"time": "time", "timeraw": "time", "mem": "size", "peakmem": "peak memory"}
_TRACK_TITLES = {
    "track_damped_wall_ratio": "wall ratio",
    "track_wall_ratio_with_out": "wall ratio with out=",
}
_CASE = re.compile(r"([A-Za-z]\w*) (\S+ )*\d+(x\d+)*( .*)?")


def _words(identifier: str) -> str:
    words = re.split(r"_|(?<=[a-z\d])(?=[A-Z])", identifier)
    return " ".join(_SPELLINGS.get(word.lower(), word.lower()) for word in words if word)


def track_title(track: str) -> str:
    """`track_gpu_time` is `GPU time`, and `time_100_calls` is `time of 100 calls`."""
    kind, _, rest = _words(track).replace("peak mem ", "peakmem ", 1).partition(" ")
    return _TRACK_TITLES.get(track) or (f"{_KINDS[kind]} of {rest}" if kind in _KINDS else rest)


def title(benchmark: str) -> str:
    """`codec.GpuProduct.track_gpu_time` is `codec, GPU product: GPU time`."""
    name = Name(benchmark)
    owner = f"{name.family}, {_words(name.cls.replace('.', '_'))}" if name.cls else name.family
    return f"{owner}: {track_title(name.track)}"


def bare(text: str) -> str:
    """Without the quotes and spaces in which two spellings of a series or a device may differ."""
    return re.sub(r"""[\s_'"`\u2018\u2019\u201c\u201d]""", "", text).casefold()


def find(text: str, known: Iterable[Name]) -> Name:
    """The series that someone typed or pasted. Raises ValueError."""
    names = {str(name): name for name in known}
    if text in names:
        return names[text]
    alike = [name for spelling, name in names.items() if bare(spelling) == bare(text)]
    if len(alike) == 1:
        return alike[0]
    hint = "".join(f"; the nearest is {each}" for each in difflib.get_close_matches(text, names, 1))
    raise ValueError(f"expected a series of the suite, got {text!r}{hint}")


def _plain(text: str) -> str:
    """A string parameter without its quotes. Any other stays as its repr."""
    try:
        return str(ast.literal_eval(text)) if text[:1] in ("'", '"') else text
    except (SyntaxError, ValueError):
        return text


class Name(NamedTuple):
    benchmark: str
    """asv's dotted name: any packages, the module, any class, and the function."""
    params: tuple[str, ...] = ()
    """The repr of each parameter, as asv stores it."""

    @classmethod
    def of(cls, benchmark: str, reprs: Iterable[str]) -> Name:
        return cls(benchmark, tuple(reprs))

    @property
    def family(self) -> str:
        """The module or package directly under benchmarks/."""
        return self.benchmark.partition(".")[0] if "." in self.benchmark else "benchmarks"

    @property
    def cls(self) -> str:
        """All between the family and the function. It may be empty, or hold dots."""
        return ".".join(self.benchmark.split(".")[1:-1])

    @property
    def track(self) -> str:
        return self.benchmark.rpartition(".")[2]

    @property
    def key(self) -> tuple[str, ...]:
        return tuple(map(_plain, self.params))

    @property
    def case(self) -> str:
        return " ".join(self.key)

    @property
    def op(self) -> str:
        """The op, if the parameters name one and a size as a `Case` does. Else the class."""
        are_strings = all(param.startswith("'") for param in self.params)
        if are_strings and (case := _CASE.fullmatch(self.case)):
            return f"{self.family}.{case[1]}"
        return f"{self.family}.{self.cls}" if self.cls else self.benchmark

    def of_track(self, track: str) -> Name:
        return self._replace(benchmark=self.benchmark.removesuffix(self.track) + track)

    def __str__(self) -> str:
        """As asv prints it, and as its `--bench` matches it."""
        return f"{self.benchmark}({', '.join(self.params)})" if self.params else self.benchmark


class Value(NamedTuple):
    median: float | None
    """As stored. None if the benchmark failed."""
    statistics: Any = None
    samples: Any = None
    unit: str = ""
    """The stored unit, such as `1 + ULP`."""


Series = dict[Name, Value]
"""What was skipped is absent."""


def shown(value: Value | None) -> str:
    """In its real unit."""
    return units.show(value.median, value.unit) if value else "n/a"
