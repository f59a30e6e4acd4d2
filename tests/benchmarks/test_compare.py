import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import activation as classes
from benchmarks import compare
from benchmarks.cases import activation, activation_peers, layout, layout_conv_input, layout_peers
from benchmarks.cases.activation_peers import EAGER
from fastkern import activation as ops

ROOT = Path(__file__).parents[2]
ONE_CASE = ["activation", "--ops", "silu_and_mul", "--batch_sizes", "2", "--seq_lens", "3"]
ONE_CASE += ["--dims", "64", "--iters", "3"]


def run(tmp_path, *flags):
    status = compare.main([*ONE_CASE, "--output", str(tmp_path / "out.json"), *flags])
    (case,) = json.loads((tmp_path / "out.json").read_text())["cases"]
    return status, case["rows"]


@pytest.fixture
def no_peers(monkeypatch):
    monkeypatch.setattr(activation_peers, "PEERS", {})
    return activation_peers.PEERS


@pytest.mark.slow
def test_table_json_and_plot(tmp_path, capsys, monkeypatch):
    pytest.importorskip("matplotlib")
    for package in ("flashinfer", "liger_kernel", "vllm", "sgl_kernel"):
        monkeypatch.setitem(sys.modules, package, None)
    status, rows = run(tmp_path, "--plot", str(tmp_path / "plot.png"))
    assert status == 0
    for name in ("fastkern", "eager", "torch.compile", "floor"):
        wall = rows[name]["timings"]["wall"]
        assert 0 < wall["median"] <= wall["p95"]
    assert rows["fastkern"]["errors"]["max_ulp"] < rows["eager"]["errors"]["max_ulp"]
    text = capsys.readouterr().out
    for expected in ("silu_and_mul bf16 2x3x64", "GB/s", "p99 ULP", "cosine", "FlashInfer: absent"):
        assert expected in text
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_verify_only_times_nothing(tmp_path, no_peers):
    status, rows = run(tmp_path, "--verify_only")
    assert (status, list(rows)) == (0, ["fastkern", "eager"])
    assert not any(row["timings"] for row in rows.values())


def skip_last_element(x, out=None, real=ops.silu_and_mul):
    if out is None:
        return real(x)
    out.view(-1)[:-1] = real(x).view(-1)[:-1]
    return out


@pytest.mark.parametrize(
    "wrong",
    [skip_last_element, lambda x, out=None: EAGER["gelu_and_mul"](x), lambda x, out=None: 1 / 0],
)
def test_a_wrong_result_fails_and_gets_no_timing(tmp_path, no_peers, monkeypatch, wrong):
    monkeypatch.setattr(ops, "silu_and_mul", wrong)
    status, rows = run(tmp_path)
    assert (status, rows["fastkern"]["status"], rows["fastkern"]["timings"]) == (1, "wrong", {})
    assert rows["eager"]["timings"]


def test_a_wrong_peer_gets_no_timing_either(tmp_path, no_peers):
    no_peers["other"] = lambda op, inputs: activation_peers.bind_out_last(
        ops.gelu_and_mul, op, inputs
    )
    status, rows = run(tmp_path)
    assert (status, rows["other"]["status"], rows["other"]["timings"]) == (1, "wrong", {})


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_vllm_and_sgl_kernel_are_called_in_their_own_conventions(tmp_path, monkeypatch):
    def sgl(input, out=None):
        return ops.silu_and_mul(input, out)

    peers = {name: activation_peers.PEERS[name] for name in ("vLLM", "sgl-kernel")}
    monkeypatch.setattr(activation_peers, "PEERS", peers)
    monkeypatch.setitem(sys.modules, "sgl_kernel", SimpleNamespace(silu_and_mul=sgl))
    monkeypatch.setitem(sys.modules, "vllm._custom_ops", SimpleNamespace())
    monkeypatch.setattr(torch.ops, "_C", torch.ops.fastkern, raising=False)
    status, rows = run(tmp_path, "--cold")
    assert status == 0
    assert all(set(rows[name]["timings"]) == {"gpu", "wall", "wall_with_out"} for name in peers)


@pytest.mark.parametrize(
    "flags",
    [
        ["--dims", "0"],
        ["--dims", "8,,16"],
        ["--seq_lens", "four"],
        ["--iters", "0"],
        ["--dtypes", "int8"],
        ["--ops", "relu"],
        ["--dims", "8", "layout"],
        ["--artifact", "no-such.whl"],
        ["--artifact", "src", "--backend", "source"],
        ["--output", "no/such/folder.json"],
        ["--plot", "plot.txt"],
        ["--plot", "plot.png", "--verify_only"],
    ],
)
def test_bad_flags_are_named_before_any_work(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare.main(flags)
    printed = capsys.readouterr()
    assert not printed.out
    assert flags[0] in printed.err.splitlines()[-1]


def test_the_full_grid():
    cases = activation.compare_cases(True, True, None, None, None, None, None)
    assert len({case.key for case in cases}) == 4 * 2 * 3 * 4 * 8
    assert (cases[0].size, cases[-1].size) == ((1, 1, 128), (16, 64, 16384))


def test_tracked_cases_are_those_of_asv(tmp_path, no_peers):
    flags = ["activation", "--tracked", "--ops", "gelu_quick", "--dtypes", "fp16", "--verify_only"]
    assert compare.main([*flags, "--output", str(tmp_path / "out.json")]) == 0
    found = [case["case"] for case in json.loads((tmp_path / "out.json").read_text())["cases"]]
    tracked = classes.Gpu if torch.cuda.is_available() else classes.PortableCpu
    assert found == [["gelu_quick", "fp16", shape] for shape in tracked.params[2]]


def test_the_gate_decides_the_exit_status(tmp_path, no_peers, capsys, monkeypatch):
    assert run(tmp_path, "--gate", "--verify_only")[0] == 0
    assert "2x3x64: accepted" in capsys.readouterr().out
    monkeypatch.setattr(compare.gate, "objections", lambda outcome: ["too slow"])
    assert [run(tmp_path, "--verify_only", *flag)[0] for flag in ([], ["--gate"])] == [0, 1]
    assert "2x3x64: not accepted: too slow" in capsys.readouterr().out


def test_every_layout_op_is_verified(capsys, monkeypatch):
    monkeypatch.setattr(layout_peers, "PEERS", {})
    monkeypatch.setattr(layout_conv_input.ConvInput, "peers", lambda self: {})
    monkeypatch.setattr(layout, "GPU_CASES", layout.CPU_CASES)
    assert compare.main(["layout", "--verify_only", "--gate"]) == 0
    assert "17 cases, 17 accepted, 0 wrong" in capsys.readouterr().out


@pytest.mark.slow
def test_backend_and_artifact_choose_the_package(tmp_path):
    built = shutil.copytree(ROOT / "src" / "fastkern", tmp_path / "built" / "fastkern")
    (built / "activation" / "__init__.py").write_text("def silu_and_mul(x, out=None): return x")
    wheel = shutil.make_archive(tmp_path / "wheel", "zip", built.parent)
    code = "from benchmarks import compare; from benchmarks.cases import activation_peers;"
    code += "activation_peers.PEERS.clear();"
    code += "exit(compare.main())"

    def status(*flags):
        command = [sys.executable, "-c", code, *ONE_CASE, "--verify_only", *flags]
        path = os.pathsep.join([str(ROOT / "src"), str(built.parent)])
        return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}).returncode

    assert status("--backend", "source") == 0
    assert status("--backend", "installed") == 1
    assert status("--artifact", wheel) == 1
