"""Each Mamba-3 op's check: it refuses bad input and describes the output."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.mamba3.layer import (
    Layer,
    PrefillInputs,
    PrefillOutputs,
    Sizes,
    State,
    StepInputs,
    cache_dtypes,
)
from fastkern.runtime import checks
from fastkern.runtime.checks import Output

_CUDA_LIMITS = {"headdim": 128, "d_state": 256, "rank": 16}


def check_cache(
    state: State[Tensor], sizes: Sizes, batch: int, dtype: torch.dtype, device: torch.device
) -> None:
    wanted = zip(State._fields, state, sizes.cache_shapes(batch), cache_dtypes(dtype), strict=True)
    for name, tensor, shape, own_dtype in wanted:
        checks.check_is_tensor(f"cache.{name}", tensor)
        # This is on a step's warm path.
        if tensor.dtype != own_dtype or tensor.device != device or tensor.shape != shape:
            checks.check_matches(f"cache.{name}", tensor, Output(shape, own_dtype, device))


def _check_layer(layer: Layer[Tensor], tokens: Tensor) -> dict[str, Tensor]:
    """Returns the parameters that it has, by name."""
    sizes = layer.sizes
    checks.check_dtype("the input", tokens, checks.FLOATS + (torch.float64,) * tokens.is_cpu)
    for name, limit in _CUDA_LIMITS.items():
        if tokens.is_cuda and (size := vars(sizes)[name]) > limit:
            raise ValueError(f"{name} must be at most {limit} on CUDA, got {size}")
    if min(layer.headdim, layer.groups, layer.angles, layer.chunk_size, *layer.B_bias.shape) < 1:
        raise ValueError(f"every size must be at least 1, got {sizes}")
    if sizes.heads % sizes.groups or sizes.d_state % 2 or 2 * sizes.angles > sizes.d_state:
        raise ValueError(f"the sizes must divide each other, got {sizes}")
    per_rank = sizes.heads, sizes.rank
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("dt_bias", "D"), (sizes.heads,))
    shapes |= dict.fromkeys(("B_bias", "C_bias"), (*per_rank, sizes.d_state))
    shapes |= dict.fromkeys(("B_norm", "C_norm"), (sizes.d_state,))
    if any(weight is not None for weight in (layer.mimo_x, layer.mimo_z, layer.mimo_o)):
        shapes |= dict.fromkeys(("mimo_x", "mimo_z", "mimo_o"), (*per_rank, sizes.headdim))
    if layer.norm is not None:
        shapes["norm"] = (sizes.inner,)
    parameters = {name: value for name, value in layer._asdict().items() if name in shapes}
    for name, weight in parameters.items():
        checks.check_is_tensor(name, weight)
        checks.check_dtype(name, weight, (*checks.FLOATS, torch.float64))
        checks.check_device(name, weight, tokens.device)
        checks.check_shape(name, weight, shapes[name])
    return parameters


def prefill(inputs: PrefillInputs[Tensor]) -> PrefillOutputs[Output]:
    """Strides are free, as the op makes its inputs contiguous before it plans."""
    projected, offsets, sizes = inputs.projected, inputs.cu_seqlens, inputs.layer.sizes
    _check_layer(inputs.layer, projected)
    if projected.ndim != 3 or projected.shape[1] == 0 or projected.shape[2] != sizes.width:
        wanted = f"(batch, length of 1 or more, {sizes.width})"
        raise ValueError(f"projected must have shape {wanted}, got {tuple(projected.shape)}")
    (batch, length, _), dtype, device = projected.shape, projected.dtype, projected.device
    sequences = batch
    if offsets is not None:
        checks.check_offsets("cu_seqlens", offsets, device)
        checks.check_shape("projected", projected, (1, length, sizes.width))
        if (sequences := offsets.shape[0] - 1) == 0:
            raise ValueError(f"cu_seqlens must rise from 0 to {length}, got one offset")
    if inputs.state is not None:
        check_cache(inputs.state, sizes, sequences, dtype, device)
    y = Output((batch, length, sizes.inner), dtype, device)
    kinds = zip(sizes.cache_shapes(sequences), cache_dtypes(dtype), strict=True)
    return PrefillOutputs(y, *(Output(shape, own_dtype, device) for shape, own_dtype in kinds))


def offset_values(inputs: PrefillInputs[Tensor]) -> None:
    """Reads `cu_seqlens`. A CUDA graph cannot, but the kernels stay in bounds whatever it holds."""
    offsets, projected = inputs.cu_seqlens, inputs.projected
    if offsets is not None and not (offsets.is_cuda and torch.cuda.is_current_stream_capturing()):
        checks.sequence_lengths("cu_seqlens", offsets, projected.shape[1], projected.device)


def step(inputs: StepInputs[Tensor]) -> Output:
    token, state, sizes = inputs.token, inputs.state, inputs.layer.sizes
    parameters = _check_layer(inputs.layer, token)
    leading = (token.shape[0], 1)[: max(token.ndim - 1, 1)]
    if inputs.in_weight is None and inputs.out_weight is None:
        if token.stride(-1) != 1:
            raise ValueError(f"a projected token must be dense, got strides {token.stride()}")
        in_width, out_width = sizes.width, sizes.inner
        cached_in = cached_dtype(state, token.dtype)
    else:
        in_width = out_width = token.shape[-1]
        cached_in = token.dtype
        for name, weight, shape in (
            ("in_proj.weight", inputs.in_weight, (sizes.width, in_width)),
            ("out_proj.weight", inputs.out_weight, (out_width, sizes.inner)),
        ):
            if weight is None:
                raise TypeError(f"{name} must be a tensor if the other weight is, got None")
            checks.check_matches(name, weight, Output(shape, token.dtype, token.device))
    checks.check_shape("token", token, (*leading, in_width))
    check_cache(state, sizes, token.shape[0], cached_in, token.device)
    cached = {f"cache.{name}": tensor for name, tensor in state._asdict().items()}
    for name, tensor in (parameters | cached).items():
        checks.check_contiguous(name, tensor)
    return Output((*leading, out_width), token.dtype, token.device)


def cached_dtype(state: State[Tensor], computed_in: torch.dtype) -> torch.dtype:
    """The dtype of `k` and `v` under autocast, where a cache made outside keeps its own."""
    is_mixed = computed_in in checks.FLOATS and isinstance(state.k, Tensor)
    return state.k.dtype if is_mixed and state.k.dtype in checks.FLOATS else computed_in
