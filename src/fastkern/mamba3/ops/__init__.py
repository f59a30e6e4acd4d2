"""The mixer's ops. Their schemas are flat, and all behind them take records."""

from fastkern.mamba3.ops.block import ADD_NORM, GATED_PROJECTION, PROJECT_TOKEN
from fastkern.mamba3.ops.prefill import BACKWARD, PREFILL
from fastkern.mamba3.ops.slots import READ_SLOTS, WRITE_SLOTS
from fastkern.mamba3.ops.step import STEP, STEP_SLOTS
from fastkern.mamba3.ops.training import differentiable_prefill

__all__ = [
    "ADD_NORM",
    "BACKWARD",
    "GATED_PROJECTION",
    "PREFILL",
    "PROJECT_TOKEN",
    "READ_SLOTS",
    "STEP",
    "STEP_SLOTS",
    "WRITE_SLOTS",
    "differentiable_prefill",
]
