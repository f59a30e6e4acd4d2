"""The package as a stranger gets it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from fastkern import __main__ as self_check
from fastkern import activation

ROOT = Path(__file__).parents[1]


def test_a_wheel_holds_every_file_and_runs_every_family(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    junk = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "src", source / "src", ignore=junk)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    wanted = {path.relative_to(source / "src") for path in (source / "src").rglob("*")}
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    assert wanted <= {path.relative_to(site) for path in site.rglob("*")}

    environment = os.environ | {"PYTHONPATH": str(site), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "fastkern"]
    output = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    families = {line.split(".")[0] for line in output.splitlines() if " portable  " in line}
    assert families == {"activation", "layout", "codec", "pruning", "mamba3"}


def test_the_self_check_names_an_op_that_fails(monkeypatch, capsys):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(activation, "gelu_quick", lambda x: x * x.itemsize)
    monkeypatch.setattr(activation, "silu_and_mul", lambda x: 1 / 0)
    assert self_check.main() == 1
    failed = [line.split()[0] for line in capsys.readouterr().out.splitlines() if "FAILED" in line]
    assert failed == ["activation.silu_and_mul", "activation.gelu_quick"]
