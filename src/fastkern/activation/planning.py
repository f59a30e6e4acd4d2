"""Chooses how the activation kernel walks a tensor."""

from __future__ import annotations

import math
from typing import NamedTuple

from fastkern.runtime import indexing
from fastkern.runtime.indexing import Axis
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan


class Tile(NamedTuple):
    warps: int
    elements_per_thread: int
    prefetch: bool = False
    release_early: bool = True
    gate_eviction: str = ""


# Latency decides, so each thread does little and starts its loads before its turn.
TINY = Tile(8, 2, prefetch=True)
SMALL = Tile(8, 4, prefetch=True)
# An H100 starts about one block per cycle, so from here on blocks must be fewer and larger.
MEDIUM = Tile(16, 4)
# L2's bandwidth decides, and a prefetch would spend some of it.
CACHED = Tile(8, 8)
# The data about fills L2, and gates that have been read make room for the rest. On data that
# fits, the same hint costs 20%.
SPILLING = Tile(8, 8, release_early=False, gate_eviction="evict_first")
# DRAM decides, and a prefetch keeps it busy while the kernel before drains.
STREAMING = Tile(8, 8, release_early=False, prefetch=True)
TILES = (TINY, SMALL, MEDIUM, CACHED, SPILLING, STREAMING)


def choose_tile(gpu: Gpu, elements: int, bytes_moved: int) -> Tile:
    for most_per_multiprocessor, tile in ((2048, TINY), (6144, SMALL), (16384, MEDIUM)):
        if elements <= most_per_multiprocessor * gpu.multiprocessors:
            return tile
    if bytes_moved <= 0.7 * gpu.l2_bytes:
        return CACHED
    return SPILLING if bytes_moved <= 1.25 * gpu.l2_bytes else STREAMING


def _axes(out: Operand, x: Operand) -> list[Axis]:
    """The merged leading axes and the width."""
    width = Axis(out.shape[-1], (out.strides[-1], x.strides[-1])) if out.shape else Axis(1, (1, 1))
    return [*indexing.leading_axes(out.shape, out.strides, x.strides), width]


def _widest_vector(axes: list[Axis], alignments: list[int]) -> int:
    *outer, inner = axes
    if inner.strides != (1, 1):
        return 1
    return math.gcd(inner.size, *alignments, *(step for axis in outer for step in axis.strides))


def _in_vectors(axes: list[Axis], vector: int) -> list[Axis]:
    *outer, inner = axes
    scaled = [Axis(size, tuple(step // vector for step in strides)) for size, strides in outer]
    return [*scaled, Axis(inner.size // vector, inner.strides)]


def plan(
    formula: str, gated: bool, gpu: Gpu, out: Operand, x: Operand, scale: Operand | None = None
) -> Plan:
    # Triton is imported at the first CUDA call: other machines need not have it.
    from fastkern.activation import formulas, kernel

    axes = _axes(out, x)
    up_offset = out.shape[-1] * x.strides[-1] if gated else 0
    widest = _widest_vector(axes, [out.alignment(), x.alignment(), x.alignment(up_offset)])

    def launches(tile: Tile) -> list[Launch]:
        vector = min(widest, tile.elements_per_thread)
        block = 32 * tile.warps * tile.elements_per_thread // vector
        constants = {
            "FORMULA": getattr(formulas, formula),
            "VECTOR": vector,
            "BLOCK": block,
            "PREFETCH": tile.prefetch,
            "RELEASE_EARLY": tile.release_early,
            "GATE_EVICTION": tile.gate_eviction,
            "ARCH": gpu.arch,
        }
        found = []
        for (out_start, x_start), piece in indexing.split(_in_vectors(axes, vector), vector):
            vectors = math.prod(axis.size for axis in piece)
            arguments = {
                "out_ptr": out.pointer(out_start, vector),
                "gate_ptr": x.pointer(x_start, vector),
                "up_ptr": x.pointer(x_start + up_offset, vector) if gated else None,
                "scale_ptr": scale.pointer() if scale else None,
                "vectors": vectors,
                "walk": indexing.walk(piece),
            }
            grid = (indexing.cdiv(vectors, block), 1, 1)
            found.append(Launch(kernel.activation_kernel, grid, tile.warps, arguments, constants))
        return found

    elements = math.prod(out.shape)
    bytes_moved = elements * (out.dtype.itemsize + (1 + gated) * x.dtype.itemsize)
    chosen = choose_tile(gpu, elements, bytes_moved)
    others = [launches(tile)[0] for tile in TILES if tile != chosen]
    return Plan(launches(chosen), others)
