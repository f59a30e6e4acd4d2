"""Folders of finished measurements. A file is written in one step, and is never replaced.

A store has a folder for each machine: asv's `machine.json`, asv's result files gzipped, and the
snapshots of the peers. A run of chosen series has a `~` and a tag at the end of its name, so that
it never stands in the way of another run of the same commit.
"""

from __future__ import annotations

import functools
import gzip
import hashlib
import io
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from history import asv_compat, checkout
from history.asv_compat import Run
from history.checkout import Refusal

SHIPPED = checkout.ROOT / "history" / "results"
OWN = checkout.ROOT / ".asv" / "history"
BRANCH = "asv-results"
HTML = checkout.ROOT / ".asv" / "html"
ASV_RESULTS = checkout.ROOT / ".asv" / "results"
RESULTS, SNAPSHOTS, MACHINES = "*/[!.]*-*.json*", "*/*.peers.gz", "*/machine.json"
_SNAPSHOT_FIELDS = {"commit": str, "facts": dict, "packages": dict, "cases": list, "kernels": list}
_CASE_FIELDS = {"family": str, "key": list, "ours": dict, "floor": dict, "peers": dict}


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


def add_run(store: Path, run: Run) -> None:
    name, patterns = asv_compat.file_name(run), asv_compat.selection(run) or [""]
    tag = "" if "" in patterns else "~" + hashlib.sha256(repr(patterns).encode()).hexdigest()[:8]
    add_packed(store / name.with_name(f"{name.stem}{tag}.json.gz"), run)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, ValueError, zlib.error) as error:
        raise Refusal(f"expected stored results in {path}, but: {error}") from error


def load(path: Path) -> Any:
    with _naming(path):
        content = path.read_bytes()
        return json.loads(gzip.decompress(content) if path.suffix == ".gz" else content)


def _whole_name(path: Path) -> Path:
    """The name that asv has for this file."""
    return Path(path.parent.name, re.sub(r"(~\w{8})?\.json(\.gz)?$", ".json", path.name))


def load_results(path: Path) -> Run:
    """Less the benchmarks that were skipped. A damaged file is refused by name."""
    with _naming(path):
        run = asv_compat.validated(load(path))
        if run["params"]["machine"] != path.parent.name:
            raise ValueError(f"it is of the machine {run['params']['machine']!r}")
        if not path.name.startswith(run["commit_hash"][:8]):
            raise ValueError(f"it is of the commit {run['commit_hash'][:8]}")
    return run


def _check_fields(data: Any, fields: dict[str, type]) -> None:
    present = data if isinstance(data, dict) else {}
    if missing := [key for key, kind in fields.items() if not isinstance(present.get(key), kind)]:
        raise ValueError(f"it has no {', '.join(missing)}")


def snapshot_name(commit: str, part: str | None = None) -> str:
    """That of the tracked cases, or of a part with other cases."""
    return f"{commit[:8]}{f'~{part}' if part else ''}.peers.gz"


def load_snapshot(path: Path) -> dict[str, Any]:
    with _naming(path):
        _check_fields(snapshot := load(path), _SNAPSHOT_FIELDS)
        for case in snapshot["cases"]:
            _check_fields(case, _CASE_FIELDS)
    return snapshot


def load_machine(path: Path) -> dict[str, Any]:
    with _naming(path):
        _check_fields(facts := load(path), {"machine": str, "version": int})
        if facts["machine"] != path.parent.name:
            raise ValueError(f"it is of the machine {facts['machine']!r}")
    return facts


_LOADERS = {MACHINES: load_machine, SNAPSHOTS: load_snapshot, RESULTS: load_results}
OnDamage = Callable[[Refusal], object]


def warn(damage: Refusal) -> None:
    print(f"Skipped: {damage}", file=sys.stderr)


def sound_files(store: Path, pattern: str, on_damage: OnDamage = warn) -> Iterator[Path]:
    """The store's files of one kind that can be read. Each of the others goes to `on_damage`."""
    for path in sorted(store.glob(pattern)):
        try:
            _LOADERS[pattern](path)
        except Refusal as damage:
            on_damage(damage)
        else:
            yield path


def require_sound(store: Path) -> list[Path]:
    """The store's files, unless one is damaged."""
    damages: list[Refusal] = []
    found = [path for each in _LOADERS for path in sound_files(store, each, damages.append)]
    if damages:
        raise Refusal("\n".join([*map(str, damages), "Delete that, and run this again."]))
    return found


def runs(stores: Sequence[Path], on_damage: OnDamage = warn) -> Iterator[Run]:
    """One for each commit, machine and environment. Of two values, the earlier store's counts."""
    files = defaultdict(list)
    for store in stores:
        for path in sorted(store.glob(RESULTS)):
            files[_whole_name(path)].append(path)
    for paths in files.values():
        parts = []
        for path in paths:
            try:
                parts.append(load_results(path))
            except Refusal as damage:
                on_damage(damage)
        if parts:
            yield functools.reduce(asv_compat.merged, parts)


def unpack(stores: Sequence[Path], target: Path, on_damage: OnDamage = warn) -> set[str]:
    """Joins the stores into a results folder for asv. Returns the benchmarks with any result."""
    for store, pattern in itertools.product(stores, (MACHINES, SNAPSHOTS)):
        for path in sound_files(store, pattern, on_damage):
            add(target / path.relative_to(store), path.read_bytes())
    benchmarks = set()
    for run in runs(stores, on_damage):
        path = target / asv_compat.file_name(run)
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(run))
        benchmarks.update(run["results"])
    return benchmarks


def copy_missing(source: Path, target: Path, pattern: str = "*/[!.]*") -> None:
    for path in source.glob(pattern):
        add(target / path.relative_to(source), path.read_bytes())


@contextmanager
def checked_out(revision: str | None, label: str = "commit") -> Iterator[Path]:
    """A temporary folder with the files of that commit, or with none if there is no such commit."""
    # The label shows in the path of a damaged file.
    with tempfile.TemporaryDirectory(prefix=f"{label}-") as folder:
        if found := revision and checkout.find_commit(revision):
            command = ["git", "archive", "--format=zip", "-0", found]
            archive = subprocess.check_output(command, cwd=checkout.ROOT)
            with zipfile.ZipFile(io.BytesIO(archive)) as files:
                files.extractall(folder)
        yield Path(folder)


@contextmanager
def every_store() -> Iterator[list[Path]]:
    """Those that this clone can see without a network. Where two hold a file, the first counts."""
    with checked_out(f"origin/{BRANCH}", BRANCH) as published:
        yield [SHIPPED, published, OWN]
