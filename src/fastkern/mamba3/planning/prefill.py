"""Plans the prefill's kernels."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fastkern.mamba3.layer import PrefillInputs, PrefillOutputs, State
from fastkern.mamba3.planning.arguments import (
    Config,
    aligned,
    launch,
    parameter_pointers,
    state_pointers,
)
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Operand, Plan, Pointer, scratch

_SCALARS, _PREPARE_WARPS = 5, 8
_BLACKWELL = 100


class Sequences(NamedTuple):
    """A prefill's batch, as its kernels take it."""

    offsets_ptr: Pointer
    """`cu_seqlens` as int32. Offsets fit 31 bits, so an int64's low word is enough."""
    offset_stride: int
    """In int32s. Without packing it is 0, and `offsets_ptr` is an unread stand-in."""
    sequences: int
    length: int
    """Of each sequence, or of all together if they are packed."""


class Chunking(NamedTuple):
    rows: int
    """Tokens times ranks."""
    channels: int
    """Of a head, per program of the scan."""
    stages: int
    scan_warps: int


def chunking(gpu: Gpu, config: Config, dtype: torch.dtype) -> Chunking:
    """Sized so that a chunk and the state fit the registers. fp32 takes three products for one."""
    itemsize = dtype.itemsize
    rows = min(max(2**13 // (config.pair_block * itemsize), 16), 128 // itemsize)
    channels = min(config.head_block, max(2**14 // (config.pair_block * itemsize**2), 16), 64)
    if gpu.arch != 90:
        # Only Hopper's products take their operands straight from shared memory.
        rows, channels = min(rows, 32), min(channels, 32)
    stage_bytes = itemsize * rows * (4 * config.pair_block + rows + 2 * channels)
    stages = min(max(gpu.shared_bytes // stage_bytes - itemsize // 2, 1), 3)
    if gpu.arch >= _BLACKWELL:
        # There Triton miscompiles a pipelined loop whose accumulator is rescaled and also feeds
        # another dot, as the scan's state does: github.com/triton-lang/triton/pull/10993.
        stages = 1
        if config.is_mimo or dtype != torch.bfloat16:
            # With more rows, the usual sizes spill there. This is not tuned for speed.
            rows = 16
    return Chunking(rows, channels, stages, 4 if config.pair_block <= 64 else 8)


def coefficient_warps(config: Config, tokens: int) -> int:
    return min(max(tokens * config.angle_block // 512, 1), 8)


def prefill(gpu: Gpu, out: PrefillOutputs[Operand], inputs: PrefillInputs[Operand]) -> Plan:
    from fastkern.mamba3.kernels import coefficients, gate, prepare, scan

    config, dtype = Config.of(inputs.layer), inputs.projected.dtype
    rows, channels, stages, scan_warps = chunking(gpu, config, dtype)
    parts, tokens = config.head_block // channels, rows // config.rank_block
    sequences, length = out.ssm.shape[0], inputs.projected.shape[1]
    offsets = inputs.cu_seqlens
    slots = sequences * cdiv(length, tokens) if offsets is None else length // tokens + sequences

    new = State(out.angle, out.ssm, out.k, out.v)
    # Without a state, the new one lends its pointers. They are not read.
    pointers = state_pointers(inputs.state or new)
    pointers |= {f"new_{name}": aligned(operand) for name, operand in new._asdict().items()}
    pointers |= {"out": aligned(out.y), "projected": aligned(inputs.projected)}
    scratch_bytes = 0
    for name, count, kind in (
        ("queries", 2 * rows * config.pair_block, dtype),
        ("keys", 2 * rows * config.pair_block, dtype),
        ("scores", rows * rows, dtype),
        ("ungated", rows * config.head_block * (parts > 1), torch.float32),
        ("turns", config.angle_block, torch.int32),
        ("starts", config.angle_block, torch.int32),
        ("scalars", _SCALARS * tokens, torch.float32),
        ("decays", 1, torch.float32),
    ):
        pointers[name] = scratch(kind, scratch_bytes)
        scratch_bytes += 128 * cdiv(slots * config.heads * count * kind.itemsize, 128)

    if offsets is None:
        batch = Sequences(pointers["turns"], 0, sequences, length)
    else:
        words = offsets._replace(dtype=torch.int32).pointer()
        batch = Sequences(words, offsets.dtype.itemsize // 4, sequences, length)
    named = parameter_pointers(inputs.layer) | pointers
    values = {f"{name}_ptr": pointer for name, pointer in named.items()} | {
        "A_floor": inputs.layer.A_floor,
        "batch": batch,
        "has_state": int(inputs.state is not None),
        "CONFIG": config,
        "ROWS": rows,
        "CHANNELS": channels,
        "STAGES": stages,
        "ARCH": gpu.arch,
    }
    chunks, heads = slots * config.heads, sequences * config.heads
    # Only the scan has a variant for this: deciding at run time costs its loop registers.
    stateless = values | dict.fromkeys(("ssm_ptr", "k_ptr", "v_ptr"))
    this_scan, other_scan = (
        launch(scan.scan_kernel, heads * parts, scan_warps, each)
        for each in ((stateless, values) if inputs.state is None else (values, stateless))
    )
    launches = [
        launch(coefficients.coefficients_kernel, chunks, coefficient_warps(config, tokens), values),
        launch(coefficients.turns_kernel, heads, 4, values),
        launch(prepare.prepare_kernel, chunks, _PREPARE_WARPS, values),
        this_scan,
    ]
    if parts > 1:
        launches.append(launch(gate.gate_kernel, chunks, 4, values))
    return Plan(launches, [other_scan], scratch_bytes)
