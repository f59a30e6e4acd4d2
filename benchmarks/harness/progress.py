"""Shows how far a long run has come."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import TextIO, TypeVar

from tqdm import tqdm

_Item = TypeVar("_Item")


class _Bar(tqdm):
    # The monitor is a thread, and we fork workers while a bar shows.
    monitor_interval = 0


def open_terminal() -> TextIO:
    """asv captures the standard streams, so progress goes to the terminal if there is one."""
    try:
        return open("/dev/tty", "w")
    except OSError:
        return open(os.devnull, "w")


def with_progress(items: Iterable[_Item], total: int, verb: str, stream: TextIO) -> Iterable[_Item]:
    """The bar shows only on a terminal, and goes when it is done."""
    return _Bar(items, verb, total, leave=False, file=stream, disable=None, unit="case")
