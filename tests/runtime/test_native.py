"""Building the launcher, and importing the package without doing so."""

import os
import subprocess
import sys

import pytest

from fastkern.runtime import native
from fastkern.runtime.launcher import PythonLauncher, Routes

BUILD = "from fastkern.runtime import native; print(native.load_module().Launcher.__name__)"


def start(code, cache, **environment):
    environment = os.environ | {"FASTKERN_CACHE_DIR": str(cache)} | environment
    command = [sys.executable, "-c", code]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def test_importing_and_cpu_calls_need_no_gpu_triton_or_compiler(tmp_path):
    code = """
import sys, torch
sys.modules["triton"] = sys.modules["cuda"] = None
import fastkern
fastkern.activation.silu_and_mul(torch.ones(2))
print(torch.cuda.is_initialized(), "torch._dynamo" in sys.modules)
"""
    assert start(code, tmp_path).communicate()[0] == "False False\n"
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_concurrent_builds_share_one_file_and_repair_a_broken_one(tmp_path):
    pytest.importorskip("triton")
    processes = [start(BUILD, tmp_path) for _ in range(3)]
    assert [process.communicate()[0] for process in processes] == ["Launcher\n"] * 3
    (built,) = tmp_path.iterdir()
    assert start(BUILD, tmp_path, CXX="false").communicate()[0] == "Launcher\n"
    built.write_bytes(built.read_bytes()[: built.stat().st_size // 2])
    assert start(BUILD, tmp_path).communicate()[0] == "Launcher\n"


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("CXX", "false", "false exited with 1"),
        ("CXX", "no-such-compiler", "no-such-compiler"),
    ],
)
def test_one_warning_says_why_python_takes_over(monkeypatch, tmp_path, variable, value, reason):
    pytest.importorskip("triton")
    monkeypatch.setenv("FASTKERN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv(variable, value)
    native._configured.cache_clear()
    try:
        with pytest.warns(RuntimeWarning, match=reason) as caught:
            launchers = [native.new_launcher(Routes(print, print)) for _ in range(3)]
    finally:
        native._configured.cache_clear()
    assert len(caught) == 1
    assert all(isinstance(launcher, PythonLauncher) for launcher in launchers)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_kernels_run_without_any_compiler(tmp_path):
    code = """
import torch, warnings, fastkern
x = torch.randn(4, 64, device="cuda")
with warnings.catch_warnings(record=True) as caught:
    results = [fastkern.activation.silu_and_mul(x) for _ in range(2)]
    fastkern.activation.gelu_quick(x)
expected = torch.nn.functional.silu(x[:, :32]) * x[:, 32:]
print(torch.allclose(results[1], expected), sum("fastkern" in str(w.message) for w in caught))
"""
    process = start(code, tmp_path, CC="false", CXX="false", TRITON_CACHE_DIR=str(tmp_path))
    assert process.communicate()[0] == "True 1\n"
