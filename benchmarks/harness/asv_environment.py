"""An asv environment that borrows torch from the Python that runs asv.

Each commit is built and installed into it, and nothing else is, so it needs no package index.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from asv import commands, util
from asv.plugins.virtualenv import Virtualenv

from benchmarks.harness import selection

_CHECKOUT = Path(__file__).resolve().parents[2]


def setup() -> None:
    """asv calls this when it loads the plugin."""
    parser, _ = commands.make_argparser()
    # `asv find` takes one pattern, `run` and `continuous` take many, and the others none.
    patterns = getattr(parser.parse_args(), "bench", None) or []
    selection.export([patterns] if isinstance(patterns, str) else patterns)


def _host_packages() -> list[Path]:
    """The host's import path, less the checkout: commits must not see the working tree's code."""
    folders = (Path(entry).resolve() for entry in sys.path)
    return [f for f in folders if f.is_dir() and f not in (_CHECKOUT, _CHECKOUT / "src")]


class HostPackages(Virtualenv):
    tool_name = "host"

    def __init__(self, conf: Any, python: str, requirements: Any, tagged_env_vars: Any) -> None:
        # Imported late, as `asv publish` loads this module too and has no use for torch.
        from benchmarks.harness import machine

        # asv puts requirements into the name of each result file and of each series.
        super().__init__(conf, python, requirements | machine.asv_facts(), tagged_env_vars)

    def _setup(self) -> None:
        options = ["--no-setuptools", "--no-periodic-update"]
        util.check_call([sys.executable, "-m", "virtualenv", *options, self._path])

    def create(self) -> None:
        super().create()
        site_packages = next(Path(self._path).glob("lib/python*/site-packages"))
        (site_packages / "host.pth").write_text("".join(f"{f}\n" for f in _host_packages()))
