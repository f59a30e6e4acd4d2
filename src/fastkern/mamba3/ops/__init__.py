"""The mixer's ops. Their schemas are flat, and all behind them take records."""

from fastkern.mamba3.ops.block import ADD_NORM, PROJECT_TOKEN
from fastkern.mamba3.ops.prefill import BACKWARD, PREFILL
from fastkern.mamba3.ops.slots import READ_SLOTS, WRITE_SLOTS
from fastkern.mamba3.ops.step import STEP, STEP_SLOTS

__all__ = [
    "ADD_NORM",
    "BACKWARD",
    "PREFILL",
    "PROJECT_TOKEN",
    "READ_SLOTS",
    "STEP",
    "STEP_SLOTS",
    "WRITE_SLOTS",
]
