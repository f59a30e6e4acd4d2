"""Fits asv's own commands to this project. asv loads it, as asv.conf.json asks."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from asv import commands, environment, util
from asv.results import Results

from benchmarks.harness import selection
from history import asv_compat, asv_environment, checkout, register, store
from history.checkout import Refusal

_MEASURING = {"Run", "Continuous", "Find", "Profile", "Check", "Setup"}
_READING = {"Show", "Compare", "Publish", "GithubPages"}


def _hand_over_to_venv(arguments: Namespace) -> None:
    """An asv that was installed apart, as by pipx, has none of the project's packages."""
    python = checkout.ROOT / ".venv" / "bin" / "python"
    if asv_environment.host_has_torch() or not python.exists():
        return
    if subprocess.run([python, "-c", "import asv, torch"], capture_output=True).returncode == 0:
        # asv has moved to the folder of its configuration.
        moved = ["--config", Path(arguments.config).name] if arguments.config else []
        os.execv(python, [python, "-m", "asv", *sys.argv[1:], *moved])


def _record_selection(patterns: list[str]) -> None:
    """asv stores the same NaN for a series that was skipped and for one that was not selected."""
    save = Results.save

    def save_with_selection(results: Results, folder: str) -> None:
        results.duration.update({asv_compat.SELECTED.format(each): 0 for each in patterns or [""]})
        save(results, folder)

    Results.save = save_with_selection


def _refuse_to_profile_a_record(pattern: str) -> None:
    suite = asv_compat.discover()
    chosen = [name for name in asv_compat.names(suite) if re.search(pattern, str(name))]
    if chosen and all("is_timed" in suite[name.benchmark] for name in chosen):
        raise Refusal(
            f"{chosen[0].benchmark} only reads a stored record; to profile its kernels, run "
            f'`make profile CASE="{chosen[0].case}"`'
        )


def _machine_with(results: Path, *revisions: str) -> str | None:
    """The one that has measured all these commits: this machine, or else the only other."""
    prefixes = [(checkout.find_commit(each) or each)[:8] for each in revisions]
    having = [
        folder.name
        for folder in results.iterdir()
        if all(any(folder.glob(f"{prefix}*-*.json")) for prefix in prefixes)
    ]
    own = asv_compat.known_machine()
    return own if own in having else having[0] if len(having) == 1 else None


@contextmanager
def _every_result(conf: Any) -> Iterator[None]:
    """Shows asv all the stores as its results folder, and leaves the real one as it is."""
    with tempfile.TemporaryDirectory() as folder, store.every_store() as stores:
        measured = store.unpack([*stores, Path(conf.results_dir)], Path(folder))
        suite = {name: each for name, each in asv_compat.discover().items() if name in measured}
        asv_compat.save_suite(suite, Path(folder))
        conf.results_dir = folder
        yield


def _prepare(command: str, conf: Any, arguments: Namespace, stack: ExitStack) -> None:
    if command in _MEASURING:
        for each in environment.get_environments(conf, arguments.env_spec, verbose=False):
            asv_environment.require_usable(each)
        if not getattr(arguments, "machine", None) and asv_environment.host_has_torch():
            register.register()
    if command == "Profile":
        _refuse_to_profile_a_record(arguments.benchmark)
    if command in _READING and getattr(conf, "read_every_store", False):
        if not asv_environment.host_has_torch():
            raise Refusal(asv_environment.NO_TORCH)
        stack.enter_context(_every_result(conf))
    if command == "Compare" and not arguments.machine and Path(conf.results_dir).is_dir():
        revisions = arguments.revision1, arguments.revision2
        arguments.machine = _machine_with(Path(conf.results_dir), *revisions)
    if command == "GithubPages":
        # asv builds on the local branch. A fresh clone has none, and its push would be rejected.
        with suppress(Refusal):
            checkout.git("fetch", ".", "refs/remotes/origin/gh-pages:refs/heads/gh-pages")


def setup() -> None:
    """asv calls this just before it runs the command."""
    arguments = commands.make_argparser()[0].parse_args()
    _hand_over_to_venv(arguments)
    # `asv find` takes one pattern, `run` and `continuous` take many, and the others none.
    bench = getattr(arguments, "bench", None) or []
    patterns = [bench] if isinstance(bench, str) else bench
    selection.export(patterns)
    command = arguments.func.__self__
    if command.__name__ in ("Run", "Continuous", "Find"):
        _record_selection(patterns)
    run = command.run_from_conf_args

    def prepare_and_run(conf: Any, arguments: Namespace) -> Any:
        with ExitStack() as stack:
            try:
                _prepare(command.__name__, conf, arguments, stack)
            except Refusal as error:
                raise util.UserError(str(error)) from error
            return run(conf, arguments)

    command.run_from_conf_args = staticmethod(prepare_and_run)
