"""A damaged or unwritable cache costs a compile, and nothing else."""

import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from fastkern import activation, codec
from fastkern.runtime import cache, compiler, nvrtc
from tests.machine_code import GPUS, H100, machine_code, require_compilers

DAMAGES = {
    "half": lambda data: data[: len(data) // 2],
    "a byte short": lambda data: data[:-1],
    "empty": lambda data: b"",
}


@pytest.fixture(autouse=True)
def caches(tmp_path, monkeypatch):
    for name in ("FASTKERN_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(cache, "_temporary", None)


def compile_anew(function, gpu=H100):
    require_compilers()
    with machine_code.only_planning(gpu) as launches:
        function(torch.ones(2, 64))
    compiler.compile_variant.cache_clear()
    return launches[0].compile()[0]


@pytest.mark.parametrize("damage", [*DAMAGES.values(), lambda data: bytes(len(data))])
def test_a_damaged_file_is_built_again(damage):
    path = cache.cached("kernel", lambda: b"machine code")
    assert cache.cached("kernel", lambda: 1 / 0) == path
    path.write_bytes(damage(path.read_bytes()))
    assert cache.contents(cache.cached("kernel", lambda: b"anew")) == b"anew"


@pytest.mark.parametrize(
    ("function", "patterns"),
    [(codec.fwht, ["*.cubin"]), (activation.gelu_quick, ["*.cubin", "[!_]*.json", "__grp__*"])],
    ids=["NVRTC", "Triton"],
)
def test_a_damaged_kernel_is_compiled_again(tmp_path, function, patterns):
    wanted = compile_anew(function)
    for pattern, damage in [(patterns[0], each) for each in DAMAGES] + [
        (p, "half") for p in patterns[1:]
    ]:
        (path,) = tmp_path.rglob(pattern)
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
        assert compile_anew(function) == wanted


@pytest.mark.parametrize("home", ["unwritable", "missing"])
def test_without_a_cache_one_warning_names_the_variables(monkeypatch, home):
    for name in ("FASTKERN_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    # Not even root can make a folder inside a file.
    monkeypatch.setenv("TRITON_CACHE_DIR", f"{__file__}/triton")
    monkeypatch.setenv("HOME", __file__)
    if home == "missing":
        monkeypatch.delenv("HOME")
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        cubins = [compile_anew(function) for function in (codec.fwht, activation.gelu_quick)]
    assert all(cubin.startswith(b"\x7fELF") for cubin in cubins)
    (warning,) = [str(each.message) for each in caught if each.category is RuntimeWarning]
    assert "FASTKERN_CACHE_DIR and TRITON_CACHE_DIR" in warning


def test_a_read_only_cache_serves_what_it_holds(monkeypatch):
    path = cache.cached("kernel", lambda: b"machine code")
    monkeypatch.setattr(Path, "mkdir", lambda *_, **__: 1 / 0)
    assert cache.cached("kernel", lambda: 1 / 0) == path


@pytest.mark.parametrize(
    ("arch", "newest", "target"),
    [
        (90, 120, (90, False)),
        (103, 120, (100, False)),
        (121, 120, (120, False)),
        (110, 120, (100, True)),
        (120, 90, (90, True)),
    ],
)
def test_the_nearest_architecture_that_runs(arch, newest, target):
    supported = [each for each in (75, 80, 86, 87, 89, 90, 100, 101, 120) if each <= newest]
    assert nvrtc.nearest_target(arch, supported) == target


@pytest.mark.parametrize(
    ("arch", "supported", "mark"),
    [
        (103, (90, 100, 120), b"sm_100"),
        (121, (90, 100, 120), b"sm_120"),
        (120, (80, 90), b".target sm_90"),
    ],
)
def test_an_architecture_that_nvrtc_does_not_know_compiles(monkeypatch, arch, supported, mark):
    monkeypatch.setattr(nvrtc, "supported_archs", lambda: supported)
    assert mark in compile_anew(codec.fwht, GPUS[120]._replace(arch=arch))


@pytest.mark.slow
def test_nvrtc_is_found_in_borrowed_packages():
    """asv's environments and a borrowing .venv have it on the path, but not in site-packages."""
    require_compilers()
    code = "import site; site.getsitepackages = lambda: [];"
    code += "from fastkern.runtime import nvrtc; print(90 in nvrtc.supported_archs())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True\n"
