"""The numbers that define the packed format. Stored weights depend on every one."""

from numbers import Integral

from fastkern.runtime.indexing import cdiv

D_SUB = 8
"""Weights per codebook entry."""
CB_BITS = 8
"""Bits per index."""
BITS_PER_STAGE = CB_BITS // D_SUB
"""What each stage costs per weight."""
ENTRIES = 1 << CB_BITS
STAGES = (2, 3, 4)
GROUP = 2048
"""Weights per scale, and the widest block of a rotation."""
ROW_MULTIPLE = 32
"""A layer's rows are padded to this, so that each starts at a whole 32-bit word of indices."""


def padded_width(in_features: int) -> int:
    return cdiv(in_features, ROW_MULTIPLE) * ROW_MULTIPLE


def rotation_blocks(width: int) -> list[int]:
    """The blocks of a padded row: as many groups as fit, then the rest's powers of two."""
    powers = (GROUP >> shift for shift in range(1, GROUP.bit_length()))
    return [GROUP] * (width // GROUP) + [power for power in powers if width & power]


def group_count(weights: int) -> int:
    return cdiv(weights, GROUP)


def stages_for(bits: object, name: str = "bits") -> int:
    offered = [stages * BITS_PER_STAGE for stages in STAGES]
    if not isinstance(bits, Integral) or bits not in offered:
        raise ValueError(f"{name} must be 2, 3 or 4, got {bits!r}")
    return int(bits) // BITS_PER_STAGE
