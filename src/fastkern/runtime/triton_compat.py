"""Every use of Triton's compiler interface, which is private and changes between releases."""

from __future__ import annotations

import json
import struct
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from fastkern.runtime import cache

SCRATCH_POINTERS = 2
"""Triton appends these to a kernel's parameters. They stay null."""
# From an ELF64 header: each table's offset, then each one's entry size and count.
_ELF_TABLES = struct.Struct("<4s28xQQ6xHHHH")
_changing_knobs = threading.Lock()


class Binary(NamedTuple):
    """A compiled Triton kernel."""

    name: str
    cubin: bytes
    ptx: str
    shared_bytes: int


def parameter_names(kernel: Any) -> list[str]:
    return list(kernel.arg_names)


def cuda_headers() -> Path:
    """The folder of the `cuda.h` that Triton ships."""
    import triton

    return Path(triton.__file__).parent / "backends" / "nvidia" / "include"


def _is_whole(cubin: bytes) -> bool:
    """Whether the file reaches the end of its header tables, which follow all else."""
    if len(cubin) < _ELF_TABLES.size:
        return False
    magic, segments_at, sections_at, *counts = _ELF_TABLES.unpack_from(cubin)
    end = max(segments_at + counts[0] * counts[1], sections_at + counts[2] * counts[3])
    return bool(magic == b"\x7fELF" and end <= len(cubin))


def _remove_damaged_indices(folder: Path, name: str) -> None:
    """Triton 3.6 reads an entry's index even when it is told to compile anew."""
    for index in folder.glob(f"*/__grp__{name}.json"):
        try:
            json.loads(index.read_bytes())
        except ValueError:
            index.unlink(missing_ok=True)


def _intact(build: Callable[[], Any], name: str) -> Any:
    """Triton trusts its cache, and the driver crashes on half a cubin."""
    from triton import knobs

    try:
        compiled = build()
        if _is_whole(compiled.asm["cubin"]):
            return compiled
    except (KeyError, ValueError):
        # The entry's metadata is damaged. A fault of any other kind comes again below.
        _remove_damaged_indices(Path(knobs.cache.dir), name)
    with knobs.compilation.scope():
        knobs.compilation.always_compile = True
        return build()


def compile_kernel(
    kernel: Any,
    signature: dict[str, Any],
    constants: dict[tuple[int, ...], Any],
    alignments: dict[tuple[int, ...], int],
    warps: int,
    arch: int,
) -> Binary:
    """Compiles without a GPU or a C compiler. Parameters are named by their path of indices."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    hints = {path: [["tt.divisibility", alignment]] for path, alignment in alignments.items()}
    source = ASTSource(kernel, signature=signature, constexprs=constants, attrs=hints)

    def build() -> Any:
        return triton.compile(source, GPUTarget("cuda", arch, 32), {"num_warps": warps})

    with _changing_knobs:
        try:
            compiled = _intact(build, source.name)
        except OSError as error:
            with triton.knobs.cache.scope():
                triton.knobs.cache.dir = str(cache.temporary_directory(error) / "triton")
                compiled = build()
    if compiled.metadata.global_scratch_size or compiled.metadata.profile_scratch_size:
        raise NotImplementedError(f"{compiled.name} needs scratch memory from Triton's launcher")
    ptx = compiled.asm.get("ptx", "")
    return Binary(compiled.name, compiled.asm["cubin"], ptx, compiled.metadata.shared)
