"""Lays the activation kernels over tensors of any strides."""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fastkern.activation.planning import tiles
from fastkern.activation.planning.tiles import Tile, Work
from fastkern.runtime import indexing
from fastkern.runtime.indexing import Axis
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer


class Layout(enum.Enum):
    """Where the last axis of `x` holds the gates and the ups."""

    UNGATED = enum.auto()
    GATE_FIRST = enum.auto()
    UP_FIRST = enum.auto()
    INTERLEAVED = enum.auto()


class _View(NamedTuple):
    """A tensor with one position for each result of the forward pass."""

    operand: Operand
    strides: tuple[int, ...]
    offsets: dict[str, int]
    """Each of the kernel's pointers into the tensor, with its first element."""
    packing: int = 1
    """The elements that a vector takes for each result: 2 for pairs, 0 if one serves them all."""

    def access_width(self, vector: int) -> int:
        return max(1, vector * self.packing)

    def pointers(self, start: int, vector: int) -> dict[str, Pointer]:
        width = self.access_width(vector)
        return {
            name: self.operand.pointer(start * width + offset, width)
            for name, offset in self.offsets.items()
        }


def _whole(tensor: Operand, pointer: str) -> _View:
    return _View(tensor, tensor.strides or (1,), {pointer: 0})


def _has_aligned_pairs(x: Operand) -> bool:
    return x.strides[-1] == 1 and math.gcd(x.alignment(), *x.strides[:-1]) % 2 == 0


def _halves(x: Operand, layout: Layout, paired: bool, gate: str, up: str) -> _View:
    if layout is Layout.UNGATED:
        return _whole(x, gate)
    *outer, stride = x.strides
    if paired:
        return _View(x, (*outer, 2), {gate: 0}, packing=2)
    if layout is Layout.INTERLEAVED:
        return _View(x, (*outer, 2 * stride), {gate: 0, up: stride})
    first, second = (gate, up) if layout is Layout.GATE_FIRST else (up, gate)
    return _View(x, x.strides, {first: 0, second: x.shape[-1] // 2 * stride})


def _max_vector(axes: list[Axis], views: Sequence[_View]) -> int:
    *outer, inner = axes
    limits = [inner.size]
    for position, view in enumerate(views):
        if inner.strides[position] != view.packing:
            return 1
        if view.packing:
            alignments = map(view.operand.alignment, view.offsets.values())
            strides = (axis.strides[position] for axis in outer)
            limits.append(math.gcd(*alignments, *strides) // view.packing)
    return math.gcd(*limits)


def _in_vectors(axes: list[Axis], views: Sequence[_View], vector: int) -> list[Axis]:
    *outer, inner = axes
    inner = Axis(inner.size // vector, tuple(stride * vector for stride in inner.strides))
    widths = [view.access_width(vector) for view in views]
    return [
        Axis(size, tuple(stride // width for stride, width in zip(strides, widths, strict=True)))
        for size, strides in (*outer, inner)
    ]


def _plan(
    kernel: Callable[..., None],
    gpu: Gpu,
    shape: tuple[int, ...],
    views: Sequence[_View],
    arguments: Mapping[str, object],
    constants: Mapping[str, object],
    is_backward: bool = False,
) -> Plan:
    """`views` starts with the output's."""
    shape = shape or (1,)
    width = Axis(shape[-1], tuple(view.strides[-1] for view in views))
    axes = [*indexing.leading_axes(shape, *(view.strides for view in views)), width]
    max_vector = _max_vector(axes, views)

    def launches(tile: Tile) -> Iterator[Launch]:
        vector = min(max_vector, tile.elements_per_thread)
        block = 32 * tile.warps * tile.elements_per_thread // vector
        fixed = {**constants, "VECTOR": vector, "BLOCK": block, "TILE": tile, "ARCH": gpu.arch}
        unit = max(view.access_width(vector) for view in views)
        for starts, piece in indexing.split(_in_vectors(axes, views, vector), unit):
            vectors = math.prod(axis.size for axis in piece)
            passed = {**arguments, "vectors": vectors, "walk": indexing.walk(piece)}
            for view, start in zip(views, starts, strict=True):
                passed |= view.pointers(start // unit, vector)
            yield Launch(kernel, (indexing.cdiv(vectors, block), 1, 1), tile.warps, passed, fixed)

    elements = math.prod(shape)
    written, *read = (
        elements * len(view.offsets) * view.packing * view.operand.dtype.itemsize for view in views
    )
    work = Work(
        elements, written + sum(read), written, views[0].operand.dtype.itemsize, is_backward
    )
    chosen = tiles.choose_tile(gpu, work)
    others = [next(launches(tile)) for tile in tiles.reachable_tiles(work) if tile != chosen]
    return Plan(list(launches(chosen)), others)


def forward(
    formula: Callable[..., object],
    layout: Layout,
    gpu: Gpu,
    out: Operand,
    x: Operand,
    *scalars: float,
    scale: Operand | None = None,
) -> Plan:
    from fastkern.activation.kernels.elementwise import activation_kernel

    paired = layout is Layout.INTERLEAVED and _has_aligned_pairs(x)
    views = _whole(out, "out_ptr"), _halves(x, layout, paired, "gate_ptr", "up_ptr")
    scale_ptr = scale.pointer() if scale else None
    arguments = {"up_ptr": None, "scale_ptr": scale_ptr, "scalars": scalars or None}
    constants = {"FORMULA": formula, "PAIRED": paired}
    return _plan(activation_kernel, gpu, out.shape, views, arguments, constants)


def backward(
    formula: Callable[..., object],
    layout: Layout,
    gpu: Gpu,
    out: Operand,
    grad: Operand,
    x: Operand,
    *scalars: float,
) -> Plan:
    from fastkern.activation.kernels.elementwise import activation_backward_kernel

    paired = layout is Layout.INTERLEAVED and _has_aligned_pairs(x) and _has_aligned_pairs(out)
    # The gradient of a sum is one value, expanded.
    expanded = grad.strides[-1:] == (0,)
    views = (
        _halves(out, layout, paired, "grad_gate_ptr", "grad_up_ptr"),
        _whole(grad, "grad_ptr")._replace(packing=0 if expanded else 1),
        _halves(x, layout, paired, "gate_ptr", "up_ptr"),
    )
    arguments = {"grad_up_ptr": None, "up_ptr": None, "scalars": scalars or None}
    constants = {"FORMULA": formula, "PAIRED": paired, "GRAD_EXPANDED": expanded}
    return _plan(
        activation_backward_kernel, gpu, grad.shape, views, arguments, constants, is_backward=True
    )
