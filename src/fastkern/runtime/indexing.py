"""Maps any strided index space onto kernels that count in 32 bits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

INDEX_LIMIT = 2**30
"""Half of int32's range, which leaves room for the lanes past the end of the last block."""

Walk = tuple[tuple[tuple[int, int, int], ...], tuple[tuple[int, ...], ...]]


class Axis(NamedTuple):
    size: int
    strides: tuple[int, ...]
    """One per operand."""


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


divide_up = cdiv
"""The released name."""


def next_power_of_2(count: int) -> int:
    return 1 << (count - 1).bit_length()


def merge(axes: Sequence[Axis]) -> list[Axis]:
    """The same walk over the fewest axes. Axes run from outermost to innermost."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.size == 1:
            continue
        if merged and merged[-1].strides == tuple(axis.size * stride for stride in axis.strides):
            merged[-1] = Axis(merged[-1].size * axis.size, axis.strides)
        else:
            merged.append(axis)
    return merged


def leading_axes(shape: Sequence[int], *strides: Sequence[int]) -> list[Axis]:
    """The merged axes before the last. One always remains, so that one row compiles like many."""
    axes = [Axis(size, tuple(own)) for size, *own in zip(shape, *strides, strict=True)][:-1]
    return merge(axes) or axes[-1:] or [Axis(1, (0,) * len(strides))]


def axis_arguments(axes: Sequence[Axis], *operands: str) -> dict[str, tuple[int, ...]]:
    """`sizes` and each operand's `<name>_strides`, as `locate` in `device.cuh` takes them."""
    strides = zip(*(axis.strides for axis in axes), strict=True)
    named = {f"{name}_strides": own for name, own in zip(operands, strides, strict=True)}
    return {"sizes": tuple(axis.size for axis in axes), **named}


def split(axes: Sequence[Axis], unit: int) -> Iterator[tuple[tuple[int, ...], list[Axis]]]:
    """Cuts the space into pieces whose counts and offsets stay below `INDEX_LIMIT`.

    The axes count runs of `unit` elements. Yields each piece's first element in every operand,
    and its axes.
    """
    idle = tuple(0 for _ in axes[0].strides)
    # The stride of an axis of one is never used, and may be too large to pass.
    axes = [Axis(1, idle) if axis.size == 1 else axis for axis in axes]
    reaches = [(axis.size - 1) * max(1, *axis.strides) for axis in axes]
    if max(sum(reaches) + 1, math.prod(axis.size for axis in axes)) * unit <= INDEX_LIMIT:
        yield idle, axes
        return
    longest = reaches.index(max(reaches))
    size, strides = axes[longest]
    for start, count in ((0, size // 2), (size // 2, size - size // 2)):
        half = [*axes[:longest], Axis(count, strides), *axes[longest + 1 :]]
        for offsets, piece in split(half, unit):
            moved = zip(offsets, strides, strict=True)
            yield tuple(offset + start * stride * unit for offset, stride in moved), piece


def walk(axes: Sequence[Axis]) -> Walk:
    """The axes as `device_functions.locate` takes them."""
    inside_out = axes[::-1]
    dividers = tuple(divider(axis.size) for axis in inside_out[:-1])
    return dividers, tuple(zip(*(axis.strides for axis in inside_out), strict=True))


def divider(size: int) -> tuple[int, int, int]:
    """The int32s with which `device_functions.divide` divides by `size` in two instructions.

    This is Granlund and Montgomery's division by an invariant integer.
    """
    shift = (size - 1).bit_length()
    multiplier = 2**32 * (2**shift - size) // size + 1
    return size, multiplier - 2**32 * (multiplier >= 2**31), shift
