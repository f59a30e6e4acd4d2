"""Refuses a prefill's bad input, and describes its outputs."""

from __future__ import annotations

import torch
from torch import Tensor

from fastkern.mamba3.checks.layer import check_cache, check_layer
from fastkern.mamba3.layer import BackwardInputs, PrefillInputs, PrefillOutputs, cache_dtypes
from fastkern.runtime import checks
from fastkern.runtime.checks import Output


def prefill(inputs: PrefillInputs[Tensor]) -> PrefillOutputs[Output]:
    """Strides are free, as the op makes its inputs contiguous before it plans."""
    projected, offsets, sizes = inputs.projected, inputs.cu_seqlens, inputs.layer.sizes
    check_layer(inputs.layer, projected)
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


def backward(inputs: BackwardInputs[Tensor]) -> tuple[Output, ...]:
    expected = prefill(inputs.prefill)._asdict()
    for name, gradient in inputs.gradients._asdict().items():
        checks.check_matches(f"the gradient of {name}", gradient, expected[name])
    absent = expected["y"]._replace(shape=(0,))
    given = inputs.prefill.differentiable().values()
    return tuple(absent if tensor is None else Output.like(tensor) for tensor in given)
