"""Plans the CUDA C++ kernels that take the usual layer's prefill and backward pass on Hopper."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fastkern.mamba3.layer import Layer, PrefillInputs, PrefillOutputs, Sizes, State
from fastkern.mamba3.planning.arguments import (
    Config,
    launch,
    parameter_pointers,
    state_pointers,
)
from fastkern.mamba3.planning.chunks import (
    Chunk,
    GradientParts,
    Scratch,
    Sequences,
    TermLayout,
    as_arguments,
)
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer, scratch

_KERNELS = Path(__file__).parents[1] / "kernels" / "hopper"
_ROWS, _SCALARS, _TERMS_HEADS = 64, 7, 8
_TILE_BYTES, _TOKEN_BYTES = 64 * 64 * 2, 64 * 2
_WARPS_AND_BLOCKS = {
    "chunk_terms": (4, 6),
    "chunk_scan": (4, 2),
    "chunk_states": (4, 3),
    "chunk_gradients": (8, 1),
}
"""A block's warps, and how many blocks a multiprocessor must have the registers for."""
_CHUNK_OVERHEAD = 1.5
"""Of a chunk in `chunk_gradients`, in the time of one head."""


def takes(gpu: Gpu, layer: Layer[Any], dtype: torch.dtype) -> bool:
    sizes = layer.sizes
    return (
        gpu.arch == 90
        and dtype == torch.bfloat16
        and (sizes.headdim, sizes.d_state, sizes.angles) == (64, 128, 32)
        and sizes.rank in (1, 2, 4)
        and sizes.heads % _TERMS_HEADS == 0
        and layer.norm is None
    )


def applies(gpu: Gpu, layer: Layer[Operand], *tokens: Operand) -> bool:
    """`tokens` are the operands that the kernels copy in whole vectors."""
    return takes(gpu, layer, tokens[0].dtype) and not any(each.misalignment for each in tokens)


def chunk(sizes: Sizes) -> Chunk:
    return Chunk(_ROWS, _ROWS // sizes.rank)


def _shared_bytes(name: str, config: Config) -> int:
    """At least the size of the kernel's `Shared`, which it checks."""
    tokens = chunk(config).tokens
    scalars, token_tile = 4 * _SCALARS * tokens, _TOKEN_BYTES * tokens
    return {
        "chunk_terms": 64 * 33 * 8,
        "chunk_scan": 9 * _TILE_BYTES + 2 * (2 * token_tile + scalars) + 1024 * config.rank,
        # More than it needs, to leave two blocks on an SM: a third slows SISO's last wave.
        "chunk_states": 100_000,
        "chunk_gradients": 20 * _TILE_BYTES + 2 * (3 * token_tile + scalars) + 192 * tokens + 2080,
    }[name]


def _launch(
    name: str, blocks: int, config: Config, batch: Sequences, arguments: Mapping[str, Any]
) -> Launch:
    warps, blocks_per_sm = _WARPS_AND_BLOCKS[name]
    sequences = {
        "offsets": batch.offsets_ptr,
        "offset_stride": batch.offset_stride,
        "sequences": batch.sequences,
        "length": batch.length,
    }
    constants = {field.upper(): value for field, value in vars(config).items()}
    return Launch(
        _KERNELS / f"{name}.cu",
        (blocks, 1, 1),
        warps,
        sequences | dict(arguments),
        constants | {"SCALARS": _SCALARS},
        _shared_bytes(name, config),
        min_blocks_per_sm=blocks_per_sm,
    )


def _term_buffers(memory: Scratch, config: Sizes, batch: Sequences) -> dict[str, Pointer]:
    tokens = chunk(config).tokens
    slots = batch.slots(tokens)
    jobs = slots * config.heads
    return {
        "normalized": memory.take(slots * config.groups * 2 * _ROWS * config.d_state, torch.half),
        "scalars": memory.take(jobs * _SCALARS * tokens),
        # Two to a word.
        "angles": memory.take(jobs * tokens * config.angles // 2, torch.int32),
        "turns": memory.take(jobs * config.angles, torch.int32),
        "starts": memory.take(jobs * config.angles, torch.int32),
        "is_used": memory.take(slots, torch.int32),
    }


def _saved_buffers(memory: Scratch, sizes: Sizes, batch: Sequences) -> dict[str, Pointer]:
    """What a backward pass needs from a walk forwards."""
    jobs, shapes = (
        batch.slots(chunk(sizes).tokens) * sizes.heads,
        sizes.cache_shapes(batch.sequences),
    )
    return _term_buffers(memory, sizes, batch) | {
        "states": memory.take(jobs * sizes.headdim * sizes.d_state, torch.bfloat16),
        "last_ssm": memory.take(math.prod(shapes.ssm)),
        "last_k": memory.take(math.prod(shapes.k), torch.bfloat16),
    }


def saved_bytes(inputs: PrefillInputs[Any]) -> int:
    (rows, length, _), offsets, memory = inputs.projected.shape, inputs.cu_seqlens, Scratch()
    is_packed, unused = offsets is not None, scratch(torch.int32)
    batch = Sequences(unused, is_packed, rows if offsets is None else offsets.shape[0] - 1, length)
    _saved_buffers(memory, inputs.layer.sizes, batch)
    return memory.bytes


def _pick(values: Mapping[str, Any], names: str) -> dict[str, Any]:
    return {name: values[name] for name in names.split()}


def _term_launches(
    gpu: Gpu, config: Config, batch: Sequences, values: Mapping[str, Any]
) -> list[Launch]:
    from fastkern.mamba3.kernels.coefficients import turns_kernel

    blocks = batch.slots(chunk(config).tokens) * (2 * config.groups + config.heads // _TERMS_HEADS)
    names = "normalized scalars angles turns is_used projected dt_bias B_norm C_norm A_floor"
    for_turns = as_arguments(_pick(values, "starts new_angle turns angle")) | {
        "batch": batch,
        "has_state": values["has_state"],
        "CONFIG": config,
        "ROWS": _ROWS,
        "ARCH": gpu.arch,
    }
    return [
        _launch("chunk_terms", blocks, config, batch, _pick(values, names)),
        launch(turns_kernel, batch.sequences * config.heads, 4, for_turns),
    ]


_CHUNK_INPUTS = "projected normalized scalars angles starts B_bias C_bias mimo_x mimo_z mimo_o"
_CACHES = "has_state ssm k v last_ssm last_k states dt_bias"


def prefill(
    gpu: Gpu,
    out: PrefillOutputs[Operand],
    inputs: PrefillInputs[Operand],
    saved: Operand | None = None,
) -> Plan:
    """It fills `saved`, if given, with the `saved_bytes` that `backward_buffers` takes."""
    is_usual = applies(gpu, inputs.layer, inputs.projected, out.y)
    if not is_usual or (saved is not None and inputs.layer.sizes.is_mimo):
        wanted = "aligned bf16 tokens of the usual SISO layer on Hopper"
        raise ValueError(
            f"projected must be {wanted}, got {inputs.projected.dtype} and {inputs.layer.sizes}"
        )
    config, memory = Config.of(inputs.layer), Scratch()
    batch, new = Sequences.of(inputs.projected, inputs.cu_seqlens, memory), State(*out[1:])
    if saved is None:
        # They are not written.
        unused = {
            "states": out.y.pointer(),
            "last_ssm": out.ssm.pointer(),
            "last_k": out.k.pointer(),
        }
        buffers = _term_buffers(memory, config, batch) | unused
    else:
        buffers = _saved_buffers(Scratch(saved.slot), config, batch)
    values = {
        **parameter_pointers(inputs.layer),
        **buffers,
        # Without a state, the new one lends its pointers. They are not read.
        **state_pointers(inputs.state or new),
        **{f"new_{name}": each for name, each in state_pointers(new).items()},
        "out": out.y.pointer(),
        "projected": inputs.projected.pointer(),
        "A_floor": inputs.layer.A_floor,
        "has_state": int(inputs.state is not None),
        "saves": int(saved is not None),
    }
    own = _pick(values, f"out new_ssm new_k new_v saves D {_CHUNK_INPUTS} {_CACHES}")
    scan = _launch("chunk_scan", batch.sequences * config.heads, config, batch, own)
    return Plan([*_term_launches(gpu, config, batch, values), scan], [], memory.bytes)


def _split(gpu: Gpu, config: Config, slots: int) -> tuple[int, int]:
    """The heads of a block of `chunk_gradients`, and how many blocks share those heads' chunks."""
    shared = config.heads // config.groups

    def rows(heads: int) -> int:
        return min(max(gpu.multiprocessors * heads // config.heads, 1), slots)

    def time(heads: int) -> float:
        waves = cdiv(rows(heads) * config.heads // heads, gpu.multiprocessors)
        return waves * cdiv(slots, max(rows(heads), 1)) * (heads + _CHUNK_OVERHEAD)

    heads = min((each for each in range(1, shared + 1) if shared % each == 0), key=time)
    return heads, rows(heads)


def gradient_parts(gpu: Gpu, config: Config, batch: Sequences) -> GradientParts:
    own = chunk(config)
    block_heads, rows = _split(gpu, config, batch.slots(own.tokens))
    summed = ("D", "B_bias", "C_bias", "mimo_x", "mimo_z", "mimo_o")
    terms = TermLayout(_SCALARS, parts=1, ranks=1)
    return GradientParts(own, terms, block_heads, dict.fromkeys(summed, rows))


def backward_buffers(
    memory: Scratch, config: Config, batch: Sequences, parts: GradientParts, saved: Operand | None
) -> dict[str, Pointer | None]:
    tokens = parts.chunk.tokens
    jobs = batch.slots(tokens) * config.heads
    return {
        **_saved_buffers(memory if saved is None else Scratch(saved.slot), config, batch),
        "d_states": memory.take(jobs * config.headdim * config.d_state, torch.bfloat16),
        "d_rates": memory.take(2 * jobs // parts.block_heads * tokens * config.angles),
        **dict.fromkeys(("d_kept", "d_added")),
    }


def _cache_angle(
    blocks: int, values: Mapping[str, Any], sign: int, names: Mapping[str, str]
) -> Launch:
    from fastkern.mamba3.kernels.backward.cache import cache_angle_kernel

    renamed = {f"{own}_ptr": values[f"{name}_ptr"] for own, name in names.items()}
    return launch(cache_angle_kernel, blocks, 4, {**values, **renamed, "sign": sign})


def chunk_launches(
    gpu: Gpu, config: Config, parts: GradientParts, values: Mapping[str, Any], is_saved: bool
) -> list[Launch]:
    """`values` are by the names of the Triton kernels' parameters."""
    from fastkern.mamba3.kernels.backward.coefficients import rates_backward_kernel

    batch = values["batch"]
    slots, heads = batch.slots(parts.chunk.tokens), batch.sequences * config.heads
    own = {name.removesuffix("_ptr"): value for name, value in values.items()}
    head_blocks, rows = config.heads // parts.block_heads, parts.rows["D"]
    own |= {
        "slots": slots,
        "rows": rows,
        "head_blocks": head_blocks,
        "block_heads": parts.block_heads,
    }
    if not own["has_state"]:
        # They are neither read nor written.
        own |= {
            "ssm": own["last_ssm"],
            "d_ssm": own["last_ssm"],
            "k": own["last_k"],
            "v": own["last_k"],
        }
    own["directions"] = directions = 1 if is_saved else 2
    for_states = _pick(own, f"directions d_states d_ssm d_new_ssm d_y {_CHUNK_INPUTS} {_CACHES}")
    for_gradients = _pick(
        own,
        "d_projected d_B d_C d_rates d_delta d_log_query d_log_key d_log_own d_y d_new_k d_new_v "
        f"d_end_angle states d_states D slots rows head_blocks block_heads {_CHUNK_INPUTS}",
    ) | {f"partial_{name}": own[f"partial_{name}"] for name in parts.rows}
    new = {"ssm": "last_ssm", "d_ssm": "d_new_ssm", "k": "last_k", "d_k": "d_new_k"}
    new |= {"given": "d_new_angle", "total": "d_end_angle"}
    return [
        *([] if is_saved else _term_launches(gpu, config, batch, own)),
        _launch("chunk_states", directions * heads, config, batch, for_states),
        _cache_angle(heads, values, 1, new),
        _launch("chunk_gradients", rows * head_blocks, config, batch, for_gradients),
        launch(rates_backward_kernel, slots, 4, {**values, "parts": 2 * head_blocks}),
    ]


def first_angle_launch(config: Config, values: Mapping[str, Any]) -> Launch:
    """For the gradient of a given cache's angle, once those of its state and keys are known."""
    blocks = values["batch"].sequences * config.heads
    return _cache_angle(blocks, values, -1, {"given": "d_end_angle", "total": "d_angle"})
