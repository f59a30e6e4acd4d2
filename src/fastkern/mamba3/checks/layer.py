"""Checks of a layer's parameters and of a cache, for every op."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.mamba3.layer import Layer, Sizes, State, cache_dtypes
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


def check_layer(layer: Layer[Tensor], tokens: Tensor) -> dict[str, Tensor]:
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


def cached_dtype(state: State[Tensor], computed_in: torch.dtype) -> torch.dtype:
    """The dtype of `k` and `v` under autocast, where a cache made outside keeps its own."""
    is_mixed = computed_in in checks.FLOATS and isinstance(state.k, Tensor)
    return state.k.dtype if is_mixed and state.k.dtype in checks.FLOATS else computed_in
