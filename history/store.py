"""Folders of finished measurements. A file is written in one step, and is never replaced.

A store has a folder for each machine: asv's `machine.json`, asv's result files gzipped, and the
snapshots of the peers.
"""

from __future__ import annotations

import gzip
import io
import json
import math
import os
import subprocess
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from history import checkout
from history.checkout import Refusal

SHIPPED = checkout.ROOT / "history" / "results"
OWN = checkout.ROOT / ".asv" / "history"
BRANCH = "asv-results"
RESULTS, SNAPSHOTS = "*/*-*.json*", "*/*.peers.gz"


def add(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
        os.chmod(draft.name, 0o644)
        with suppress(FileExistsError):
            os.link(draft.name, path)


def _rounded(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _rounded(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_rounded(value) for value in data]
    return float(f"{data:.5g}") if isinstance(data, float) else data


def add_packed(path: Path, data: Any) -> None:
    text = json.dumps(_rounded(data), separators=(",", ":"))
    add(path, gzip.compress(text.encode(), mtime=0))


def load(path: Path) -> Any:
    try:
        content = path.read_bytes()
        return json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise Refusal(f"expected stored results in {path}, but: {error}") from error


def load_results(path: Path) -> dict[str, Any]:
    """Less the benchmarks that were skipped."""
    data, kept = load(path), {}
    for benchmark, row in data["results"].items():
        values = row[0] or [None]
        # One inf makes asv's step detection run for ever, and fill the memory.
        if any(value is not None and math.isinf(value) for value in values):
            raise Refusal(f"expected finite values in {path}, but {benchmark} has inf")
        if not all(value is not None and math.isnan(value) for value in values):
            kept[benchmark] = row
    return data | {"results": kept}


def copy_missing(source: Path, target: Path, pattern: str = "*/[!.]*") -> None:
    for path in source.glob(pattern):
        add(target / path.relative_to(source), path.read_bytes())


@contextmanager
def checked_out(revision: str | None) -> Iterator[Path]:
    """A temporary folder with the files of that commit, or with none if there is no such commit."""
    with tempfile.TemporaryDirectory() as folder:
        if found := revision and checkout.find_commit(revision):
            archive = subprocess.check_output(["git", "archive", found], cwd=checkout.ROOT)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
        yield Path(folder)


@contextmanager
def every_store() -> Iterator[list[Path]]:
    """Those that this clone can see without a network. Where two hold a file, the first counts."""
    with checked_out(f"origin/{BRANCH}") as published:
        yield [SHIPPED, published, OWN]
