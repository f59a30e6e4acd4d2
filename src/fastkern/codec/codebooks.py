"""The codebooks that ship with the package."""

from __future__ import annotations

from pathlib import Path

from safetensors.torch import load
from torch import Tensor

from fastkern.codec.format import stages_for

_DEFAULTS = Path(__file__).with_name("codebooks.safetensors")


def default_codebooks(bits: int) -> Tensor:
    """Reads the shipped codebooks, which were trained on unit Gaussians and lie on the byte grid.

    Args:
        bits: Per weight: 2, 3 or 4.

    Returns:
        A new fp16 tensor `(bits, 256, 8)` on the CPU.

    Raises:
        ValueError: `bits` is not 2, 3 or 4.
    """
    return load(_DEFAULTS.read_bytes())[str(stages_for(bits))].clone()
