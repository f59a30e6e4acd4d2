"""Plans the prefill's kernels and the step's."""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.mamba3.layer import SCHEMA, Layer, Sizes
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer, Wide, scratch

_STEP_KERNEL, _STEP_ROWS = Path(__file__).with_name("kernels") / "step.cu", 8
_SCALARS, _PREPARE_WARPS = 5, 8
_PROJECTED_ROWS, _PROJECTED_DEPTH, _PROJECTION_WARPS = 4, 2048, 4


@dataclass(frozen=True)
class Form(Sizes):
    """A layer as the kernels' one constant."""

    softplus: bool
    normalizes: bool
    x_at: int
    """This and the following are offsets in a projected token."""
    B_at: int
    C_at: int
    dt_at: int
    a_at: int
    trap_at: int
    angle_at: int
    head_block: int
    """This and the following are padded to powers of two."""
    pair_block: int
    rank_block: int
    angle_block: int

    @classmethod
    def of(cls, layer: Layer) -> Form:
        sizes = layer.sizes
        blocks = max(sizes.headdim, 16), max(sizes.d_state // 2, 16), sizes.rank, sizes.angles
        fields: list[Any] = [*vars(sizes).values(), layer.softplus, layer.norm is not None]
        fields += accumulate(sizes.pieces[:-1])
        return cls(*fields, *map(next_power_of_2, blocks))


class Chunking(NamedTuple):
    rows: int
    """Tokens times ranks."""
    channels: int
    """Of a head, per program of the scan."""
    stages: int
    scan_warps: int


def chunking(gpu: Gpu, form: Form, itemsize: int) -> Chunking:
    """Sized so that a chunk and the state fit the registers. fp32 takes three products for one."""
    rows = min(max(2**13 // (form.pair_block * itemsize), 16), 128 // itemsize)
    channels = min(form.head_block, max(2**14 // (form.pair_block * itemsize**2), 16), 64)
    if gpu.arch != 90:
        # Only Hopper's products take their operands straight from shared memory.
        rows, channels = min(rows, 32), min(channels, 32)
    stage_bytes = itemsize * rows * (4 * form.pair_block + rows + 2 * channels)
    stages = min(max(gpu.shared_bytes // stage_bytes - itemsize // 2, 1), 3)
    return Chunking(rows, channels, stages, 4 if form.pair_block <= 64 else 8)


def coefficient_warps(form: Form, tokens: int) -> int:
    return min(max(tokens * form.angle_block // 512, 1), 8)


def _launch(kernel: Any, blocks: int, warps: int, available: dict[str, Any]) -> Launch:
    """Gives the kernel those values that it names. Upper case marks the constants."""
    chosen = {name: available[name] for name in kernel.arg_names}
    arguments = {name: value for name, value in chosen.items() if not name.isupper()}
    constants = {name: value for name, value in chosen.items() if name.isupper()}
    return Launch(kernel, (blocks, 1, 1), warps, arguments, constants)


def _pointer(operand: Operand | None) -> Pointer | None:
    return None if operand is None else operand.pointer(0, operand.alignment())


def _common(gpu: Gpu, layer: Layer, **operands: Operand | None) -> dict[str, Any]:
    operands |= {name: getattr(layer, name) for name in SCHEMA if "Tensor" in SCHEMA[name]}
    pointers = {f"{name}_ptr": _pointer(operand) for name, operand in operands.items()}
    return pointers | {"decay_floor": layer.A_floor, "FORM": Form.of(layer), "ARCH": gpu.arch}


def prefill(gpu: Gpu, out: Operand, *inputs: Any) -> Plan:
    from fastkern.mamba3.kernels import coefficients, gate, prepare, scan

    layer, (projected, offsets, *caches) = Layer.split(inputs)
    names = "angle", "ssm", "k", "v", "new_angle", "new_ssm", "new_k", "new_v"
    named = dict(zip(names, caches, strict=True))
    values = _common(gpu, layer, out=out, projected=projected, offsets=offsets, **named)
    form, dtype = values["FORM"], projected.dtype
    rows, channels, stages, scan_warps = chunking(gpu, form, dtype.itemsize)
    parts = form.head_block // channels
    sequences, length, tokens = caches[-1].shape[0], projected.shape[1], rows // form.rank_block
    slots = sequences * cdiv(length, tokens) if offsets is None else length // tokens + sequences

    scratch_bytes = 0
    for name, count, kind in (
        ("queries", 2 * rows * form.pair_block, dtype),
        ("keys", 2 * rows * form.pair_block, dtype),
        ("scores", rows * rows, dtype),
        ("ungated", rows * form.head_block * (parts > 1), torch.float32),
        ("turns", form.angle_block, torch.int32),
        ("starts", form.angle_block, torch.int32),
        ("scalars", _SCALARS * tokens, torch.float32),
        ("decays", 1, torch.float32),
    ):
        values[f"{name}_ptr"] = scratch(kind, scratch_bytes)
        scratch_bytes += 128 * cdiv(slots * form.heads * count * kind.itemsize, 128)
    values |= {"sequences": sequences, "length": length, "ROWS": rows, "STAGES": stages}
    values["CHANNELS"], heads = channels, sequences * form.heads
    launches = [
        _launch(
            coefficients.coefficients_kernel,
            slots * form.heads,
            coefficient_warps(form, tokens),
            values,
        ),
        _launch(coefficients.turns_kernel, heads, 4, values),
        _launch(prepare.prepare_kernel, slots * form.heads, _PREPARE_WARPS, values),
        _launch(scan.scan_kernel, heads * parts, scan_warps, values),
    ]
    if parts > 1:
        launches.append(_launch(gate.gate_kernel, slots * form.heads, 4, values))
    return Plan(launches, scratch_bytes=scratch_bytes)


def _projection(gpu: Gpu, out: Any, x: Any, x_strides: Any, weight: Operand, batch: int) -> Launch:
    from fastkern.mamba3.kernels.project import project_kernel

    rows, depth = weight.shape
    run = math.gcd(x_strides[0], 8)
    values = {
        "out_ptr": out,
        "x_ptr": x,
        "weight_ptr": _pointer(weight),
        "row_step": Wide(x_strides[0] // run),
        "X_RUN": run,
        "X_STEP": x_strides[-1],
        "STRIDES": weight.strides,
        "SHAPE": weight.shape,
        "TILE": (_PROJECTED_ROWS, min(next_power_of_2(depth), _PROJECTED_DEPTH)),
        "ARCH": gpu.arch,
    }
    blocks = batch * cdiv(rows, _PROJECTED_ROWS)
    return _launch(project_kernel, blocks, _PROJECTION_WARPS, values)


def streams(gpu: Gpu, ssm: Operand) -> bool:
    """Whether the state would push the weights out of L2."""
    return 4 * math.prod(ssm.shape) > gpu.l2_bytes / 2


def step_blocks(form: Form) -> int:
    """More blocks keep more of a streaming state in flight, but leave each fewer registers."""
    return 1 if form.headdim > 64 or form.d_state > 128 or form.rank > 4 else 3


def _update(
    gpu: Gpu, values: dict[str, Any], ssm: Operand, step: int, follows_projection: bool
) -> Launch:
    form = values["FORM"]
    arguments = {name[:-4]: value for name, value in values.items() if name.endswith("_ptr")}
    pairs, warps = max(form.pair_block // 32, 1), cdiv(form.headdim, _STEP_ROWS)
    neighbours = math.gcd(pairs, form.d_state // 2) * (1 if form.is_mimo else 2)
    constants = {name.upper(): value for name, value in vars(form).items()} | {
        "Real": arguments["out"].dtype,
        "PAIRS": pairs,
        "RUN": math.gcd(neighbours, ssm.alignment()),
        "FOLLOWS_PROJECTION": follows_projection,
        "STREAMS": streams(gpu, ssm),
    }
    arguments |= {"token_step": step, "decay_floor": values["decay_floor"]}
    grid, shared_bytes = (
        (ssm.shape[0] * form.heads, 1, 1),
        4 * form.rank * (3 * 64 * pairs + warps) + 32,
    )
    min_blocks_per_sm = step_blocks(form) if constants["STREAMS"] else 1
    return Launch(
        _STEP_KERNEL,
        grid,
        warps,
        arguments,
        constants,
        shared_bytes,
        min_blocks_per_sm=min_blocks_per_sm,
    )


def step(gpu: Gpu, out: Operand, *inputs: Any) -> Plan:
    layer, (token, in_weight, out_weight, angle, ssm, k, v) = Layer.split(inputs)
    values = _common(gpu, layer, out=out, projected=token, angle=angle, ssm=ssm, k=k, v=v)
    if in_weight is None:
        return Plan([_update(gpu, values, ssm, token.strides[0], follows_projection=False)])

    sizes, batch, dtype = layer.sizes, token.shape[0], token.dtype
    mixed_at = 16 * cdiv(batch * sizes.width * dtype.itemsize, 16)
    projected, mixed = scratch(dtype), scratch(dtype, mixed_at)
    values |= {"projected_ptr": projected, "out_ptr": mixed}
    launches = [
        _projection(gpu, projected, _pointer(token), token.strides, in_weight, batch),
        _update(gpu, values, ssm, sizes.width, follows_projection=True),
        _projection(gpu, _pointer(out), mixed, (sizes.inner, 1), out_weight, batch),
    ]
    return Plan(launches, scratch_bytes=mixed_at + batch * sizes.inner * dtype.itemsize)
