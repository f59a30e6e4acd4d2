"""Compiles CUDA C++ with NVRTC, which every CUDA build of PyTorch brings, and keeps the results."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.runtime import cache
from fastkern.runtime.cuda_source import HEADERS


class Target(NamedTuple):
    arch: int
    is_ptx: bool
    """Whether the driver must finish the job, because no cubin of this NVRTC's runs on the GPU."""


@functools.cache
def _api() -> Any:
    from cuda.bindings import nvrtc

    # Unless one is loaded, the bindings take the newest NVRTC, and look in site-packages alone.
    name = f"libnvrtc.so.{(torch.version.cuda or '13').split('.')[0]}"
    wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
    if found := next(wheels, None):
        for library in (*found.parent.glob("libnvrtc-builtins.so.*"), found):
            ctypes.CDLL(str(library))
    return nvrtc


def _call(name: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_api(), name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}")
    return list(results)


@functools.cache
def supported_archs() -> tuple[int, ...]:
    return tuple(_call("nvrtcGetSupportedArchs")[0])


def nearest_target(arch: int, supported: Iterable[int]) -> Target:
    """A cubin for x.0 runs on all GPUs x.y, and PTX on all later ones. Others may be Tegra's."""
    nearest = max(each for each in supported if each == arch or (each < arch and each % 10 == 0))
    return Target(nearest, is_ptx=nearest // 10 != arch // 10)


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program)[0])
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _compile(unit: str, path: Path, options: list[str], output: str) -> bytes:
    (program,) = _call("nvrtcCreateProgram", unit.encode(), b"unit.cu", 0, [], [])
    encoded = [option.encode() for option in (*options, f"-I{HEADERS}", f"-I{path.parent}")]
    try:
        _call("nvrtcCompileProgram", program, len(encoded), encoded)
        return _fetch(program, output)
    except RuntimeError as error:
        log = _fetch(program, "ProgramLog").decode(errors="replace")
        raise RuntimeError(f"NVRTC could not compile {path.name}: {log}") from error
    finally:
        _call("nvrtcDestroyProgram", program)


def cubin(unit: str, path: Path, arch: int) -> bytes:
    """What the driver loads for `unit`, which includes the kernel at `path`, on GPUs of `arch`."""
    target = nearest_target(arch, supported_archs())
    kind, output = ("compute", "PTX") if target.is_ptx else ("sm", "CUBIN")
    # Hopper's `wgmma` needs this suffix, which ties a cubin to that very architecture.
    suffix = "a" if arch == 90 else ""
    options = [f"-arch={kind}_{target.arch}{suffix}", "-std=c++17", "-default-device"]
    sources = [path, *sorted(path.parent.glob("*.cuh")), *sorted(HEADERS.glob("*.cuh"))]
    key = repr((unit, options, _call("nvrtcVersion"), [source.read_text() for source in sources]))
    name = f"{path.stem}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.{output.lower()}"
    return cache.contents(cache.cached(name, lambda: _compile(unit, path, options, output)))
