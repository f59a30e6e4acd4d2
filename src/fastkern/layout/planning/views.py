"""A move between strided views, and how wide the accesses to each of them can be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastkern.layout.kernels.arguments import ADDEND, OUT, SOURCE, Access
from fastkern.runtime import indexing
from fastkern.runtime.indexing import Axis
from fastkern.runtime.plan import Operand, Pointer

MIN_ROW_LENGTH = 512
"""Shorter rows would leave lanes idle, so a move that does not transpose joins them into one."""


class View(NamedTuple):
    """An operand seen through another shape, like a view of a tensor."""

    operand: Operand
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    start: int = 0

    @classmethod
    def of(cls, operand: Operand) -> View:
        return cls(operand, operand.shape, operand.strides)

    def permute(self, order: Sequence[int]) -> View:
        shape, strides = (tuple(each[i] for i in order) for each in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def unflatten(self, axis: int, sizes: Sequence[int]) -> View:
        inner = [self.strides[axis] * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        return self._replace(
            shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], *inner, *self.strides[axis + 1 :]),
        )

    def narrow(self, axis: int, first: int, count: int) -> View:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self._replace(shape=shape, start=self.start + first * self.strides[axis])


class Move(NamedTuple):
    """`out = source`, for views of one shape, with an optional epilogue."""

    out: View
    source: View
    addend: View | None = None
    multiplier: float | None = None
    """Multiplies by this and rounds to fp8."""
    copy_offsets: tuple[int, ...] = ()
    """Each element is also stored this far from its place in `out`."""


class Matrix(NamedTuple):
    """One tensor of a `Move2d`."""

    pointer: Pointer
    access: Access


class Move2d(NamedTuple):
    """As much of a move as 32-bit offsets reach, with its axes grouped into rows and columns."""

    move: Move
    rows: list[Axis]
    columns: list[Axis]
    transposes: bool
    out: Matrix
    source: Matrix
    addend: Matrix | None = None
    row_bias: Pointer | None = None
    """In place of an `addend` that has one value per row."""

    @property
    def matrices(self) -> list[Matrix]:
        return [each for each in (self.out, self.source, self.addend) if each]


def _rows_and_columns(axes: list[Axis]) -> tuple[list[Axis], list[Axis], bool]:
    """Divides axes in the output's order into rows and columns, and says if they transpose.

    The output is densest along the columns. If the source is densest along another axis, the
    rows end with that one, and the kernel transposes.
    """
    densest = min(range(len(axes)), key=lambda i: (axes[i].strides[SOURCE] or math.inf, -i))
    transposes = densest < len(axes) - 1
    if transposes:
        cut = densest + 1
    else:
        cut = len(axes) - 1 if axes[-1].size >= MIN_ROW_LENGTH else 0
    single = Axis(1, (0,) * len(axes[0].strides))
    return axes[:cut] or [single], axes[cut:], transposes


def _vector_width(operand: int, axes: list[Axis], others: list[Axis], alignment: int) -> int:
    """How many of the operand's elements one access along the last of `axes` can take."""
    *outer, inner = axes
    if inner.strides[operand] != 1:
        return 1
    return math.gcd(inner.size, alignment, *(axis.strides[operand] for axis in (*outer, *others)))


def _access(operand: int, rows: list[Axis], columns: list[Axis], alignment: int) -> Access:
    column_width = _vector_width(operand, columns, rows, alignment)
    row_width = _vector_width(operand, rows, columns, alignment)
    row_stride, column_stride = (axes[-1].strides[operand] or math.inf for axes in (rows, columns))
    along_columns = column_width > 1 or (row_width == 1 and column_stride <= row_stride)
    width, axes = (column_width, columns) if along_columns else (row_width, rows)
    return Access(width, along_columns, is_dense=[axis.strides[operand] for axis in axes] == [1])


def _as_2d(move: Move, starts: tuple[int, ...], axes: list[Axis]) -> Move2d:
    rows, columns, transposes = _rows_and_columns(indexing.merge(axes) or axes[:1])

    def matrix(operand: int, view: View, *copy_offsets: int) -> Matrix:
        start = view.start + starts[operand]
        alignment = math.gcd(view.operand.alignment(start), *copy_offsets)
        access = _access(operand, rows, columns, alignment)
        return Matrix(view.operand.pointer(start, access.vector_width), access)

    out, source = matrix(OUT, move.out, *move.copy_offsets), matrix(SOURCE, move.source)
    copy = Move2d(move, rows, columns, transposes, out, source)
    if move.addend is None:
        return copy
    if any(axis.strides[ADDEND] for axis in columns):
        return copy._replace(addend=matrix(ADDEND, move.addend))
    return copy._replace(row_bias=move.addend.operand.pointer(move.addend.start + starts[ADDEND]))


def split_2d(move: Move) -> Iterator[Move2d]:
    """The move as matrices: one, unless its offsets exceed 32 bits."""
    views = [view for view in (move.out, move.source, move.addend) if view]
    strides = zip(*(view.strides for view in views), strict=True)
    axes = [Axis(*axis) for axis in zip(move.out.shape, strides, strict=True)]
    axes.sort(key=lambda axis: -axis.strides[OUT])
    for starts, part in indexing.split(axes, 1):
        yield _as_2d(move, starts, part)
