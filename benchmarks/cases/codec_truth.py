"""The codec's definitions in float64, written from the format and not from fastkern's code."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

GROUP = 2048
GRID_LIMITS = (48, 36, 24, 19)
"""The largest entry of each stage on the byte grid, in sixteenths."""
PRODUCT_NOISE = 2e-3
"""Of a value's typical size. The kernels round the rotated input and one more term to 11 bits."""


def sylvester(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float64, device=device)
    while len(matrix) < width:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix


def hadamard(x: Tensor) -> Tensor:
    """Orthonormal. The Kronecker product of two small matrices stands for the large one."""
    width = x.shape[-1]
    inner = min(width, 128)
    grid = x.double().unflatten(-1, (width // inner, inner))
    result = sylvester(width // inner, x.device) @ grid @ sylvester(inner, x.device)
    return result.flatten(-2) / width**0.5


def decode(codebooks: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
    total = sum(book.double()[row.long()] for book, row in zip(codebooks, indices, strict=True))
    return (total.view(-1, GROUP) * scales.double().view(-1, 1)).flatten()


def weight(
    codebooks: Tensor, indices: Tensor, scales: Tensor, row_scales: Tensor, signs: Tensor
) -> Tensor:
    rows, columns = len(row_scales), len(signs)
    width = columns + -columns % 32
    rest = decode(codebooks, indices, scales)[: rows * width].view(rows, width)
    blocks = []
    while rest.shape[1]:
        size = min(GROUP, 1 << rest.shape[1].bit_length() - 1)
        blocks.append(hadamard(rest[:, :size]))
        rest = rest[:, size:]
    return torch.cat(blocks, 1)[:, :columns] * signs * row_scales[:, None]


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The result, and the size that each value would typically have without its bias."""
    wide = x.double()
    sizes = wide.norm(dim=-1, keepdim=True) * weight.norm(dim=-1) / x.shape[-1] ** 0.5
    return F.linear(wide, weight, None if bias is None else bias.double()), sizes


def random_packed(
    rows: int, columns: int, stages: int, generator: torch.Generator
) -> tuple[Tensor, ...]:
    """A weight of about unit size that uses every entry and scales of both signs."""
    options = {"generator": generator, "device": generator.device}
    groups = -(-rows * (columns + -columns % 32) // GROUP)
    sizes = 0.5 ** torch.arange(stages, device=generator.device)[:, None, None]

    def flips(*shape: int) -> Tensor:
        return 2 * torch.randint(2, shape, dtype=torch.int8, **options) - 1

    return (
        (torch.randn(stages, 256, 8, **options) * sizes).half(),
        torch.randint(256, (stages, groups * GROUP // 8), dtype=torch.uint8, **options),
        ((0.5 + torch.rand(groups, 1, **options)) * flips(groups, 1)).half(),
        0.5 + torch.rand(rows, **options),
        flips(columns),
    )


def on_grid(packed: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The weight with its entries rounded to the byte grid, and every group's scale 1."""
    codebooks, indices, scales, *others = packed
    limits = codebooks.new_tensor(GRID_LIMITS[: len(codebooks)]).view(-1, 1, 1)
    rounded = (codebooks * 16).round().clamp(-limits, limits) / 16
    return rounded, indices, torch.ones_like(scales), *others
