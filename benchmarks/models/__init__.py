"""Whole models, in the library that users get them from. Each module here adds one.

Its asv classes track the model cut to a few layers. Its `compare_cases(full, on_gpu)` gives the
cases of `python -m benchmarks.compare models`, which have their full depth.
"""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.harness.case import Case, choose


def _declared(full: bool, on_gpu: bool) -> Iterator[Case]:
    for found in pkgutil.iter_modules(__path__, f"{__name__}."):
        module = importlib.import_module(found.name)
        if hasattr(module, "compare_cases"):
            yield from module.compare_cases(full, on_gpu)


def compare_cases(full: bool, on_gpu: bool, *filters: Any) -> Sequence[Case]:
    return choose(_declared(full, on_gpu), *filters)


def __getattr__(name: str) -> Any:
    # Found late, because the modules import this package.
    if name == "OPS":
        cases = [*_declared(full=True, on_gpu=True), *_declared(full=True, on_gpu=False)]
        return tuple(dict.fromkeys(case.op for case in cases))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
