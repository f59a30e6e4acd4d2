"""The package as a stranger gets it."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fastkern import __main__ as self_check
from fastkern.runtime import registry
from tests.history.project import Project


def pip(*arguments):
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *options], check=True)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_holds_every_file_and_runs_every_family(tmp_path, origin):
    project, site = Project(tmp_path), tmp_path / "site"
    project.commit()
    source = project.package.parent
    wanted = {path.relative_to(source) for path in source.rglob("*")}
    requirement = f"git+{project.root.as_uri()}"
    if origin == "wheel":
        pip("wheel", "--wheel-dir", tmp_path, project.root)
        (requirement,) = tmp_path.glob("*.whl")
    pip("install", "--target", site, requirement)
    assert wanted <= {path.relative_to(site) for path in site.rglob("*")}

    environment = os.environ | {"PYTHONPATH": str(site)}
    command = [sys.executable, "-m", "fastkern"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    path = " CUDA kernel, " if torch.cuda.is_available() else " portable  "
    families = {line.split(".")[0] for line in output.splitlines() if path in line}
    assert families == {"activation", "layout", "codec", "pruning", "mamba3"}


def test_the_self_check_names_an_op_that_fails(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    faults = {"activation.gelu_quick": lambda x: 2 * x, "activation.silu_and_mul": lambda x: 1 / 0}
    entries = [replace(e, function=faults.get(e.name, e.function)) for e in registry.entries()]
    monkeypatch.setattr(registry, "entries", lambda: entries)
    assert self_check.main() == 1
    failed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed == ["activation.silu_and_mul", "activation.gelu_quick"]
