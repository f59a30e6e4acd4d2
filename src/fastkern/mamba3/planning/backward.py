"""Plans the kernels of a prefill's backward pass.

It needs only the prefill's inputs. Two short sequential kernels store the state and its gradient
between the chunks, and all others work on every chunk at once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from fastkern.mamba3.layer import PARAMETERS, BackwardInputs, State
from fastkern.mamba3.planning.arguments import (
    Config,
    aligned,
    launch,
    parameter_pointers,
    state_pointers,
)
from fastkern.mamba3.planning.chunks import (
    BLACKWELL,
    AngleStrides,
    Scratch,
    Sequences,
    as_arguments,
    coefficient_buffers,
    coefficient_launches,
)
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer

_WARPS, _MAX_BLOCK_HEADS = 4, 16
_MAX_PASS_MEMORY = 6
"""The scratch memory of one pass, in multiples of `projected`'s. One head may need more."""
_SUM_ROWS, _SUM_COLUMNS = 128, 32


@dataclass(frozen=True)
class Tiling:
    rows: int
    """Of a chunk: tokens times ranks."""
    tokens: int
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


def _buffers(
    memory: Scratch, config: Config, tiles: Tiling, batch: Sequences, dtype: torch.dtype
) -> dict[str, Pointer]:
    slots, heads = batch.slots(tiles.tokens), batch.sequences * config.heads
    jobs, key_count = slots * config.heads, tiles.rows * 2 * config.pair_block
    angles = jobs * tiles.tokens * config.angle_block
    row_terms = jobs * tiles.rows
    operands = dict.fromkeys(("B", "C"), slots * config.groups * key_count)
    for name, count in _pass_buffers(config, tiles.rows).items():
        operands[name] = slots * tiles.pass_heads * count
    sums = {
        **dict.fromkeys(("d_B", "d_C"), jobs // tiles.block_heads * key_count),
        **dict.fromkeys(("d_log_query", "d_log_key"), tiles.parts * row_terms),
        **dict.fromkeys(("d_kept", "d_added"), jobs * 2 * config.pair_block),
        "d_log_own": row_terms,
        "d_delta": jobs * tiles.tokens,
        **dict.fromkeys(("d_query_angles", "d_key_angles"), angles),
        "d_end_angle": heads * config.angles,
        "d_cached_share": heads,
    }
    integers = {"is_used": slots, "angles": angles}
    return {
        **{name: memory.take(count, product_dtype(dtype)) for name, count in operands.items()},
        **{name: memory.take(count) for name, count in sums.items()},
        **{name: memory.take(count, torch.int32) for name, count in integers.items()},
        **coefficient_buffers(memory, config, jobs, tiles.tokens),
        # `turns_kernel` writes it, and nothing reads it.
        "new_angle": memory.take(heads * config.angles),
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


def _rows_per_slot(config: Config, parameter: str) -> int:
    """Of the parts of a parameter's gradient."""
    return config.groups if parameter in ("B_norm", "C_norm") else 1


def _sum(name: str, total: Operand, slots: int, values: dict[str, Any]) -> Launch:
    from fastkern.mamba3.kernels.backward.sums import sum_kernel

    columns, rows_per_slot = math.prod(total.shape), _rows_per_slot(values["CONFIG"], name)
    own = {
        "total_ptr": total.pointer(),
        "parts_ptr": values[f"partial_{name}_ptr"],
        "rows": slots * rows_per_slot,
        "rows_per_slot": rows_per_slot,
        "columns": columns,
        "ROWS": _SUM_ROWS,
        "COLUMNS": _SUM_COLUMNS,
    }
    return launch(sum_kernel, cdiv(columns, _SUM_COLUMNS), 8, values | own)


def backward(gpu: Gpu, out: Mapping[str, Operand], inputs: BackwardInputs[Operand]) -> Plan:
    """`out` has the gradients by the names of their inputs."""
    from fastkern.mamba3.kernels.backward import cache, coefficients, norms

    (d_y, *d_new), (layer, projected, offsets, state) = inputs
    config, memory = Config.of(layer), Scratch()
    tiles, batch = tiling(gpu, config, projected.dtype), Sequences.of(projected, offsets, memory)
    slots = batch.slots(tiles.tokens)
    jobs, groups = slots * config.heads, slots * config.groups

    pointers = parameter_pointers(layer) | _buffers(memory, config, tiles, batch, projected.dtype)
    pointers |= {"projected": aligned(projected), "d_projected": aligned(out["projected"])}
    pointers |= {f"d_new_{name}": each for name, each in state_pointers(State(*d_new)).items()}
    pointers["d_y"] = aligned(d_y)
    if state is None:
        pointers |= dict.fromkeys(("ssm", "k", "v", "d_angle", "d_ssm", "d_cached_share"))
        # It is not read.
        pointers["angle"] = pointers["new_angle"]
    else:
        pointers |= state_pointers(state)
        pointers |= {f"d_{name}": aligned(out[name]) for name in State._fields}
    parameters = [name for name in PARAMETERS if getattr(layer, name) is not None]
    pointers |= dict.fromkeys(f"partial_{name}" for name in PARAMETERS)
    for name in parameters:
        count = slots * _rows_per_slot(config, name) * math.prod(out[name].shape)
        pointers[f"partial_{name}"] = memory.take(count)

    values = as_arguments(pointers) | {
        "A_floor": layer.A_floor,
        "batch": batch,
        "has_state": int(state is not None),
        "CONFIG": config,
        "TILING": tiles,
        "ROWS": tiles.rows,
        "ANGLE_STRIDES": AngleStrides(tiles.tokens * config.angle_block, config.angle_block),
        "ARCH": gpu.arch,
    }
    launches = coefficient_launches(config, jobs, tiles.tokens, values)
    launches.append(launch(norms.norms_kernel, groups, 8, values))
    for first_head in range(0, config.heads, tiles.pass_heads):
        launches += _one_pass(config, tiles, batch, values | {"first_head": first_head})
    if state is not None:
        heads = batch.sequences * config.heads
        launches.append(launch(cache.cache_backward_kernel, heads, 8, values))
    launches += [
        launch(norms.norms_backward_kernel, groups, 8, values),
        launch(coefficients.angles_backward_kernel, slots, 4, values),
        launch(coefficients.scalars_backward_kernel, jobs, 1, values),
    ]
    sums = [_sum(name, out[name], slots, values) for name in parameters]
    # An empty batch still has the parameters' gradients, which are zero.
    return Plan(launches + sums if slots else sums, [], memory.bytes)
