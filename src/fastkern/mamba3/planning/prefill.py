"""Plans the prefill's kernels."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from fastkern.mamba3.layer import PrefillInputs, PrefillOutputs, State
from fastkern.mamba3.planning import hopper
from fastkern.mamba3.planning.arguments import (
    Config,
    aligned,
    launch,
    parameter_pointers,
    state_pointers,
)
from fastkern.mamba3.planning.chunks import (
    BLACKWELL,
    AngleStrides,
    Scratch,
    Sequences,
    as_arguments,
    coefficient_buffers,
    coefficient_launches,
)
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer

_PREPARE_WARPS = 8
_MAX_SCRATCH, _SMALL_SCRATCH_BYTES = 3, 2**27
"""A prefill runs in windows above this multiple of `projected`, unless it needs little anyway."""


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
    if gpu.arch >= BLACKWELL:
        # There Triton miscompiles a pipelined loop whose accumulator is rescaled and also feeds
        # another dot, as the scan's state does: github.com/triton-lang/triton/pull/10993.
        stages = 1
        if config.is_mimo or dtype != torch.bfloat16:
            # With more rows, the usual sizes spill there. This is not tuned for speed.
            rows = 16
    return Chunking(rows, channels, stages, 4 if config.pair_block <= 64 else 8)


def _buffers(
    memory: Scratch, config: Config, tiles: Chunking, batch: Sequences, dtype: torch.dtype
) -> dict[str, Pointer]:
    tokens, is_shared = tiles.rows // config.rank_block, tiles.channels < config.head_block
    jobs = batch.slots(tokens) * config.heads
    keys = memory.take(jobs * tiles.rows * 2 * config.pair_block, dtype)
    return {
        "keys": keys,
        # Until a chunk's keys are made, its angles wait in their place.
        "angles": keys._replace(dtype=torch.int32),
        "queries": memory.take(jobs * tiles.rows * 2 * config.pair_block, dtype),
        "scores": memory.take(jobs * tiles.rows**2, dtype),
        "ungated": memory.take(jobs * tiles.rows * config.head_block * is_shared),
        **coefficient_buffers(memory, config, jobs, tokens),
    }


def _spare_state(memory: Scratch, like: State[Operand]) -> State[Pointer]:
    return State(*[memory.take(math.prod(each.shape), each.dtype) for each in like])


def _in_windows(
    config: Config, tiles: Chunking, batch: Sequences, projected: Operand, new: State[Operand]
) -> Sequences:
    """Cuts the sequences while that saves much scratch memory. MIMO's grows with its rank."""

    def scratch_bytes(windowed: Sequences) -> int:
        memory = Scratch()
        _buffers(memory, config, tiles, windowed, projected.dtype)
        if windowed.window_bits:
            _spare_state(memory, new)
        return memory.bytes

    projected_bytes = math.prod(projected.shape) * projected.dtype.itemsize
    while scratch_bytes(batch) > max(_MAX_SCRATCH * projected_bytes, _SMALL_SCRATCH_BYTES):
        halved = batch._replace(window_bits=batch.window_bits + 1)
        if scratch_bytes(halved) > 0.75 * scratch_bytes(batch):
            break
        batch = halved
    return batch


def _scan(config: Config, tiles: Chunking, values: dict[str, Any], has_state: bool) -> Launch:
    """Only the scan has a variant for a state: deciding at run time costs its loop registers."""
    from fastkern.mamba3.kernels.scan import scan_kernel

    if not has_state:
        values = values | dict.fromkeys(("ssm_ptr", "k_ptr", "v_ptr"))
    programs = values["batch"].sequences * config.heads * config.head_block // tiles.channels
    return launch(scan_kernel, programs, tiles.scan_warps, values)


def _one_window(config: Config, tiles: Chunking, values: dict[str, Any]) -> list[Launch]:
    from fastkern.mamba3.kernels import gate, prepare

    tokens = tiles.rows // config.rank_block
    jobs = values["batch"].slots(tokens) * config.heads
    launches = [
        *coefficient_launches(config, jobs, tokens, values),
        launch(prepare.prepare_kernel, jobs, _PREPARE_WARPS, values),
        _scan(config, tiles, values, bool(values["has_state"])),
    ]
    if tiles.channels < config.head_block:
        launches.append(launch(gate.gate_kernel, jobs, 4, values))
    return launches


def prefill(gpu: Gpu, out: PrefillOutputs[Operand], inputs: PrefillInputs[Operand]) -> Plan:
    config, dtype, memory = Config.of(inputs.layer), inputs.projected.dtype, Scratch()
    if hopper.applies(gpu, inputs.layer, inputs.projected, out.y):
        return hopper.prefill(gpu, out, inputs)
    tiles, new = chunking(gpu, config, dtype), State(out.angle, out.ssm, out.k, out.v)
    batch = Sequences.of(inputs.projected, inputs.cu_seqlens, memory)
    batch = _in_windows(config, tiles, batch, inputs.projected, new)
    pointers = parameter_pointers(inputs.layer) | _buffers(memory, config, tiles, batch, dtype)
    pointers |= {"out": aligned(out.y), "projected": aligned(inputs.projected)}
    key_words = tiles.rows * 2 * config.pair_block * dtype.itemsize // 4
    values = as_arguments(pointers) | {
        "A_floor": inputs.layer.A_floor,
        "CONFIG": config,
        "ROWS": tiles.rows,
        "ANGLE_STRIDES": AngleStrides(key_words, config.pair_block),
        "CHANNELS": tiles.channels,
        "STAGES": tiles.stages,
        "ARCH": gpu.arch,
    }

    # Each window continues from the last one's cache. Two take turns, so that `new` is the last.
    final, windows = State(*map(aligned, new)), 2**batch.window_bits
    caches = [_spare_state(memory, new), final] * (windows // 2) if windows > 1 else [final]
    # Without a state, the new one lends its pointers. They are not read.
    old, launches = state_pointers(inputs.state or new), []
    for window, cache in enumerate(caches):
        written = {f"new_{name}": pointer for name, pointer in cache._asdict().items()}
        values |= as_arguments(old | written) | {
            "batch": batch._replace(window=window),
            "has_state": int(window > 0 or inputs.state is not None),
        }
        launches += _one_window(config, tiles, values)
        old = {
            name: getattr(cache, name)._replace(alignment=usual.alignment)
            for name, usual in state_pointers(new).items()
        }
    other_scan = _scan(config, tiles, values, not values["has_state"])
    return Plan(launches, [other_scan], memory.bytes)
