"""Shows how far a long run has come."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from typing import TextIO, TypeVar

_SECONDS_BETWEEN_REPORTS = 5
_Item = TypeVar("_Item")


def open_terminal() -> TextIO:
    """asv captures the standard streams, so progress goes to the terminal if there is one."""
    try:
        return open("/dev/tty", "w")
    except OSError:
        return open(os.devnull, "w")


def with_progress(items: Iterable[_Item], total: int, verb: str, stream: TextIO) -> Iterator[_Item]:
    start = reported = time.monotonic()
    for done, item in enumerate(items):
        if (now := time.monotonic()) - reported >= _SECONDS_BETWEEN_REPORTS:
            reported = now
            print(f"[{verb} {done} of {total} in {now - start:.0f} s]", file=stream, flush=True)
        yield item
