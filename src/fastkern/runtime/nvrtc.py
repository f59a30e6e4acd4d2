"""Compiles CUDA C++ with NVRTC, which every CUDA build of PyTorch brings, and keeps the cubins."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import sys
from pathlib import Path
from typing import Any

import torch

from fastkern.runtime import cache
from fastkern.runtime.cuda_source import HEADERS


@functools.cache
def _library() -> ctypes.CDLL:
    major = (torch.version.cuda or "13").split(".")[0]
    name = f"libnvrtc.so.{major}"
    wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
    found = next(wheels, None)
    if found is None:
        return ctypes.CDLL(name)
    # NVRTC opens this by its bare name, which finds only what is loaded or installed system-wide.
    for builtins in found.parent.glob("libnvrtc-builtins.so.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(found))


def _fetch(program: ctypes.c_void_p, what: str) -> bytes:
    size = ctypes.c_size_t()
    getattr(_library(), f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    getattr(_library(), f"nvrtcGet{what}")(program, buffer)
    return buffer.raw


def _compile(unit: str, path: Path, options: list[str]) -> bytes:
    library: Any = _library()
    program = ctypes.c_void_p()
    library.nvrtcCreateProgram(ctypes.byref(program), unit.encode(), b"unit.cu", 0, None, None)
    try:
        encoded = [option.encode() for option in (*options, f"-I{HEADERS}", f"-I{path.parent}")]
        array = (ctypes.c_char_p * len(encoded))(*encoded)
        if library.nvrtcCompileProgram(program, len(encoded), array) != 0:
            log = _fetch(program, "ProgramLog").decode(errors="replace")
            raise RuntimeError(f"NVRTC could not compile {path.name}: {log}")
        return _fetch(program, "CUBIN")
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def cubin(unit: str, path: Path, arch: int) -> bytes:
    """The machine code of `unit`, which includes the kernel at `path`."""
    options = [f"-arch=sm_{arch}", "-std=c++17", "-default-device"]
    version = ctypes.c_int(), ctypes.c_int()
    _library().nvrtcVersion(*map(ctypes.byref, version))
    sources = [path, *sorted(path.parent.glob("*.cuh")), *sorted(HEADERS.glob("*.cuh"))]
    key = repr((unit, options, version, [source.read_text() for source in sources]))
    kept = cache.directory() / f"{path.stem}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.cubin"
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        with cache.written_aside(kept) as draft:
            draft.write_bytes(_compile(unit, path, options))
    return kept.read_bytes()
