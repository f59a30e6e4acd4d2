"""Plans the grouped product. A pair is one token with one of its experts.

The pairs are first sorted by expert. If experts get few, the product reads the packed weights of
those that get any. Otherwise a few experts at a time are restored into scratch memory and
multiplied densely. No launch depends on the routing, so the host never waits.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fastkern.codec.experts.stacking import padded_rows
from fastkern.codec.format import D_SUB, GROUP, ROW_MULTIPLE
from fastkern.codec.planning import dequantize
from fastkern.codec.planning.weights import KERNELS, SharedCodebooks, Weight
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import SCRATCH_SLOT, Gpu, Launch, Operand, Plan, Pointer, Wide, scratch

MAX_PAIRS_PER_EXPERT = 128
"""Beyond this mean, restoring the weights moves fewer bytes than decoding them for each tile."""
RESTORED_WEIGHTS = 2**27
"""How many weights are dense at once, unless one expert has more."""

# These mirror the kernels, which assert that their shared memory fits.
_SORT_WARPS = 8
_SLICE, _ROTATION_WARPS, _ROTATION_BYTES = 1024, 4, 5 * 1024
_LINE_BYTES = 128


class PackedTile(NamedTuple):
    """What one warp multiplies at a time, and how many warps the registers then allow."""

    row_tiles: int
    """Of 16 rows."""
    token_tiles: int
    """Of 8 tokens."""
    max_words: int
    """Of indices, per load."""
    warps: int


class DenseTile(NamedTuple):
    pairs: int
    outputs: int
    depth: int


_DECODING, _PREFILL = PackedTile(1, 1, 4, 16), PackedTile(2, 4, 2, 8)
_DECODING_PAIRS_PER_EXPERT = 6
_DENSE, _DENSE_WARPS = DenseTile(128, 128, 64), 8


class _Call(NamedTuple):
    """Scratch memory holds `starts` and `order`, and then the rotated tokens or dense weights."""

    out: Operand
    x: Operand
    bias: Operand | None
    index: Operand
    weight: Weight
    rows: int
    repeats: int

    @property
    def pairs(self) -> int:
        return self.index.shape[0]

    @property
    def experts(self) -> int:
        return self.weight.rows // padded_rows(self.rows)

    def starts(self, expert: int = 0) -> Pointer:
        return scratch(torch.int32, 4 * expert)._replace(alignment=4)

    @property
    def order(self) -> Pointer:
        return self.starts(self.experts + 1)

    @property
    def sorted_bytes(self) -> int:
        return cdiv(4 * (self.experts + 1 + self.pairs), _LINE_BYTES) * _LINE_BYTES


def _sort(call: _Call) -> Launch:
    return Launch(
        KERNELS / "sort_pairs.cu",
        grid=(call.experts, 1, 1),
        warps=_SORT_WARPS,
        arguments={
            "starts": call.starts(),
            "order": call.order,
            "out": call.out.pointer(),
            "index": call.index.pointer(),
            "index_stride": call.index.strides[0],
            "pairs": call.pairs,
            "out_features": call.out.shape[1],
            "out_strides": call.out.strides,
        },
        constants={"Real": call.out.dtype},
        shared_bytes=8 * _SORT_WARPS,
    )


def _words(tile: PackedTile, padded_width: int) -> int:
    """The widest load that divides a row. Four make a step, and the last may waste an eighth."""
    row_words = padded_width // ROW_MULTIPLE
    words = math.gcd(tile.max_words, row_words)
    while words > 1 and -row_words % (4 * words) > row_words / 8:
        words //= 2
    return words


def _from_packed(gpu: Gpu, call: _Call, tile: PackedTile) -> Plan:
    out, x, bias, weight = call.out, call.x, call.bias, call.weight
    tokens, words = x.shape[0], _words(tile, weight.padded_width)
    step_columns = 4 * ROW_MULTIPLE * words
    halves = cdiv(tokens, 8) * 8 * cdiv(weight.padded_width, step_columns) * step_columns
    factors_offset = call.sorted_bytes + 2 * halves
    rotated = {
        "rotated": scratch(torch.float16, call.sorted_bytes),
        "factors": scratch(torch.float32, factors_offset),
    }
    rotation = Launch(
        KERNELS / "rotate_input.cu",
        grid=(tokens * cdiv(weight.padded_width, _SLICE), 1, 1),
        warps=_ROTATION_WARPS,
        arguments={
            "signs": weight.signs.pointer(),
            "width": weight.width,
            "padded_width": weight.padded_width,
            "x": x.pointer(),
            "x_stride": x.strides[1],
            **rotated,
            "tokens": tokens,
            "sizes": (tokens,),
            "x_strides": x.strides[:1],
        },
        constants={"Real": x.dtype, "DENSE": x.max_vector_width() == D_SUB, "WORDS": words},
        shared_bytes=_ROTATION_BYTES,
    )
    capacity = next_power_of_2(max(call.experts, 128))
    table_bytes = 8 * capacity + 16
    shared = SharedCodebooks.fitting(gpu, weight.stages, table_bytes)
    product = Launch(
        KERNELS / "grouped_product.cu",
        grid=(min(call.pairs * cdiv(call.rows, 16 * tile.row_tiles), gpu.multiprocessors), 1, 1),
        warps=tile.warps,
        arguments={
            **weight.arguments(),
            **rotated,
            "starts": call.starts(),
            "order": call.order,
            "experts": call.experts,
            "expert_rows": padded_rows(call.rows),
            "repeats": call.repeats,
            "out": out.pointer(),
            "out_features": call.rows,
            "out_strides": out.strides,
            "bias": bias.pointer() if bias else None,
            "bias_strides": bias.strides if bias else (0, 0),
        },
        constants={
            "Real": out.dtype,
            **shared.constants,
            "MAX_EXPERTS": capacity,
            "ROW_TILES": tile.row_tiles,
            "TOKEN_TILES": tile.token_tiles,
            "WORDS": words,
        },
        shared_bytes=shared.nbytes + table_bytes,
    )
    return Plan([rotation, product], scratch_bytes=factors_offset + 4 * tokens)


def _restore(gpu: Gpu, call: _Call, first: int, count: int) -> list[Launch]:
    """`dequantize` of some experts' rows, into scratch memory."""
    weight, height = call.weight, padded_rows(call.rows)
    dense = Operand.fresh_output((count * height, weight.width), call.x.dtype, SCRATCH_SLOT)
    part = weight._replace(row_scales=weight.row_scales._replace(shape=dense.shape[:1]))
    skipped = first * height * weight.padded_width
    byte_offsets = {
        SCRATCH_SLOT: call.sorted_bytes,
        weight.indices.slot: skipped // D_SUB,
        weight.scales.slot: 2 * skipped // GROUP,
        weight.row_scales.slot: 4 * first * height,
    }

    def moved(value: Any) -> Any:
        if not isinstance(value, Pointer):
            return value
        return value._replace(byte_offset=value.byte_offset + byte_offsets.get(value.slot, 0))

    return [
        replace(launch, arguments={name: moved(value) for name, value in launch.arguments.items()})
        for launch in dequantize(gpu, dense, *part, call.x).launches
    ]


def _matmul(gpu: Gpu, call: _Call, first: int, count: int, transposed: bool) -> Launch:
    # Machines without a GPU need not have Triton.
    from fastkern.codec.experts.matmul import grouped_matmul_kernel

    out, x, bias, width = call.out, call.x, call.bias, call.weight.width
    x_vector, out_vector = x.max_vector_width(), out.max_vector_width()
    # Enough programs for an expert with twice the mean. Those of a busier one loop.
    turns = cdiv(2 * call.pairs, call.experts * _DENSE.pairs)
    return Launch(
        grouped_matmul_kernel,
        grid=(turns * cdiv(out.shape[1], _DENSE.outputs), count, 1),
        warps=_DENSE_WARPS,
        arguments={
            "out_ptr": out.pointer(0, out_vector),
            "x_ptr": x.pointer(0, x_vector),
            "weight_ptr": scratch(x.dtype, call.sorted_bytes),
            "bias_ptr": bias.pointer(first * bias.strides[0]) if bias else None,
            "starts_ptr": call.starts(first),
            "order_ptr": call.order,
            "out_strides": (Wide(out.strides[0] // out_vector), Wide(out.strides[1])),
            "x_strides": (Wide(x.strides[0] // x_vector), Wide(x.strides[1])),
            "bias_strides": tuple(map(Wide, bias.strides if bias else (0, 0))),
            "repeats": call.repeats,
            "turns": turns,
        },
        constants={
            "IN_FEATURES": x.shape[1],
            "OUT_FEATURES": out.shape[1],
            "EXPERT_STRIDE": padded_rows(call.rows) * width,
            "OUT_STRIDE": 1 if transposed else width,
            "IN_STRIDE": width if transposed else 1,
            "X_VECTOR": x_vector,
            "OUT_VECTOR": out_vector,
            "TILE": _DENSE,
            "ARCH": gpu.arch,
        },
    )


def _from_dense(gpu: Gpu, call: _Call, transposed: bool) -> Plan:
    size = padded_rows(call.rows) * call.weight.width
    at_once = min(max(RESTORED_WEIGHTS // size, 1), call.experts)
    launches = []
    for first in range(0, call.experts, at_once):
        count = min(at_once, call.experts - first)
        launches += _restore(gpu, call, first, count)
        launches.append(_matmul(gpu, call, first, count, transposed))
    return Plan(launches, scratch_bytes=call.sorted_bytes + at_once * size * call.x.dtype.itemsize)


def grouped_linear(
    gpu: Gpu,
    out: Operand,
    x: Operand,
    bias: Operand | None,
    index: Operand,
    codebooks: Operand,
    indices: Operand,
    scales: Operand,
    row_scales: Operand,
    signs: Operand,
    rows: int,
    repeats: int,
    transposed: bool,
) -> Plan:
    weight = Weight(codebooks, indices, scales, row_scales, signs)
    call = _Call(out, x, bias, index, weight, rows, repeats)
    alternatives: list[Launch] = []
    if transposed or call.pairs > MAX_PAIRS_PER_EXPERT * call.experts:
        chosen = _from_dense(gpu, call, transposed)
    else:
        chosen, other = _from_packed(gpu, call, _DECODING), _from_packed(gpu, call, _PREFILL)
        if call.pairs > _DECODING_PAIRS_PER_EXPERT * call.experts:
            chosen, other = other, chosen
        alternatives = other.launches
    return Plan([_sort(call), *chosen.launches], alternatives, chosen.scratch_bytes)
