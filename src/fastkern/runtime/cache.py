"""Where built files are kept, and how any file is replaced in one step."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def directory() -> Path:
    if chosen := os.environ.get("FASTKERN_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastkern"


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` on success. Nobody ever sees half a file."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fastkern-") as folder:
        draft = Path(folder) / target.name
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)
