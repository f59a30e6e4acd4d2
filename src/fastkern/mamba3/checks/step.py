"""Refuses a step's bad input, and describes its output."""

from __future__ import annotations

from torch import Tensor

from fastkern.mamba3.checks.layer import cached_dtype, check_cache, check_layer
from fastkern.mamba3.checks.slots import check_slots, pool_rows
from fastkern.mamba3.layer import StepInputs
from fastkern.runtime import checks
from fastkern.runtime.checks import Output


def step(inputs: StepInputs[Tensor]) -> Output:
    token, state, sizes = inputs.token, inputs.state, inputs.layer.sizes
    parameters = check_layer(inputs.layer, token)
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
    rows = token.shape[0]
    if inputs.slots is not None:
        check_slots(inputs.slots, inputs.padding_slot, rows, token.device)
        rows = pool_rows(state)
    check_cache(state, sizes, rows, cached_in, token.device)
    cached = {f"cache.{name}": tensor for name, tensor in state._asdict().items()}
    for name, tensor in (parameters | cached).items():
        checks.check_contiguous(name, tensor)
    return Output((*leading, out_width), token.dtype, token.device)
