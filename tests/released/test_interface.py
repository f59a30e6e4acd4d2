"""Everything that the README and docs offered at `f5183b0` still works. Never edit the records."""

import inspect
import json
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fastkern  # noqa: F401
from tests.machine_code import require_compilers

HERE, ROOT = Path(__file__).parent, Path(__file__).parents[2]
RELEASED = json.loads((HERE / "interface.json").read_text())
EXAMPLES = (HERE / "examples.md").read_text()
# These keep their positions, and their old keywords work too.
RENAMED = {"fewest_blocks": "min_blocks", "together": "min_blocks_per_sm"}

MEASURE_THE_WORKED_EXAMPLE = """
import sys, torch, benchmarks, fastkern
fastkern.__path__.append(f"{sys.argv[1]}/src/fastkern")
benchmarks.__path__.append(f"{sys.argv[1]}/benchmarks")
from benchmarks import relu
from fastkern.relu import relu_squared

x = torch.randn(5, requires_grad=True)
relu_squared(x).sum().backward()
torch.testing.assert_close(x.grad, 2 * x.relu())
for cls in (relu.Simulated, relu.Sm90, *[relu.Gpu] * torch.cuda.is_available()):
    for case in cls.cases():
        record = cls.venue.examine(case, torch.device(cls.venue.device))
        assert not record.failure, record.failure
        print(cls.__name__, round(record.max_ulp, 1) if cls is not relu.Sm90 else record.metrics)
"""


@pytest.mark.parametrize("name", RELEASED["names"])
def test_a_name_takes_its_released_arguments(name):
    found, listed = pkgutil.resolve_name(name), RELEASED["names"][name]
    if listed is None:
        return
    signature = inspect.signature(found)
    order, required = list(signature.parameters), {}
    for position, parameter in enumerate(re.split(r", (?=[*:\w]+(?:[=,]|$))", listed)):
        kind, keyword, default = re.fullmatch(r"([*:]*)(\w*)=?(.*)", parameter).groups()
        if kind.startswith("*"):
            wanted = (
                inspect.Parameter.VAR_KEYWORD if kind == "**" else inspect.Parameter.VAR_POSITIONAL
            )
            assert wanted in [each.kind for each in signature.parameters.values()]
        elif keyword:
            assert keyword in order
            keyword = RENAMED.get(keyword, keyword)
            assert kind == ":" or order[position] == keyword
            if default:
                assert repr(signature.parameters[keyword].default) == default
            else:
                required[keyword] = None
    signature.bind(**required)


@pytest.mark.parametrize("name", RELEASED["operators"])
def test_an_operator_that_exported_programs_may_hold(name):
    # `torch.library.opcheck` takes a name only if it has one overload.
    assert getattr(torch.ops.fastkern, name).overloads() == ["default"]
    arguments = getattr(torch.ops.fastkern, name).default._schema.arguments
    assert [argument.name for argument in arguments] == RELEASED["operators"][name].split()


def test_make_has_its_targets():
    subprocess.run(
        ["make", "--dry-run", *RELEASED["make"]], cwd=ROOT, check=True, capture_output=True
    )


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", EXAMPLES, re.S), ids=len)
def test_an_example(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(code, {})


@pytest.mark.unsanitized
@pytest.mark.slow
def test_the_worked_example(tmp_path, device):
    require_compilers()
    for name, code in re.findall(r'```python title="(.*?)"\n(.*?)```', EXAMPLES, re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    command = [sys.executable, "-c", MEASURE_THE_WORKED_EXAMPLE, tmp_path]
    lines = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    assert lines[:2] == ["Simulated 0.5", "Sm90 {'spilled bytes': 0}"]
    assert device == "cpu" or lines[2:] == ["Gpu 0.5"] * 2
