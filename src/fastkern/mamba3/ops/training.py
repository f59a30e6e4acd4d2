"""A prefill that saves its chunks' states and terms, which its backward pass would make again.

Only Hopper's own kernels do this, and only for one rank: MIMO has several times as many chunks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastkern.mamba3 import reference
from fastkern.mamba3.checks import prefill as checks
from fastkern.mamba3.layer import DIFFERENTIABLE, BackwardInputs, PrefillInputs, PrefillOutputs
from fastkern.mamba3.ops.prefill import BACKWARD, PREFILL, ContiguousOp, by_input
from fastkern.mamba3.planning import backward as backward_planning
from fastkern.mamba3.planning import hopper
from fastkern.runtime import gradients, program, routing, torch_compat
from fastkern.runtime.checks import Output, check_matches
from fastkern.runtime.op import Gradient
from fastkern.runtime.plan import MAX_ALIGNMENT, Gpu


def _saved(inputs: PrefillInputs[Tensor]) -> Output:
    return Output((hopper.saved_bytes(inputs),), torch.uint8, inputs.projected.device)


def _check_prefill(*flat: Any) -> tuple[Output, ...]:
    inputs = PrefillInputs.unflatten(flat)
    return *checks.prefill(inputs), _saved(inputs)


def _prefill(*flat: Any) -> tuple[Tensor, ...]:
    inputs = PrefillInputs.unflatten(flat)
    saved = inputs.projected.new_zeros(_saved(inputs).shape, dtype=torch.uint8)
    return *reference.prefill(inputs), saved


def _check_backward(saved: Tensor, *flat: Any) -> tuple[Output, ...]:
    inputs = BackwardInputs.unflatten(flat)
    outputs = checks.backward(inputs)
    check_matches("saved", saved, _saved(inputs.prefill))
    return outputs


SAVING_PREFILL = ContiguousOp(
    "mamba3_saving_prefill",
    dict(PREFILL.parameters) | {"A_floor": "float"},
    check=_check_prefill,
    reference=_prefill,
    plan=lambda gpu, out, *flat: hopper.prefill(
        gpu, PrefillOutputs(*out[:-1]), PrefillInputs.unflatten(flat), out[-1]
    ),
    outputs=len(PrefillOutputs._fields) + 1,
    backward=Gradient.NONE,
    value_checks=PREFILL.value_checks,
)

SAVED_BACKWARD = ContiguousOp(
    "mamba3_saved_gradients",
    {"saved": "Tensor", **BACKWARD.parameters},
    check=_check_backward,
    reference=lambda _, *flat: BACKWARD.reference(*flat),
    plan=lambda gpu, out, saved, *flat: backward_planning.backward(
        gpu, dict(zip(DIFFERENTIABLE, out, strict=True)), BackwardInputs.unflatten(flat), saved
    ),
    outputs=len(DIFFERENTIABLE),
    backward=Gradient.NONE,
)


class Mamba3SavingPrefill(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        *results, saved = SAVING_PREFILL(*inputs)
        gradients.save_for_backward(ctx, (saved, *inputs))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *d_results: Tensor) -> tuple[Any, ...]:
        saved, *inputs = gradients.saved(ctx)
        if torch.is_grad_enabled():
            wanted = ctx.needs_input_grad
            return gradients.input_gradients(
                PREFILL, d_results, inputs, wanted, gradients.by_autograd
            )
        return by_input(SAVED_BACKWARD(saved, *d_results, *inputs), inputs)


def _gpu_of(tensor: Tensor) -> Gpu | None:
    return program.describe_gpu(tensor.device.index) if tensor.is_cuda else None


def _saves(flat: Sequence[Any]) -> bool:
    """Tracers and transforms get the op that they know."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined]
        return False
    if torch_compat.are_transforms_active() or torch_compat.may_have_tangents():
        return False
    inputs, tensors = PrefillInputs.unflatten(flat), [t for t in flat if isinstance(t, Tensor)]
    projected = inputs.projected
    return (
        all(type(tensor) in routing.PLAIN_TYPES for tensor in tensors)
        and routing.needs_gradient(tensors)
        and (gpu := _gpu_of(projected)) is not None
        and not inputs.layer.sizes.is_mimo
        and hopper.takes(gpu, inputs.layer, projected.dtype)
        and projected.data_ptr() % MAX_ALIGNMENT == 0
    )


def differentiable_prefill(*inputs: Any) -> tuple[Tensor, ...]:
    """`PREFILL`, by whichever way has the faster backward pass."""
    run: Any = Mamba3SavingPrefill.apply if _saves(inputs) else PREFILL
    results: tuple[Tensor, ...] = run(*inputs)
    return results
