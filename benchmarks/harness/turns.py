"""Makes a user's runs take turns with the accelerator, or they would slow each other."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import torch

from benchmarks.harness.progress import open_terminal


def _lock(file: TextIO) -> None:
    # Unlike `flock`, this lock does not pass to forked workers, and so ends with us.
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        with open_terminal() as terminal:
            print("[waiting for another run to leave the device]", file=terminal)
        fcntl.lockf(file, fcntl.LOCK_EX)


@contextmanager
def alone_on(device: torch.device) -> Iterator[None]:
    with (Path(tempfile.gettempdir()) / f"fastkern-{os.getuid()}.lock").open("w") as file:
        if device.type != "cpu":
            _lock(file)
        yield
