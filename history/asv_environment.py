"""An asv environment that borrows its packages from the Python that runs asv.

Only each commit and the requirements in asv's matrix are installed into it. So without a matrix it
needs no package index.
"""

from __future__ import annotations

import importlib.util
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import Any

from asv import util
from asv.environment import ExistingEnvironment
from asv.plugins.virtualenv import Virtualenv

from history.checkout import ROOT, Refusal

NO_TORCH = "asv's Python has no torch; run `make setup` once, then this command"
_HOST_PYTHON = "{}.{}".format(*sys.version_info)
_DEVICE = "from benchmarks.harness import machine; print(machine.asv_facts()['device'])"
_MISSING = (
    "import importlib.util as u, sys; print(*(n for n in sys.argv[1:] if not u.find_spec(n)))"
)


def host_has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def _host_packages() -> list[Path]:
    """The host's import path, less the checkout: commits must not see the working tree's code."""
    folders = (Path(entry).resolve() for entry in sys.path)
    return [f for f in folders if f.is_dir() and f not in (ROOT, ROOT / "src")]


def _host_facts(declared: dict[str, str]) -> dict[str, str]:
    if not host_has_torch():
        return {}
    from benchmarks.harness import machine  # Late, because it imports torch.

    # Another torch may bring its own Triton.
    replaced = {*declared, *["triton"] * ("torch" in declared)}
    return {name: fact for name, fact in machine.asv_facts().items() if name not in replaced}


class HostPackages(Virtualenv):
    tool_name = "host"

    def __init__(self, conf: Any, python: str, requirements: Any, tagged_env_vars: Any) -> None:
        self._declared = {name.removeprefix("pip+"): pin for name, pin in requirements.items()}
        # asv puts requirements into the name of each result file and of each series.
        super().__init__(conf, python, requirements | _host_facts(self._declared), tagged_env_vars)

    def _setup(self) -> None:
        options = ["--no-setuptools", "--no-periodic-update"]
        util.check_call([sys.executable, "-m", "virtualenv", *options, self._path])
        # Before the host's packages show, or pip would take them for installed.
        pins = (f"{name}{'==' * pin[:1].isdigit()}{pin}" for name, pin in self._declared.items())
        if self._declared:
            self._run_pip(["install", *pins])

    def create(self) -> None:
        is_first_use = not self._is_setup
        super().create()
        site_packages = next(Path(self._path).glob("lib/python*/site-packages"))
        (site_packages / "host.pth").write_text("".join(f"{f}\n" for f in _host_packages()))
        if is_first_use and "torch" in self._declared:
            found, named = self.run(["-c", _DEVICE], cwd=ROOT).strip(), self.requirements["device"]
            if found != named:
                raise util.UserError(
                    f"the matrix's torch runs on {found}, but this Python's on {named}; "
                    "give both the same kind of build, as with PIP_EXTRA_INDEX_URL"
                )


def _needed_packages() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [re.match(r"[\w.-]+", each)[0] for each in project["dependencies"]]


def require_usable(environment: Any) -> None:
    """Says what to do about an environment in which the suite could not be imported."""
    if isinstance(environment, HostPackages):
        if not host_has_torch():
            raise Refusal(NO_TORCH)
        if environment.python != _HOST_PYTHON:
            raise Refusal(
                f"expected Python {_HOST_PYTHON}, whose packages are borrowed, got "
                f"{environment.python}; delete .venv and run `make setup PYTHON=...` with that one"
            )
    elif isinstance(environment, ExistingEnvironment):
        python = environment._executable
        command = [python, "-P", "-c", _MISSING, "torch", "fastkern", "asv_runner"]
        if missing := subprocess.check_output(command, text=True).split():
            raise Refusal(
                f"{python} lacks {', '.join(missing)}; leave out -E, or run "
                f"`{python} -m pip install --editable '.[bench]'`"
            )
    else:
        declared = {name.removeprefix("pip+") for name in environment.requirements}
        if missing := [name for name in _needed_packages() if name not in declared]:
            raise Refusal(
                f"a {environment.tool_name} environment would lack {', '.join(missing)}; leave "
                'out -E, or list them under "matrix" in asv.conf.json'
            )
