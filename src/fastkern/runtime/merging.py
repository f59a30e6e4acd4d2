"""Runs independent launches of one CUDA C++ kernel as a single grid.

Each part keeps its own arguments, and its blocks count from 0. The kernel needs no change if it
calls `block_index` and `block_count` only where its arguments are in scope as `a`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fastkern.runtime.cuda_source import translation_unit
from fastkern.runtime.plan import Launch


def merge(parts: Sequence[Launch]) -> Launch:
    """The parts must compile to the same code, and none may write what another uses."""
    if len(parts) == 1:
        return parts[0]
    if (kinds := len({translation_unit(part, 0) for part in parts})) > 1:
        raise ValueError(f"parts must all compile to the same kernel, got {kinds} kernels")
    arguments: dict[str, object] = {}
    first = 0
    for i, part in enumerate(parts):
        own = part.arguments | {"first_block": first, "block_total": part.grid[0]}
        arguments |= {f"{name}[{i}]": value for name, value in own.items()}
        first += part.grid[0]
    grid = first, 1, 1
    return replace(parts[0], grid=grid, arguments=arguments, min_blocks=None, parts=tuple(parts))


def cut_to(launch: Launch, resident_blocks: int) -> Launch:
    """Applies the parts' `min_blocks`: they share the GPU in proportion to their grids."""
    parts = launch.parts
    blocks = [part.min_blocks or part.grid[0] for part in parts]
    for _ in range((resident_blocks - sum(blocks)) // launch.cluster):
        busiest = min(range(len(parts)), key=lambda i: blocks[i] / parts[i].grid[0])
        if blocks[busiest] < parts[busiest].grid[0]:
            blocks[busiest] += launch.cluster
    return merge([replace(part, grid=(n, 1, 1)) for part, n in zip(parts, blocks, strict=True)])
