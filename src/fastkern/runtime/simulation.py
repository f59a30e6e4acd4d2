"""Hands the launches of CPU calls to a simulator, as plain data.

asv runs today's simulators on old commits, so they know nothing of fastkern but `VERSION`,
`intercept` and the keys below. Never rename or remove one; a new key needs no new `VERSION`.

A handler gets a dict for each call:
    op: its name.
    fresh: the outputs, if they are new and uninitialised.
    plan: takes the fields of `Gpu` as keywords. Returns a dict of `launches`, the `alternatives`
        that other token counts would launch, and the uninitialised `scratch` tensor.

Each launch is a dict too:
    name, grid, warps, cluster, min_blocks, constants: as in `Launch`.
    kernel: a Triton function, or the path of a CUDA C++ kernel.
    source, headers: for CUDA C++, the text to compile and the folder of what it includes.
    arguments: by name. A pointer is a dict of `address`, `dtype` and `alignment`; int64 and
        floats are NumPy's.
    parameters: the same as the bytes that the machine code takes.
    readable, writable: the tensors that it may touch.
    variant: equal for launches that share their machine code.
    compile: returns the machine code and the shared memory that it needs.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastkern.runtime import compiler, cuda_source, nvrtc, program
from fastkern.runtime.direct import DirectLaunch
from fastkern.runtime.plan import SCRATCH_SLOT, Gpu, Launch, Plan, Pointer, Wide

VERSION = 1

Fields = dict[str, Any]
handler: Callable[[Fields], None] | None = None


@contextmanager
def intercept(new_handler: Callable[[Fields], None]) -> Iterator[None]:
    """Makes ops call `new_handler` in place of their references, in every thread."""
    global handler
    previous, handler = handler, new_handler
    try:
        yield
    finally:
        handler = previous


def _argument(value: Any, slots: dict[int, Any]) -> Any:
    if isinstance(value, Pointer):
        address = slots[value.slot].data_ptr() + value.byte_offset
        return {"address": address, "dtype": value.dtype, "alignment": value.alignment}
    if isinstance(value, tuple):
        return compiler.map_tuple(value, (_argument(item, slots) for item in value))
    if isinstance(value, Wide):
        return np.int64(value)
    return np.float32(value) if isinstance(value, float) else value


def _parameters(launch: Launch, slots: dict[int, Any]) -> bytes:
    encoded = map(program.encode_parameter, compiler.parameters(launch))
    words = [w if slot == program.NO_SLOT else w + slots[slot].data_ptr() for slot, w in encoded]
    return struct.pack(f"{len(words)}q", *words)


def _machine_code(launch: Launch, arch: int) -> tuple[bytes, int]:
    if launch.is_cuda_cpp:
        unit = cuda_source.translation_unit(launch, arch)
        return nvrtc.cubin(unit, launch.kernel, arch), launch.shared_bytes
    binary = compiler.compile_variant(compiler.Variant.of(launch), arch)
    return binary.cubin, binary.shared_bytes


class Call(NamedTuple):
    slots: dict[int, Any]
    readable: list[Tensor]
    writable: list[Tensor]
    direct_launches: list[DirectLaunch]

    def hand_over(self, op: str, fresh: list[Tensor], plan: Callable[[Gpu], Plan]) -> None:
        assert handler is not None
        handler({"op": op, "fresh": fresh, "plan": partial(self._plan, plan)})

    def _plan(self, plan: Callable[[Gpu], Plan], **fields: int) -> Fields:
        gpu = Gpu(**fields)
        planned = plan(gpu)
        scratch = self.writable[0].new_empty(planned.scratch_bytes, dtype=torch.uint8)
        describe = partial(self._describe, gpu.arch, scratch)
        launches = [describe(launch) for launch in planned.launches]
        for kernel, blocks, parameters in self.direct_launches:
            launch = describe(replace(kernel.blueprint, grid=(blocks, 1, 1)))
            launches.append(launch | {"parameters": parameters})
        alternatives = [describe(launch) for launch in planned.alternatives]
        return {"launches": launches, "alternatives": alternatives, "scratch": scratch}

    def _describe(self, arch: int, scratch: Tensor, launch: Launch) -> Fields:
        slots = self.slots | {SCRATCH_SLOT: scratch}
        source = cuda_source.translation_unit(launch, arch) if launch.is_cuda_cpp else None
        return {
            "name": launch.kernel.name if source else launch.kernel.__name__,
            "grid": launch.grid,
            "warps": launch.warps,
            "cluster": launch.cluster,
            "min_blocks": launch.min_blocks,
            "constants": launch.constants,
            "kernel": launch.kernel,
            "source": source,
            "headers": cuda_source.HEADERS,
            "arguments": {name: _argument(v, slots) for name, v in launch.arguments.items()},
            "parameters": _parameters(launch, slots),
            "readable": [*self.readable, scratch],
            "writable": [*self.writable, scratch],
            "variant": source or compiler.Variant.of(launch),
            "compile": partial(_machine_code, launch, arch),
        }
