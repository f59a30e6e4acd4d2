"""Runs CUDA C++ kernels on CPU tensors: their own source, over a stand-in for the hardware.

Every global access is held against the bytes of the call's own elements.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import struct
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.simulators.launches import Launch

LOAD, STORE = 1, 2
# Few enough that a persistent kernel's loop turns.
RESIDENT_CLUSTERS = 2
_STAND_IN = Path(__file__).with_name("cuda")
_BUILDS = Path.home() / ".cache" / "fastkern" / "emulator"
_FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
# A fortified `longjmp` refuses to change stacks.
_FLAGS += ["-U_FORTIFY_SOURCE", "-ffp-contract=off", "-fvisibility-inlines-hidden"]


@functools.cache
def _build(unit: str, kernel: Path, headers: Path) -> Any:
    text = f'{unit}#define ENTRY {kernel.stem}\n#include "scheduler.cuh"\n'
    folders = _STAND_IN, headers, kernel.parent
    sources = [kernel, *(path for folder in folders for path in sorted(folder.glob("*.cuh")))]
    key = repr((text, _FLAGS, [source.read_text() for source in sources]))
    built = _BUILDS / f"{kernel.stem}-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    if not built.exists():
        _BUILDS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_BUILDS) as folder:
            draft, includes = Path(folder) / built.name, (f"-I{each}" for each in folders)
            command = ["g++", *_FLAGS, *includes, "-xc++", "-", "-o", draft]
            subprocess.run(command, input=text, text=True, check=True)
            draft.replace(built)
    entry = ctypes.CDLL(str(built)).run
    entry.restype = ctypes.c_char_p
    return entry


def _rights(tensor: torch.Tensor, right: int) -> np.ndarray:
    """One for each byte from the first element to the end of the last."""
    strides = [stride * tensor.itemsize for stride in tensor.stride()]
    span = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    rights, shape = np.zeros(span + tensor.itemsize, np.uint8), (*tensor.shape, tensor.itemsize)
    np.lib.stride_tricks.as_strided(rights, shape, (*strides, 1))[...] = right
    return rights


def launch(planned: Launch, follows_own_launch: bool) -> None:
    """Runs in both orders of threads, which must agree."""
    entry = _build(planned.source, planned.kernel, planned.headers)
    written = [tensor.data for tensor in planned.writable if tensor.numel()]
    rights = [(tensor, _rights(tensor, LOAD | STORE)) for tensor in written]
    read_only = [t for t in planned.readable if not any(t is other for other in planned.writable)]
    rights += [(tensor, _rights(tensor, LOAD)) for tensor in read_only if tensor.numel()]
    regions = b"".join(struct.pack("3q", t.data_ptr(), len(r), r.ctypes.data) for t, r in rights)
    blocks = planned.grid[0]
    if planned.min_blocks:
        blocks = max(min(blocks, RESIDENT_CLUSTERS * planned.cluster), planned.min_blocks)
    before, results = [t.clone() for t in written], []
    for backwards in (False, True):
        for tensor, original in zip(written, before, strict=True):
            tensor.copy_(original)
        fault = entry(
            planned.parameters, blocks, regions, len(rights), follows_own_launch, backwards
        )
        assert fault is None, f"{planned.name}: {fault.decode()}"
        results.append(torch.cat([t.flatten().contiguous().view(torch.uint8) for t in written]))
    assert torch.equal(*results), f"{planned.name} depends on the order of its threads"
