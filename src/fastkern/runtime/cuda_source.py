"""Turns the launch of a CUDA C++ kernel into the text that is compiled.

The constants become `constexpr`s and type names. The arguments become the kernel's one parameter,
a struct `Arguments` of 8-byte fields, which is how the launchers lay out any parameters.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from fastkern.runtime.plan import Double, Launch, Pointer

HEADERS = Path(__file__).parent

_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.float32: "float",
    torch.float64: "double",
    torch.bool: "u8",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int32: "i32",
    torch.int64: "i64",
}


def _field(name: str, value: Any) -> str:
    if isinstance(value, int):
        return f"alignas(8) i64 {name};"
    if value is None:
        return f"void* {name};"
    if isinstance(value, Pointer):
        return f"{_TYPES[value.dtype]}* {name};"
    if isinstance(value, tuple):
        return _field(f"{name}[{len(value)}]", value[0])
    if isinstance(value, Double):
        return f"double {name};"
    return f"alignas(8) {'float' if isinstance(value, float) else 'i64'} {name};"


def _constant(name: str, value: Any) -> str:
    if isinstance(value, torch.dtype):
        return f"using {name} = {_TYPES[value]};"
    return f"constexpr int {name} = {int(value)};"


def _struct(name: str, fields: dict[str, Any]) -> list[str]:
    return [f"struct {name} {{", *map(_field, fields, fields.values()), "};"]


def _kernel(launch: Launch) -> list[str]:
    return [*_struct("Arguments", launch.arguments), f'#include "{launch.kernel.name}"']


def _merged_kernel(launch: Launch) -> list[str]:
    name = launch.kernel.stem
    return [
        *_struct("Part", launch.parts[0].arguments | {"first_block": 0, "block_total": 0}),
        f"#define MERGED_PARTS {len(launch.parts)}",
        f"#define MERGED_KERNEL {name}",
        '#include "merged.cuh"',
        f"#define {name} run_part",
        f'#include "{launch.kernel.name}"',
        # The emulator's own code follows.
        f"#undef {name}",
        "#undef Arguments",
    ]


def translation_unit(launch: Launch, arch: int) -> str:
    lines = [
        f"#define ARCH {arch}",
        f"#define BLOCK_THREADS {32 * launch.warps}",
        f"#define CLUSTER_BLOCKS {launch.cluster}",
        f"#define MIN_BLOCKS_PER_SM {launch.min_blocks_per_sm}",
        f"#define SHARED_BYTES {launch.shared_bytes}",
        '#include "device.cuh"',
        *map(_constant, launch.constants, launch.constants.values()),
        *(_merged_kernel(launch) if launch.parts else _kernel(launch)),
    ]
    return "\n".join(lines) + "\n"
