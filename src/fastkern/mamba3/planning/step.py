"""Plans the step's kernels."""

from __future__ import annotations

import math
from functools import partial
from pathlib import Path

import torch

from fastkern.mamba3.layer import Sizes, State, StepInputs
from fastkern.mamba3.planning.arguments import (
    Config,
    aligned,
    parameter_pointers,
    state_pointers,
)
from fastkern.mamba3.planning.projection import Matrix, projection
from fastkern.mamba3.planning.slots import slot_arguments
from fastkern.runtime.indexing import cdiv
from fastkern.runtime.plan import Gpu, Launch, Operand, Plan, Pointer, scratch

_KERNELS, _STEP_ROWS = Path(__file__).parents[1] / "kernels", 8


def streams(gpu: Gpu, batch: int, sizes: Sizes) -> bool:
    """Whether the batch's state would push the weights out of L2."""
    return 4 * batch * sizes.inner * sizes.d_state > gpu.l2_bytes / 2


def step_blocks(config: Config) -> int:
    """More blocks keep more of a streaming state in flight, but leave each fewer registers."""
    return 1 if config.headdim > 64 or config.d_state > 128 or config.rank > 4 else 3


def _takes_tensor_cores(config: Config, dtype: torch.dtype, state: State[Operand]) -> bool:
    """One rank has too little arithmetic to gain by them."""
    return (
        (config.headdim, config.d_state, config.normalizes) == (64, 128, False)
        and 2 <= config.rank <= 4
        and dtype == state.k.dtype == torch.bfloat16
        and state.ssm.alignment() == 4
    )


def _update(
    inputs: StepInputs[Operand],
    out: Pointer,
    projected: Pointer,
    token_stride: int,
    is_streaming: bool,
) -> Launch:
    config, ssm = Config.of(inputs.layer), inputs.state.ssm
    pairs, warps = max(config.pair_block // 32, 1), cdiv(config.headdim, _STEP_ROWS)
    neighbours = math.gcd(pairs, config.d_state // 2) * (1 if config.is_mimo else 2)
    follows_projection = inputs.in_weight is not None
    arguments = {
        "out": out,
        "projected": projected,
        **state_pointers(inputs.state),
        **parameter_pointers(inputs.layer),
        "token_stride": token_stride,
        "A_floor": inputs.layer.A_floor,
        "follows_projection": int(follows_projection),
        **slot_arguments(inputs.slots, inputs.padding_slot, inputs.state),
    }
    constants = {name.upper(): value for name, value in vars(config).items()} | {
        "Real": out.dtype,
        "PAIRS": pairs,
        "VECTOR_WIDTH": math.gcd(neighbours, ssm.alignment()),
        "STREAMS": is_streaming,
        "STREAMS_EARLY": is_streaming and follows_projection,
        "HAS_SLOTS": inputs.slots is not None,
    }
    grid = inputs.token.shape[0] * config.heads, 1, 1
    kernel, shared_bytes = "step.cu", 4 * config.rank * (3 * 64 * pairs + warps) + 32
    if _takes_tensor_cores(config, out.dtype, inputs.state):
        kernel, warps, shared_bytes = "tensor_step.cu", 4, 1104 * config.rank
    min_blocks_per_sm = step_blocks(config) if is_streaming else 1
    return Launch(
        _KERNELS / kernel,
        grid,
        warps,
        arguments,
        constants,
        shared_bytes,
        min_blocks_per_sm=min_blocks_per_sm,
    )


def step(gpu: Gpu, out: Operand, inputs: StepInputs[Operand]) -> Plan:
    token, sizes = inputs.token, inputs.layer.sizes
    batch, dtype = token.shape[0], token.dtype
    is_streaming = streams(gpu, batch, sizes)
    if inputs.in_weight is None or inputs.out_weight is None:
        update = partial(_update, inputs, out.pointer(), token.pointer(), token.strides[0])
        return Plan([update(is_streaming)], [update(not is_streaming)])

    mixed_offset = 16 * cdiv(batch * sizes.width * dtype.itemsize, 16)
    projected, mixed = scratch(dtype), scratch(dtype, mixed_offset)
    token_strides = Matrix(token.strides[0], token.strides[-1])
    update = partial(_update, inputs, mixed, projected, sizes.width)
    launches = [
        projection(gpu, projected, aligned(token), token_strides, inputs.in_weight, batch),
        update(is_streaming),
        projection(gpu, aligned(out), mixed, Matrix(sizes.inner, 1), inputs.out_weight, batch),
    ]
    scratch_bytes = mixed_offset + batch * sizes.inner * dtype.itemsize
    return Plan(launches, [update(not is_streaming)], scratch_bytes)
