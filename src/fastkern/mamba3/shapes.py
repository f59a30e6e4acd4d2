"""Each Mamba-3 op's check: it refuses bad input and describes the output."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3.layer import Layer, Sizes, cache_dtypes
from fastkern.runtime import checks
from fastkern.runtime.checks import Output

CACHE = ("angle", "ssm", "k", "v")
_CUDA_LIMITS = {"headdim": 128, "d_state": 256, "rank": 16}


def check_cache(
    state: Iterable[Tensor], sizes: Sizes, batch: int, dtype: torch.dtype, device: torch.device
) -> None:
    expected = zip(CACHE, state, sizes.cache_shapes(batch), cache_dtypes(dtype), strict=True)
    for name, tensor, shape, own_dtype in expected:
        checks.check_is_tensor(f"cache.{name}", tensor)
        checks.check_matches(f"cache.{name}", tensor, Output(shape, own_dtype, device))


def _check_layer(layer: Layer, tokens: Tensor) -> Sizes:
    sizes = layer.sizes
    checks.check_dtype("the input", tokens, checks.FLOATS + (torch.float64,) * tokens.is_cpu)
    for name, most in _CUDA_LIMITS.items():
        if tokens.is_cuda and getattr(sizes, name) > most:
            raise ValueError(f"{name} must be at most {most} on CUDA, got {getattr(sizes, name)}")
    if min(layer.headdim, layer.groups, layer.angles, layer.chunk_size, *layer.B_bias.shape) < 1:
        raise ValueError(f"every size must be at least 1, got {sizes}")
    if sizes.heads % sizes.groups or sizes.d_state % 2 or 2 * sizes.angles > sizes.d_state:
        raise ValueError(f"the sizes must divide each other, got {sizes}")
    per_rank = sizes.heads, sizes.rank
    for names, shape in (
        (("dt_bias", "D"), (sizes.heads,)),
        (("B_bias", "C_bias"), (*per_rank, sizes.d_state)),
        (("mimo_x", "mimo_z", "mimo_o") * sizes.is_mimo, (*per_rank, sizes.headdim)),
        (("B_norm", "C_norm"), (sizes.d_state,)),
        (("norm",) * (layer.norm is not None), (sizes.inner,)),
    ):
        for name in names:
            weight = getattr(layer, name)
            checks.check_is_tensor(name, weight)
            checks.check_dtype(name, weight, (*checks.FLOATS, torch.float64))
            checks.check_device(name, weight, tokens.device)
            checks.check_shape(name, weight, shape)
            checks.check_contiguous(name, weight)
    return sizes


def _check_dense_cache(state: Iterable[Tensor], sizes: Sizes, batch: int, tokens: Tensor) -> None:
    check_cache(state, sizes, batch, tokens.dtype, tokens.device)
    for name, tensor in zip(CACHE, state, strict=True):
        checks.check_contiguous(f"cache.{name}", tensor)


def prefill(*inputs: Any) -> Output:
    layer, (projected, offsets, *caches) = Layer.split(inputs)
    sizes, (batch, length) = _check_layer(layer, projected), projected.shape[:2]
    checks.check_shape("projected", projected, (batch, length, sizes.width))
    checks.check_contiguous("projected", projected)
    if offsets is not None:
        checks.check_offsets("cu_seqlens", offsets, projected.device)
        checks.check_contiguous("cu_seqlens", offsets)
        checks.check_shape("projected", projected, (1, length, sizes.width))
    for state in (caches[:4], caches[4:]):
        if any(tensor is not None for tensor in state):
            rows = batch if offsets is None else offsets.shape[0] - 1
            _check_dense_cache(state, sizes, rows, projected)
    return Output((batch, length, sizes.inner), projected.dtype, projected.device)


def step(*inputs: Any) -> Output:
    """With the projections' weights, it takes and gives tokens. Without, projected ones."""
    layer, (token, in_weight, out_weight, *state) = Layer.split(inputs)
    sizes, leading = _check_layer(layer, token), (token.shape[0], 1)[: max(token.ndim - 1, 1)]
    taken, given = sizes.width, sizes.inner
    if in_weight is not None or out_weight is not None:
        taken = given = token.shape[-1]
        for name, weight, shape in (
            ("in_proj.weight", in_weight, (sizes.width, taken)),
            ("out_proj.weight", out_weight, (given, sizes.inner)),
        ):
            checks.check_is_tensor(name, weight)
            checks.check_matches(name, weight, Output(shape, token.dtype, token.device))
    elif token.stride(-1) != 1:
        raise ValueError(f"a projected token must be dense, got strides {token.stride()}")
    checks.check_shape("token", token, (*leading, taken))
    _check_dense_cache(state, sizes, token.shape[0], token)
    return Output((*leading, given), token.dtype, token.device)
