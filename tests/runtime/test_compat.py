"""Other projects' private names stay in one place, and their loss is survived."""

import ast
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]

WITHOUT_PRIVATE_NAMES = """
import operator, warnings, torch

real = operator.attrgetter
operator.attrgetter = lambda *names: real(*(n + "_gone" * ("._" in f".{n}") for n in names))
import fastkern
operator.attrgetter = real
from fastkern.__main__ import main
from fastkern.runtime import native, torch_compat

assert "torch._C._get_tracing_state" in torch_compat.missing
with warnings.catch_warnings(record=True) as caught:
    assert main() == 0
    assert native.module() is None
(warning,) = [str(each.message) for each in caught if "fastkern" in str(each.message)]
assert "launches from Python" in warning and "lacks torch._C." in warning, warning
"""


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__":
            if ast.unparse(node).startswith(("torch.", "forward_ad.", "nn.", "triton.")):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom):
            is_tritons = node.module.startswith("triton.") and "language" not in node.module
            if is_tritons or (node.module.startswith("torch") and "._" in node.module):
                yield node.module


def test_only_the_compat_modules_use_private_names():
    found = {path.name for path in (ROOT / "src").rglob("*.py") if any(private_names(path))}
    assert found == {"torch_compat.py", "triton_compat.py"}


@pytest.mark.unsanitized
@pytest.mark.slow
def test_every_op_runs_under_a_pytorch_with_other_private_names(device):
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-c", WITHOUT_PRIVATE_NAMES], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert device == "cpu" or "Python launcher" in done.stdout


def test_no_later_torch_is_refused():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (torch,) = [each for each in map(Requirement, listed) if each.name == "torch"]
    assert all(version in torch.specifier for version in ("2.11.0", "2.15.0", "3.0"))
