"""The mixer's ops. Their schemas are flat, and all behind them take records."""

from fastkern.mamba3.ops.prefill import PREFILL
from fastkern.mamba3.ops.step import STEP

__all__ = ["PREFILL", "STEP"]
