"""Builds `search.cpp` on first use, and calls it."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import platform
import warnings
from pathlib import Path

import torch
from torch import Tensor

from fastkern.runtime import cache, native

_SOURCE = Path(__file__).with_name("search.cpp")
_FLAGS = {
    "AVX512": ["-DVECTOR_BYTES=64", "-mavx512f", "-mavx512dq", "-mavx512vl", "-mfma"],
    "AVX2": ["-DVECTOR_BYTES=32", "-mavx2", "-mfma"],
}


@functools.cache
def library() -> ctypes.CDLL | None:
    """None, after one warning, if it cannot be built."""
    flags = _FLAGS.get(torch.backends.cpu.get_cpu_capability(), ["-DVECTOR_BYTES=16"])
    machine = f"{flags} {platform.machine()} {platform.libc_ver()}"
    digest = hashlib.sha256(_SOURCE.read_bytes() + machine.encode()).hexdigest()[:16]
    build = functools.partial(native.shared_library, _SOURCE, ["-O3", "-pthread", *flags])
    try:
        built = ctypes.CDLL(str(cache.cached(f"search-{digest}.so", build)))
    except (OSError, RuntimeError) as error:
        warnings.warn(
            f"fastkern could not build its C++ search, so encoding on a CPU is slower: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    built.beam_search.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_int64] * 4
    built.beam_search.restype = None
    return built


def beam_search(built: ctypes.CDLL, vectors: Tensor, codebooks: Tensor, beam: int) -> Tensor:
    vectors, codebooks = vectors.float().contiguous(), codebooks.float().contiguous()
    indices = vectors.new_empty(len(codebooks), len(vectors), dtype=torch.uint8)
    pointers = vectors.data_ptr(), codebooks.data_ptr(), indices.data_ptr()
    built.beam_search(*pointers, len(vectors), len(codebooks), beam, torch.get_num_threads())
    return indices
