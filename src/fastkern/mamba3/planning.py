"""Plans the prefill's kernels and the step's.

A call's sizes and offsets are run-time arguments, and a pointer promises only the alignment that
its kernel gains from. So a layer has few variants, and a first call compiles later calls' too.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.mamba3.layer import Layer, PrefillInputs, PrefillOutputs, Sizes, State, StepInputs
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer, Wide, scratch
from fastkern.runtime.triton_compat import parameter_names

_STEP_KERNEL, _STEP_ROWS = Path(__file__).with_name("kernels") / "step.cu", 8
_SCALARS, _PREPARE_WARPS = 5, 8
_PROJECTED_ROWS, _PROJECTED_COLUMNS, _PROJECTION_WARPS = 4, 2048, 4
_BLACKWELL = 100


@dataclass(frozen=True)
class Config(Sizes):
    """A layer as the kernels' one compile-time constant."""

    softplus: bool
    normalizes: bool
    x_offset: int
    """This and the following are offsets in a projected token."""
    B_offset: int
    C_offset: int
    dt_offset: int
    a_offset: int
    trap_offset: int
    angle_offset: int
    head_block: int
    """This and the following are padded to powers of two."""
    pair_block: int
    rank_block: int
    angle_block: int

    @classmethod
    def of(cls, layer: Layer[Any]) -> Config:
        sizes = layer.sizes
        x, B, C, dt, a, trap, angle = accumulate(sizes.pieces[:-1])
        return cls(
            **vars(sizes),
            softplus=layer.softplus,
            normalizes=layer.norm is not None,
            x_offset=x,
            B_offset=B,
            C_offset=C,
            dt_offset=dt,
            a_offset=a,
            trap_offset=trap,
            angle_offset=angle,
            head_block=next_power_of_2(max(sizes.headdim, 16)),
            pair_block=next_power_of_2(max(sizes.d_state // 2, 16)),
            rank_block=next_power_of_2(sizes.rank),
            angle_block=next_power_of_2(sizes.angles),
        )


class Sequences(NamedTuple):
    """A prefill's batch, as its kernels take it."""

    offsets_ptr: Pointer
    """`cu_seqlens` as int32. Offsets fit 31 bits, so an int64's low word is enough."""
    offset_stride: int
    """In int32s. Without packing it is 0, and `offsets_ptr` is an unread stand-in."""
    sequences: int
    length: int
    """Of each sequence, or of all together if they are packed."""


class Matrix(NamedTuple):
    """A shape, or strides."""

    rows: int
    columns: int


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


def _launch(kernel: Any, blocks: int, warps: int, available: dict[str, Any]) -> Launch:
    """Gives the kernel those values that it names. Upper case marks the constants."""
    chosen = {name: available[name] for name in parameter_names(kernel)}
    arguments = {name: value for name, value in chosen.items() if not name.isupper()}
    constants = {name: value for name, value in chosen.items() if name.isupper()}
    return Launch(kernel, (blocks, 1, 1), warps, arguments, constants)


def _aligned(operand: Operand, max_vector_width: int = 0) -> Pointer:
    """Promises the operand's alignment, or only what divides `max_vector_width` if given."""
    return operand.pointer(0, math.gcd(operand.alignment(), max_vector_width))


def _parameters(layer: Layer[Operand]) -> dict[str, Pointer | None]:
    def optional(operand: Operand | None) -> Pointer | None:
        return None if operand is None else _aligned(operand, layer.headdim)

    d_state = layer.sizes.d_state
    return {
        "dt_bias": layer.dt_bias.pointer(),
        "D": layer.D.pointer(),
        "B_bias": _aligned(layer.B_bias, d_state),
        "C_bias": _aligned(layer.C_bias, d_state),
        "mimo_x": optional(layer.mimo_x),
        "mimo_z": optional(layer.mimo_z),
        "mimo_o": optional(layer.mimo_o),
        "B_norm": _aligned(layer.B_norm, d_state),
        "C_norm": _aligned(layer.C_norm, d_state),
        "norm": optional(layer.norm),
    }


def _state_pointers(state: State[Operand]) -> dict[str, Pointer]:
    """Their alignments hold for any slice of a cache's rows."""
    return {
        "angle": state.angle.pointer(),
        "ssm": _aligned(state.ssm, state.ssm.shape[-1]),
        "k": state.k.pointer(),
        "v": state.v.pointer(),
    }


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
    pointers = _state_pointers(inputs.state or new)
    pointers |= {f"new_{name}": _aligned(operand) for name, operand in new._asdict().items()}
    pointers |= {"out": _aligned(out.y), "projected": _aligned(inputs.projected)}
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
    named = _parameters(inputs.layer) | pointers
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
        _launch(scan.scan_kernel, heads * parts, scan_warps, each)
        for each in ((stateless, values) if inputs.state is None else (values, stateless))
    )
    launches = [
        _launch(
            coefficients.coefficients_kernel, chunks, coefficient_warps(config, tokens), values
        ),
        _launch(coefficients.turns_kernel, heads, 4, values),
        _launch(prepare.prepare_kernel, chunks, _PREPARE_WARPS, values),
        this_scan,
    ]
    if parts > 1:
        launches.append(_launch(gate.gate_kernel, chunks, 4, values))
    return Plan(launches, [other_scan], scratch_bytes)


def _projection(
    gpu: Gpu, out: Pointer, x: Pointer, x_strides: Matrix, weight: Operand, batch: int
) -> Launch:
    """It has two variants for a weight: for aligned dense rows of `x`, and for all others."""
    from fastkern.mamba3.kernels.project import project_kernel

    shape, itemsize = Matrix(*weight.shape), x.dtype.itemsize
    row_stride = x_strides.rows if batch > 1 else 0
    vector_width = math.gcd(shape.columns, 16 // itemsize)
    is_aligned = math.gcd(row_stride, x.alignment // itemsize) % vector_width == 0
    is_dense = is_aligned and x_strides.columns == 1
    vector_width = vector_width if is_dense else 1
    values = {
        "out_ptr": out,
        "x_ptr": x._replace(alignment=vector_width * itemsize),
        "weight_ptr": _aligned(weight),
        "x_row_stride": Wide(row_stride // vector_width),
        "x_column_stride": None if is_dense else Wide(x_strides.columns),
        "VECTOR_WIDTH": vector_width,
        "STRIDES": Matrix(*weight.strides),
        "SHAPE": shape,
        "TILE": Matrix(_PROJECTED_ROWS, min(next_power_of_2(shape.columns), _PROJECTED_COLUMNS)),
        "ARCH": gpu.arch,
    }
    blocks = batch * cdiv(shape.rows, _PROJECTED_ROWS)
    return _launch(project_kernel, blocks, _PROJECTION_WARPS, values)


def streams(gpu: Gpu, ssm: Operand) -> bool:
    """Whether the state would push the weights out of L2."""
    return 4 * math.prod(ssm.shape) > gpu.l2_bytes / 2


def step_blocks(config: Config) -> int:
    """More blocks keep more of a streaming state in flight, but leave each fewer registers."""
    return 1 if config.headdim > 64 or config.d_state > 128 or config.rank > 4 else 3


def _update(
    gpu: Gpu,
    inputs: StepInputs[Operand],
    out: Pointer,
    projected: Pointer,
    token_stride: int,
    is_streaming: bool,
) -> Launch:
    config, ssm = Config.of(inputs.layer), inputs.state.ssm
    pairs, warps = max(config.pair_block // 32, 1), cdiv(config.headdim, _STEP_ROWS)
    neighbours = math.gcd(pairs, config.d_state // 2) * (1 if config.is_mimo else 2)
    arguments = {
        "out": out,
        "projected": projected,
        **_state_pointers(inputs.state),
        **_parameters(inputs.layer),
        "token_stride": token_stride,
        "A_floor": inputs.layer.A_floor,
        "follows_projection": int(inputs.in_weight is not None),
    }
    constants = {name.upper(): value for name, value in vars(config).items()} | {
        "Real": out.dtype,
        "PAIRS": pairs,
        "VECTOR_WIDTH": math.gcd(neighbours, ssm.alignment()),
        "STREAMS": is_streaming,
    }
    grid = ssm.shape[0] * config.heads, 1, 1
    shared_bytes = 4 * config.rank * (3 * 64 * pairs + warps) + 32
    min_blocks_per_sm = step_blocks(config) if is_streaming else 1
    return Launch(
        _STEP_KERNEL,
        grid,
        warps,
        arguments,
        constants,
        shared_bytes,
        min_blocks_per_sm=min_blocks_per_sm,
    )


def step(gpu: Gpu, out: Operand, inputs: StepInputs[Operand]) -> Plan:
    token, sizes, is_streaming = inputs.token, inputs.layer.sizes, streams(gpu, inputs.state.ssm)
    if inputs.in_weight is None or inputs.out_weight is None:
        update = partial(_update, gpu, inputs, out.pointer(), token.pointer(), token.strides[0])
        return Plan([update(is_streaming)], [update(not is_streaming)])

    batch, dtype = token.shape[0], token.dtype
    mixed_offset = 16 * cdiv(batch * sizes.width * dtype.itemsize, 16)
    projected, mixed = scratch(dtype), scratch(dtype, mixed_offset)
    token_strides = Matrix(token.strides[0], token.strides[-1])
    update = partial(_update, gpu, inputs, mixed, projected, sizes.width)
    launches = [
        _projection(gpu, projected, _aligned(token), token_strides, inputs.in_weight, batch),
        update(is_streaming),
        _projection(gpu, _aligned(out), mixed, Matrix(sizes.inner, 1), inputs.out_weight, batch),
    ]
    scratch_bytes = mixed_offset + batch * sizes.inner * dtype.itemsize
    return Plan(launches, [update(not is_streaming)], scratch_bytes)
