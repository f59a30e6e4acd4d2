"""The codec's ops in plain PyTorch. Each computes in fp32 and rounds once."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from fastkern.codec.format import D_SUB, GROUP, padded_width, rotation_blocks
from fastkern.runtime import autocast
from fastkern.runtime.precision import upcast

_WEIGHTS_AT_ONCE = 2**20


def sum_entries(codebooks: Tensor, indices: Tensor) -> Tensor:
    """The vectors `(count, 8)` that indices `(stages, count)` stand for."""
    first, *others = map(F.embedding, indices.int(), upcast(codebooks))
    return sum(others, first)


def decode(codebooks: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
    groups = sum_entries(codebooks, indices).view(-1, GROUP)
    return (groups * upcast(scales).view(-1, 1)).flatten().to(scales.dtype)


def fwht(x: Tensor, scale: float) -> Tensor:
    values = upcast(x)
    for _ in range(x.shape[-1].bit_length() - 1):
        # Each step also rotates the index's bits by one, so all steps are alike.
        even, odd = values[..., 0::2], values[..., 1::2]
        values = torch.cat([even + odd, even - odd], -1)
    return (values * scale).to(x.dtype)


def _transform_blocks(x: Tensor) -> Tensor:
    whole = x.shape[-1] // GROUP
    first, *others = x.split([whole * GROUP, *rotation_blocks(x.shape[-1])[whole:]], -1)
    first = fwht(first.unflatten(-1, (whole, GROUP)), GROUP**-0.5).flatten(-2)
    return torch.cat([first, *(fwht(block, block.shape[-1] ** -0.5) for block in others)], -1)


def rotate(x: Tensor, signs: Tensor) -> Tensor:
    """A layer's orthogonal map of the last axis: flip signs, pad with zeros, transform blocks."""
    signed = upcast(torch.where(signs < 0, -x, x))
    return _transform_blocks(F.pad(signed, (0, padded_width(len(signs)) - len(signs))))


def rotate_back(rotated: Tensor, signs: Tensor) -> Tensor:
    values = _transform_blocks(rotated)[..., : len(signs)]
    return torch.where(signs < 0, -values, values)


def _rotated_rows(
    codebooks: Tensor, indices: Tensor, scales: Tensor, width: int, start: int, count: int
) -> Tensor:
    first, end = start * width // D_SUB, (start + count) * width // D_SUB
    groups = torch.arange(first, end, device=scales.device) // (GROUP // D_SUB)
    vectors = sum_entries(codebooks, indices[:, first:end]) * upcast(scales[groups])
    return vectors.view(count, width)


def _row_ranges(rows: int, width: int) -> list[tuple[int, int]]:
    chunk = max(_WEIGHTS_AT_ONCE // width, 1)
    return [(start, min(chunk, rows - start)) for start in range(0, rows, chunk)]


def dequantize(
    codebooks: Tensor,
    indices: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    signs: Tensor,
    like: Tensor,
    first_row: int = 0,
    rows: int | None = None,
) -> Tensor:
    width, largest = padded_width(len(signs)), torch.finfo(like.dtype).max
    weight = like.new_empty(len(row_scales) if rows is None else rows, len(signs))
    for start, count in _row_ranges(len(weight), width):
        first = first_row + start
        found = rotate_back(_rotated_rows(codebooks, indices, scales, width, first, count), signs)
        found = found * row_scales[first : first + count, None]
        weight[start : start + count] = found.clamp(-largest, largest)
    return weight


def packed_linear(
    x: Tensor,
    codebooks: Tensor,
    indices: Tensor,
    scales: Tensor,
    row_scales: Tensor,
    signs: Tensor,
    bias: Tensor | None,
) -> Tensor:
    rotated, width = rotate(x, signs), padded_width(len(signs))
    with autocast.suspended(x.device):
        parts = [
            F.linear(rotated, _rotated_rows(codebooks, indices, scales, width, *rows))
            for rows in _row_ranges(len(row_scales), width)
        ]
    result = torch.cat(parts, -1) * row_scales
    return (result if bias is None else result + bias).to(x.dtype)
