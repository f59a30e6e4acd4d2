"""asv's results as one value for each series, and the names that people read."""

from __future__ import annotations

import ast
import itertools
import math
import re
from typing import Any, NamedTuple

_SPELLINGS = {"gpu": "GPU", "cpu": "CPU", "dma": "DMA", "nki": "NKI", "sm90": "sm_90"}
_TRACK_TITLES = {
    "time_100_calls": "time of 100 calls",
    "track_wall_ratio_with_out": "wall ratio with out=",
}


def _spelled(words: list[str]) -> str:
    return " ".join(_SPELLINGS.get(word.lower(), word.lower()) for word in words)


def track_title(track: str) -> str:
    return _TRACK_TITLES.get(track) or _spelled(track.split("_")[1:])


def title(benchmark: str) -> str:
    """`codec.GpuProduct.track_gpu_time` is `codec, GPU product: GPU time`."""
    family, cls, track = benchmark.split(".")
    return f"{family}, {_spelled(re.findall('[A-Z][^A-Z]*', cls))}: {track_title(track)}"


class Name(NamedTuple):
    family: str
    cls: str
    track: str
    key: tuple[str, ...]

    @classmethod
    def of(cls, benchmark: str, reprs: tuple[str, ...]) -> Name:
        return cls(*benchmark.split("."), tuple(map(ast.literal_eval, reprs)))

    @property
    def benchmark(self) -> str:
        return ".".join(self[:3])

    @property
    def case(self) -> str:
        return " ".join(self.key)

    @property
    def op(self) -> str:
        return f"{self.family}.{self.case.split()[0]}"

    def of_track(self, track: str) -> Name:
        return self._replace(track=track)

    def __str__(self) -> str:
        return f"{self.benchmark}({', '.join(map(repr, self.key))})"


class Value(NamedTuple):
    median: float | None
    """None if it failed."""
    statistics: Any = None
    samples: Any = None


Series = dict[Name, Value]
"""What was skipped is absent."""


def read(results: Any) -> Series:
    found = {}
    for benchmark in results.get_all_result_keys():
        axes = results.get_result_params(benchmark)
        getters = results.get_result_value, results.get_result_stats, results.get_result_samples
        columns = (get(benchmark, axes) for get in getters)
        for reprs, median, *rest in zip(itertools.product(*axes), *columns, strict=True):
            if median is None or not math.isnan(median):
                found[Name.of(benchmark, reprs)] = Value(median, *rest)
    return found


def shown(name: Name, value: Value | None) -> str:
    if value is None or value.median is None:
        return "n/a" if value is None else "failed"
    if re.search("time|latency", name.track):
        return f"{value.median * 1e6:.4g} µs" if value.median < 0.01 else f"{value.median:.3g} s"
    return f"{value.median:.4g}"
