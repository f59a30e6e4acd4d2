"""Plans the grouped product. A pair is one token with one of its experts.

All but the fewest pairs are first sorted by expert. If experts get few, the product reads the
packed weights of those that get any. Otherwise a few experts at a time are restored into scratch
memory and multiplied densely. No launch depends on the routing, so the host never waits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from fastkern.codec.experts.stacking import padded_rows
from fastkern.codec.format import ROW_MULTIPLE
from fastkern.codec.planning import dequantize
from fastkern.codec.planning.rotations import Rotated, rotation
from fastkern.codec.planning.weights import KERNELS, Product, Weight
from fastkern.runtime.indexing import cdiv, next_power_of_2
from fastkern.runtime.plan import SCRATCH_SLOT, Gpu, Launch, Operand, Plan, Pointer, Wide, scratch

MAX_PAIRS_PER_EXPERT = 128
"""Beyond this mean, restoring the weights moves fewer bytes than decoding them for each tile."""
RESTORED_WEIGHTS = 2**27
"""How many weights are dense at once, unless one expert has more."""

# These mirror the kernels, which assert that their shared memory fits.
_SORT_WARPS = 8
_TABLE_BYTES = 64 * 1024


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


_DECODING, _PREFILL = PackedTile(1, 1, 4, 12), PackedTile(2, 4, 2, 8)
_DECODING_PAIRS_PER_EXPERT = 9
# So few pairs seldom share an expert, which saves less than sorting costs.
_UNSORTED_EXPERTS_PER_PAIR = 8
_DENSE, _DENSE_WARPS = DenseTile(128, 128, 64), 8


class _Call(NamedTuple):
    out: Operand
    x: Operand
    bias: Operand | None
    pair_experts: Operand
    weight: Weight
    rows: int
    repeats: int
    transposed: bool

    @property
    def pairs(self) -> int:
        return self.pair_experts.shape[0]

    @property
    def experts(self) -> int:
        return self.weight.rows // padded_rows(self.rows)


class _Sorted(NamedTuple):
    """What `sort_pairs` writes to scratch memory, after the rotated tokens or dense weights."""

    call: _Call
    offset: int

    def starts(self, expert: int = 0) -> Pointer:
        return scratch(torch.int32, self.offset + 4 * expert)._replace(alignment=4)

    @property
    def order(self) -> Pointer:
        return self.starts(self.call.experts + 1)

    @property
    def end(self) -> int:
        return self.order.byte_offset + 4 * self.call.pairs


def _sort(call: _Call, pairs: _Sorted) -> Launch:
    return Launch(
        KERNELS / "sort_pairs.cu",
        grid=(call.experts, 1, 1),
        warps=_SORT_WARPS,
        arguments={
            "starts": pairs.starts(),
            "order": pairs.order,
            "out": call.out.pointer(),
            "index": call.pair_experts.pointer(),
            "index_stride": call.pair_experts.strides[0],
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
    out, bias, weight = call.out, call.bias, call.weight
    tokens, width, words = call.x.shape[0], weight.padded_width, _words(tile, weight.padded_width)
    rotated = Rotated(tokens + -tokens % 8, width + -width % (4 * ROW_MULTIPLE * words))
    pairs = _Sorted(call, rotated.nbytes)
    capacity = next_power_of_2(max(call.experts, 128))
    is_sorted = call.pairs * _UNSORTED_EXPERTS_PER_PAIR > call.experts
    product = Launch(
        KERNELS / "grouped_product.cu",
        grid=(min(call.pairs * cdiv(call.rows, 16 * tile.row_tiles), gpu.multiprocessors), 1, 1),
        warps=tile.warps,
        arguments={
            **weight.arguments(),
            **rotated.arguments(),
            "starts": pairs.starts(),
            "order": pairs.order,
            "is_sorted": int(is_sorted),
            "index": call.pair_experts.pointer(),
            "index_stride": call.pair_experts.strides[0],
            "pairs": call.pairs,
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
            "STAGES": weight.stages,
            "MAX_EXPERTS": capacity,
            "ROW_TILES": tile.row_tiles,
            "TOKEN_TILES": tile.token_tiles,
            "WORDS": words,
        },
        shared_bytes=_TABLE_BYTES + 8 * capacity + 16,
    )
    rotate = rotation(Product(out, call.x, weight, None), rotated, words)
    return Plan([*[_sort(call, pairs)] * is_sorted, rotate, product], scratch_bytes=pairs.end)


def _matmul(gpu: Gpu, call: _Call, pairs: _Sorted, first: int, count: int) -> Launch:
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
            "weight_ptr": scratch(x.dtype),
            "bias_ptr": bias.pointer(first * bias.strides[0]) if bias else None,
            "starts_ptr": pairs.starts(first),
            "order_ptr": pairs.order,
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
            "OUT_STRIDE": 1 if call.transposed else width,
            "IN_STRIDE": width if call.transposed else 1,
            "X_VECTOR": x_vector,
            "OUT_VECTOR": out_vector,
            "TILE": _DENSE,
            "ARCH": gpu.arch,
        },
    )


def _from_dense(gpu: Gpu, call: _Call) -> Plan:
    height, width, dtype = padded_rows(call.rows), call.weight.width, call.x.dtype
    at_once = min(max(RESTORED_WEIGHTS // (height * width), 1), call.experts)
    pairs = _Sorted(call, at_once * height * width * dtype.itemsize)
    launches = [_sort(call, pairs)]
    for first in range(0, call.experts, at_once):
        count = min(at_once, call.experts - first)
        dense = Operand.fresh_output((count * height, width), dtype, SCRATCH_SLOT)
        launches += dequantize(gpu, dense, *call.weight, call.x, first * height).launches
        launches.append(_matmul(gpu, call, pairs, first, count))
    return Plan(launches, scratch_bytes=pairs.end)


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
    call = _Call(out, x, bias, index, weight, rows, repeats, transposed)
    if transposed or call.pairs > MAX_PAIRS_PER_EXPERT * call.experts:
        return _from_dense(gpu, call)
    chosen, other = _from_packed(gpu, call, _DECODING), _from_packed(gpu, call, _PREFILL)
    sorting = _sort(call, _Sorted(call, 0))
    if call.pairs > _DECODING_PAIRS_PER_EXPERT * call.experts:
        chosen, other = other, chosen
    return Plan(chosen.launches, [sorting, *other.launches], chosen.scratch_bytes)
