"""A move between strided views, and how wide the accesses to each of them can be."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fastkern.runtime import indexing
from fastkern.runtime.indexing import Axis
from fastkern.runtime.plan import Operand, Pointer

LONG_ROW = 512
OUT, SOURCE = 0, 1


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
        steps = [self.strides[axis] * math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
        return self._replace(
            shape=(*self.shape[:axis], *sizes, *self.shape[axis + 1 :]),
            strides=(*self.strides[:axis], *steps, *self.strides[axis + 1 :]),
        )

    def narrow(self, axis: int, first: int, count: int) -> View:
        shape = (*self.shape[:axis], count, *self.shape[axis + 1 :])
        return self._replace(shape=shape, start=self.start + first * self.strides[axis])


class Move(NamedTuple):
    """`out = source`, for views of one shape, with an optional epilogue."""

    out: View
    source: View
    addend: View | None = None
    factor: float | None = None
    """Multiplies by this and rounds to fp8."""
    copies: tuple[int, ...] = ()
    """Each element is also stored this far from its place in `out`."""


class Access(NamedTuple):
    """How a tile reaches one operand. The kernel reads these fields by position."""

    along_rows: int
    """Elements per access."""
    along_columns: int
    varies: bool
    """Along the columns. A bias does not."""
    densest: int
    """The side that the lanes run along: 0 for the rows, 1 for the columns."""
    is_plain: bool
    """On that side, an index is its own offset."""

    @property
    def run(self) -> int:
        return self.along_rows * self.along_columns


class Piece(NamedTuple):
    """As much of a move as 32-bit offsets reach."""

    move: Move
    sides: tuple[list[Axis], list[Axis]]
    transposes: bool
    accesses: list[Access]
    pointers: list[Pointer]

    @property
    def addend(self) -> Pointer | None:
        return self.pointers[-1] if self.move.addend else None


def _sides(axes: list[Axis]) -> tuple[list[Axis], list[Axis], bool]:
    """Divides axes in the output's order into rows and columns, and says if they transpose.

    The output is densest along the columns. If the source is densest along another axis, the
    rows end with that one, and the kernel transposes.
    """
    densest = min(range(len(axes)), key=lambda i: (axes[i].strides[SOURCE] or math.inf, -i))
    transposes = densest < len(axes) - 1
    if transposes:
        cut = densest + 1
    else:
        # Short rows would leave lanes idle, so they are walked as one long row.
        cut = len(axes) - 1 if axes[-1].size >= LONG_ROW else 0
    single = Axis(1, (0,) * len(axes[0].strides))
    return axes[:cut] or [single], axes[cut:], transposes


def _run(operand: int, side: list[Axis], other: list[Axis], divisor: int) -> int:
    """How many of the operand's elements one access along `side` can take."""
    *outer, inner = side
    if inner.strides[operand] != 1:
        return 1
    return math.gcd(inner.size, divisor, *(axis.strides[operand] for axis in (*outer, *other)))


def _access(operand: int, rows: list[Axis], columns: list[Axis], divisor: int) -> Access:
    along_columns = _run(operand, columns, rows, divisor)
    along_rows = _run(operand, rows, columns, divisor) if along_columns == 1 else 1
    down, across = (side[-1].strides[operand] or math.inf for side in (rows, columns))
    densest = 0 if along_rows > 1 else int(along_columns > 1 or across <= down)
    is_plain = [axis.strides[operand] for axis in (rows, columns)[densest]] == [1]
    varies = operand <= SOURCE or any(axis.strides[operand] for axis in columns)
    return Access(along_rows, along_columns, varies, densest, is_plain)


def pieces_of(move: Move) -> Iterator[Piece]:
    views = [view for view in (move.out, move.source, move.addend) if view]
    strides = zip(*(view.strides for view in views), strict=True)
    axes = [Axis(size, steps) for size, steps in zip(move.out.shape, strides, strict=True)]
    axes.sort(key=lambda axis: -axis.strides[OUT])
    for starts, piece in indexing.split(axes, 1):
        rows, columns, transposes = _sides(indexing.merge(piece) or piece[:1])
        accesses, pointers = [], []
        for operand, (view, start) in enumerate(zip(views, starts, strict=True)):
            alignment = view.operand.alignment(view.start + start)
            divisor = math.gcd(alignment, *(move.copies if operand == OUT else ()))
            accesses.append(_access(operand, rows, columns, divisor))
            pointers.append(view.operand.pointer(view.start + start, accesses[-1].run))
        yield Piece(move, (rows, columns), transposes, accesses, pointers)
