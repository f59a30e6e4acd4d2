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
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fastkern.runtime import compiler, cuda_source, memory, program
from fastkern.runtime.plan import SCRATCH_SLOT, Launch

LOAD, STORE = 1, 2
# Few enough that a persistent kernel's loop turns.
RESIDENT_CLUSTERS = 2
_STAND_IN = Path(__file__).with_name("cuda")
_BUILDS = Path.home() / ".cache" / "fastkern" / "emulator"
_FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-gnu-unique"]
# A fortified `longjmp` refuses to change stacks.
_FLAGS += ["-U_FORTIFY_SOURCE", "-ffp-contract=off", "-fvisibility-inlines-hidden"]


@functools.cache
def _build(unit: str, kernel: Path) -> Any:
    text = f'{unit}#define ENTRY {kernel.stem}\n#include "scheduler.cuh"\n'
    folders = _STAND_IN, cuda_source.HEADERS, kernel.parent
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
    rights = np.zeros(memory.span(tensor), dtype=np.uint8)
    strides = [*(step * tensor.itemsize for step in tensor.stride()), 1]
    np.lib.stride_tricks.as_strided(rights, (*tensor.shape, tensor.itemsize), strides)[...] = right
    return rights


def _word(value: Any, slots: dict[int, Any]) -> bytes:
    # In older commits it is private.
    encode = getattr(program, "encode_parameter", None) or program._encode_parameter
    slot, word = encode(value)
    return struct.pack("q", word if slot == program.NO_SLOT else word + slots[slot].data_ptr())


def launch(
    planned: Launch,
    arch: int,
    slots: dict[int, Any],
    follows_own_launch: bool,
    words: bytes | None = None,
    also_written: Sequence[int] = (),
) -> None:
    """Runs in both orders of threads, which must agree. `words` replaces its arguments."""
    entry = _build(cuda_source.translation_unit(planned, arch), planned.kernel)
    words = words or b"".join(_word(value, slots) for value in compiler.parameters(planned))
    tensors = {slot: t for slot, t in slots.items() if torch.is_tensor(t) and t.numel()}
    writable = (0, SCRATCH_SLOT, *also_written)
    written = [tensors[slot] for slot in writable if slot in tensors]
    rights = [
        (t, _rights(t, LOAD | STORE if slot in writable else LOAD)) for slot, t in tensors.items()
    ]
    regions = b"".join(struct.pack("3q", t.data_ptr(), len(r), r.ctypes.data) for t, r in rights)
    blocks = planned.grid[0]
    if min_blocks := getattr(planned, "min_blocks", None) or getattr(planned, "fewest_blocks", 0):
        blocks = max(min(blocks, RESIDENT_CLUSTERS * planned.cluster), min_blocks)
    before, results = [t.clone() for t in written], []
    for backwards in (False, True):
        for tensor, original in zip(written, before, strict=True):
            tensor.copy_(original)
        fault = entry(words, blocks, regions, len(rights), follows_own_launch, backwards)
        assert fault is None, f"{planned.kernel.name}: {fault.decode()}"
        results.append(torch.cat([t.flatten().contiguous().view(torch.uint8) for t in written]))
    assert torch.equal(*results), f"{planned.kernel.name} depends on the order of its threads"
