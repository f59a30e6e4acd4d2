"""What every layout kernel uses."""

import triton
import triton.language as tl

from fastkern.layout.kernels import arguments
from fastkern.runtime.device_functions import release_successor, wait_for_predecessor

OUT, SOURCE = tl.constexpr(arguments.OUT), tl.constexpr(arguments.SOURCE)
ADDEND = tl.constexpr(arguments.ADDEND)
CHANNEL, FRAME = tl.constexpr(arguments.CHANNEL), tl.constexpr(arguments.FRAME)


@triton.jit
def begin(HINTS: tl.constexpr, ARCH: tl.constexpr) -> None:
    """Must precede the first load or store."""
    wait_for_predecessor(ARCH)
    if HINTS.release_early:
        release_successor(ARCH)
