"""Makes a user's runs take turns with the accelerator, or they would slow each other."""

from __future__ import annotations

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch


@contextmanager
def alone_on(device: torch.device) -> Iterator[None]:
    with (Path(tempfile.gettempdir()) / f"fastkern-{os.getuid()}.lock").open("w") as file:
        if device.type != "cpu":
            # Unlike `flock`, this lock does not pass to forked workers, and so ends with us.
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield
