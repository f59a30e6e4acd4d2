"""Plans the kernels of a prefill's backward pass.

It needs only the prefill's inputs. Two short sequential kernels store the state and its gradient
between the chunks, and all others work on every chunk at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fastkern.mamba3.layer import PARAMETERS, BackwardInputs, State
from fastkern.mamba3.planning import hopper
from fastkern.mamba3.planning.arguments import (
    Config,
    aligned,
    launch,
    parameter_pointers,
    state_pointers,
)
from fastkern.mamba3.planning.chunks import (
    BLACKWELL,
    SCALARS,
    AngleStrides,
    Chunk,
    GradientParts,
    Scratch,
    Sequences,
    TermLayout,
    as_arguments,
    coefficient_buffers,
    coefficient_launches,
)
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer

_WARPS, _MAX_BLOCK_HEADS = 4, 16
_MAX_PASS_MEMORY = 6
"""The scratch memory of one pass, in multiples of `projected`'s. One head may need more."""
_SUM_ROWS, _SUM_COLUMNS, _MAX_SCALAR_HEADS = 128, 32, 16


@dataclass(frozen=True)
class Tiling(Chunk):
    pairs: int
    """How many rotary pairs a program holds at once."""
    parts: int
    """How many such sets of pairs there are."""
    pass_heads: int
    """The heads take turns in passes of this many, which share the largest buffers."""
    block_heads: int
    """How many heads one program sums the gradients of B and C over."""
    stages: int
    """Of the pipelined loops, but for those of the two fields that follow."""
    scan_stages: int
    part_stages: int
    """Of the loops over `parts`."""


def product_dtype(dtype: torch.dtype) -> torch.dtype:
    """States outgrow fp16's range, and gradients fall below it."""
    return dtype if dtype == torch.bfloat16 else torch.float32


def _largest_divisor(number: int, limit: int) -> int:
    return max(each for each in range(1, max(min(limit, number), 1) + 1) if number % each == 0)


def _pass_buffers(config: Config, rows: int) -> dict[str, int]:
    """The elements that each takes for one head's chunk."""
    state = config.head_block * 2 * config.pair_block
    return {
        "states": state,
        "d_states": state,
        "d_out": rows * config.head_block,
        "scores": rows**2,
    }


def tiling(gpu: Gpu, config: Config, dtype: torch.dtype) -> Tiling:
    """Sized so that the usual layers spill no registers."""
    itemsize = product_dtype(dtype).itemsize
    rows, pairs = 32, 16
    if itemsize == 2 and config.head_block <= 64:
        # Only Hopper's products take their operands straight from shared memory.
        if gpu.arch == 90:
            rows, pairs = 64, min(config.pair_block, 32)
        elif gpu.arch < BLACKWELL and not config.is_mimo:
            rows = 64
    if gpu.arch >= BLACKWELL and (itemsize == 4 or config.is_mimo):
        rows = 16
    tokens = rows // config.rank_block
    head_bytes = itemsize * sum(_pass_buffers(config, rows).values())
    allowed_bytes = _MAX_PASS_MEMORY * tokens * config.width * dtype.itemsize
    pass_heads = _largest_divisor(config.heads, allowed_bytes // head_bytes)
    sharing = math.gcd(pass_heads, config.heads // config.groups)
    # No loop is pipelined on Blackwell, for the reason that `prefill.chunking` gives.
    stages, scan_stages = (1, 1) if gpu.arch >= BLACKWELL else (2, 3)
    # Pipelined on Hopper, a loop that only adds products overwrites an operand's registers while
    # its last product may still read them: github.com/triton-lang/triton/issues/9433.
    has_async_products = gpu.arch == 90 and rows == 64
    return Tiling(
        rows=rows,
        tokens=tokens,
        pairs=pairs,
        parts=config.pair_block // pairs,
        pass_heads=pass_heads,
        block_heads=_largest_divisor(sharing, _MAX_BLOCK_HEADS),
        stages=stages,
        scan_stages=scan_stages,
        part_stages=1 if has_async_products or (config.is_mimo and config.normalizes) else stages,
    )


def _term_buffers(
    memory: Scratch, config: Config, batch: Sequences, parts: GradientParts
) -> dict[str, Pointer]:
    """What `_last_launches` read, whichever kernels take the chunks."""
    chunk, terms, heads = parts.chunk, parts.terms, batch.sequences * config.heads
    jobs = batch.slots(chunk.tokens) * config.heads
    keys = jobs // parts.block_heads * chunk.rows * 2 * config.pair_block
    row_terms = jobs * chunk.tokens * terms.ranks
    counts = {
        **dict.fromkeys(("d_B", "d_C"), keys),
        **dict.fromkeys(("d_log_query", "d_log_key"), terms.parts * row_terms),
        "d_log_own": row_terms,
        "d_delta": jobs * chunk.tokens,
        "d_end_angle": heads * config.angles,
        "d_cached_share": heads,
        # `turns_kernel` writes it, and nothing reads it.
        "new_angle": heads * config.angles,
    }
    return {name: memory.take(count) for name, count in counts.items()}


def _chunk_buffers(
    memory: Scratch, config: Config, tiles: Tiling, batch: Sequences, dtype: torch.dtype
) -> dict[str, Pointer]:
    slots = batch.slots(tiles.tokens)
    jobs = slots * config.heads
    angles = jobs * tiles.tokens * config.angle_block
    operands = dict.fromkeys(("B", "C"), slots * config.groups * tiles.rows * 2 * config.pair_block)
    for name, count in _pass_buffers(config, tiles.rows).items():
        operands[name] = slots * tiles.pass_heads * count
    sums = {
        **dict.fromkeys(("d_kept", "d_added"), jobs * 2 * config.pair_block),
        **dict.fromkeys(("d_query_angles", "d_key_angles"), angles),
    }
    integers = {"is_used": slots, "angles": angles}
    return {
        **{name: memory.take(count, product_dtype(dtype)) for name, count in operands.items()},
        **{name: memory.take(count) for name, count in sums.items()},
        **{name: memory.take(count, torch.int32) for name, count in integers.items()},
        **coefficient_buffers(memory, config, jobs, tiles.tokens),
    }


def _one_pass(
    config: Config, tiles: Tiling, batch: Sequences, values: dict[str, Any]
) -> list[Launch]:
    from fastkern.mamba3.kernels.backward.gate import gate_backward_kernel
    from fastkern.mamba3.kernels.backward.keys import keys_backward_kernel, queries_backward_kernel
    from fastkern.mamba3.kernels.backward.states import states_backward_kernel, states_kernel
    from fastkern.mamba3.kernels.backward.values import values_backward_kernel

    jobs = batch.slots(tiles.tokens) * tiles.pass_heads
    scans = batch.sequences * tiles.pass_heads * tiles.parts
    blocks = jobs // tiles.block_heads * tiles.parts
    return [
        launch(states_kernel, scans, _WARPS, values),
        launch(gate_backward_kernel, jobs, _WARPS, values),
        launch(states_backward_kernel, scans, _WARPS, values),
        launch(values_backward_kernel, jobs, _WARPS, values),
        launch(queries_backward_kernel, blocks, _WARPS, values),
        launch(keys_backward_kernel, blocks, _WARPS, values),
    ]


def _chunk_launches(config: Config, tiles: Tiling, values: dict[str, Any]) -> list[Launch]:
    from fastkern.mamba3.kernels.backward import coefficients, norms

    batch, strides = values["batch"], (tiles.tokens * config.angle_block, config.angle_block)
    slots = batch.slots(tiles.tokens)
    values = values | {"ROWS": tiles.rows, "ANGLE_STRIDES": AngleStrides(*strides)}
    launches = coefficient_launches(config, slots * config.heads, tiles.tokens, values)
    launches.append(launch(norms.norms_kernel, slots * config.groups, 8, values))
    for first_head in range(0, config.heads, tiles.pass_heads):
        launches += _one_pass(config, tiles, batch, values | {"first_head": first_head})
    return [*launches, launch(coefficients.angles_backward_kernel, slots, 4, values)]


def _last_launches(config: Config, parts: GradientParts, values: dict[str, Any]) -> list[Launch]:
    from fastkern.mamba3.kernels.backward import cache, coefficients, norms

    batch, tokens = values["batch"], parts.chunk.tokens
    slots, heads = batch.slots(tokens), math.gcd(config.heads, _MAX_SCALAR_HEADS)
    values = values | {
        "blocks": config.heads // config.groups // parts.block_heads,
        "HEADS": heads,
        "TERMS": parts.terms,
    }
    warps = min(max(tokens * heads // 128, 1), 8)
    of_cache = launch(cache.cache_backward_kernel, batch.sequences * config.heads, 8, values)
    return [
        *[of_cache] * values["has_state"],
        launch(norms.norms_backward_kernel, slots * config.groups, 8, values),
        launch(coefficients.scalars_backward_kernel, slots * config.heads // heads, warps, values),
    ]


class Parts(NamedTuple):
    """Of a parameter's gradient, a row each."""

    total_ptr: Pointer
    parts_ptr: Pointer
    columns: int
    rows: int
    slot_rows: int
    """This many rows come first, and belong to slots."""
    rows_per_slot: int


def _parameter_parts(
    memory: Scratch,
    config: Config,
    batch: Sequences,
    parts: GradientParts,
    totals: Mapping[str, Operand],
    has_state: bool,
) -> dict[str, Parts]:
    slots, found = batch.slots(parts.chunk.tokens), {}
    for name, total in totals.items():
        rows_per_slot = config.groups if name in ("B_norm", "C_norm") else 1
        slot_rows = 0 if name in parts.rows else slots * rows_per_slot
        # A given cache's update adds a part for each sequence.
        cache_rows = batch.sequences if name == "mimo_x" and has_state else 0
        rows, columns = slot_rows + parts.rows.get(name, 0) + cache_rows, math.prod(total.shape)
        pointers = total.pointer(), memory.take(rows * columns)
        found[name] = Parts(*pointers, columns, rows, slot_rows, rows_per_slot)
    return found


def _sum(matrices: tuple[Parts, ...], values: dict[str, Any]) -> Launch:
    from fastkern.mamba3.kernels.backward.sums import sum_kernel

    blocks = sum(cdiv(each.columns, _SUM_COLUMNS) for each in matrices)
    own = {"matrices": matrices, "ROWS": _SUM_ROWS, "COLUMNS": _SUM_COLUMNS}
    return launch(sum_kernel, blocks, 8, values | own)


def _given_pointers(
    out: Mapping[str, Operand], inputs: BackwardInputs[Operand]
) -> dict[str, Pointer | None]:
    (d_y, *d_new), (layer, projected, _, state) = inputs
    pointers = parameter_pointers(layer) | {"d_y": aligned(d_y)}
    pointers |= {"projected": aligned(projected), "d_projected": aligned(out["projected"])}
    pointers |= {f"d_new_{name}": each for name, each in state_pointers(State(*d_new)).items()}
    if state is None:
        absent = ("ssm", "k", "v", "d_angle", "d_ssm", "d_k", "d_v", "d_cached_share")
        # The angle is not read.
        return pointers | dict.fromkeys(absent) | {"angle": pointers["d_new_angle"]}
    gradients = {f"d_{name}": aligned(out[name]) for name in State._fields}
    return pointers | state_pointers(state) | gradients


def backward(
    gpu: Gpu,
    out: Mapping[str, Operand],
    inputs: BackwardInputs[Operand],
    saved: Operand | None = None,
) -> Plan:
    """`out` has the gradients by the names of their inputs. `saved` is `hopper.prefill`'s."""
    layer, projected, offsets, state = inputs.prefill
    config, memory = Config.of(layer), Scratch()
    batch, tiles = Sequences.of(projected, offsets, memory), tiling(gpu, config, projected.dtype)
    is_hopper = hopper.applies(gpu, layer, projected, inputs.gradients.y, out["projected"])
    if saved is not None and saved.misalignment:
        saved = None
    pointers: dict[str, Pointer | None] = dict.fromkeys(f"partial_{name}" for name in PARAMETERS)
    if is_hopper:
        parts = hopper.gradient_parts(gpu, config, batch)
        pointers |= hopper.backward_buffers(memory, config, batch, parts, saved)
    else:
        terms = TermLayout(SCALARS, tiles.parts, config.rank_block)
        parts = GradientParts(tiles, terms, tiles.block_heads, {})
        pointers |= _chunk_buffers(memory, config, tiles, batch, projected.dtype)
    pointers |= _term_buffers(memory, config, batch, parts) | _given_pointers(out, inputs)

    totals = {name: out[name] for name in PARAMETERS if getattr(layer, name) is not None}
    sums = _parameter_parts(memory, config, batch, parts, totals, state is not None)
    pointers |= {f"partial_{name}": each.parts_ptr for name, each in sums.items()}
    values = as_arguments(pointers) | {
        "A_floor": layer.A_floor,
        "batch": batch,
        "has_state": int(state is not None),
        "first_cache_row": sums["mimo_x"].rows - batch.sequences if config.is_mimo else 0,
        "CONFIG": config,
        "TILING": parts.chunk,
        "ARCH": gpu.arch,
    }
    if not batch.sequences:
        # An empty batch still has the parameters' gradients, which are zero.
        launches = []
    elif is_hopper:
        launches = hopper.chunk_launches(gpu, config, parts, values, saved is not None)
        launches += _last_launches(config, parts, values)
        launches += [] if state is None else [hopper.first_angle_launch(config, values)]
    else:
        launches = _chunk_launches(config, tiles, values) + _last_launches(config, parts, values)
    return Plan([*launches, _sum(tuple(sums.values()), values)], [], memory.bytes)
