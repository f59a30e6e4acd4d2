"""Where built files are kept, and how any file is replaced in one step."""

from __future__ import annotations

import atexit
import hashlib
import os
import shutil
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_temporary: Path | None = None
_first_failure = threading.Lock()


def directory() -> Path:
    """Raises RuntimeError for a user who has no home folder and names no other."""
    if chosen := os.environ.get("FASTKERN_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastkern"


def _remove(folder: Path, owner: int) -> None:
    # A forked child inherits this handler.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def temporary_directory(reason: Exception) -> Path:
    """A cache that lasts as long as this process. The first call warns."""
    global _temporary
    with _first_failure:
        if _temporary is None:
            _temporary = Path(tempfile.mkdtemp(prefix="fastkern-"))
            atexit.register(_remove, _temporary, os.getpid())
            warnings.warn(
                f"fastkern cannot keep compiled kernels ({reason}), so every process compiles "
                "them anew; set FASTKERN_CACHE_DIR and TRITON_CACHE_DIR to writable folders",
                RuntimeWarning,
                stacklevel=2,
            )
    return _temporary


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """A path to write, which becomes `target` on success. Nobody ever sees half a file."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fastkern-") as folder:
        draft = Path(folder) / target.name
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        os.replace(draft, target)


def contents(path: Path) -> bytes:
    """What was built, without the checksum that `cached` appends."""
    return path.read_bytes()[:-_CHECKSUM_BYTES]


def _is_intact(path: Path) -> bool:
    with suppress(OSError):
        stored = path.read_bytes()
        return hashlib.sha256(stored[:-_CHECKSUM_BYTES]).digest() == stored[-_CHECKSUM_BYTES:]
    return False


def _keep(path: Path, built: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with written_aside(path) as draft:
        draft.write_bytes(built + hashlib.sha256(built).digest())
    return path


def cached(name: str, build: Callable[[], bytes], rebuild: bool = False) -> Path:
    """The cache's file `name`, which is built if it is absent or damaged.

    It ends in a checksum, which ELF loaders ignore. A read-only cache serves what it holds.
    """
    with suppress(RuntimeError):
        if not rebuild and _is_intact(directory() / name):
            return directory() / name
    if _temporary and not rebuild and _is_intact(_temporary / name):
        return _temporary / name
    built = build()
    try:
        return _keep(directory() / name, built)
    except (OSError, RuntimeError) as error:
        return _keep(temporary_directory(error) / name, built)
