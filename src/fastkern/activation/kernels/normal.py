"""The standard normal distribution, as Triton functions of fp32.

Each polynomial is a minimax fit. Tails take the place of (1 + erf) / 2, which cancels.
"""

import triton
import triton.language as tl

from fastkern.runtime.device_functions import fast_reciprocal

LOG2_E = tl.constexpr(1.4426950408889634)
CENTRE = tl.constexpr(1.25)
INVERSE_SQRT_2_PI = tl.constexpr(0.3989422804014327)


@triton.jit
def _gaussian(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * x * (-0.5 * LOG2_E))


@triton.jit
def pdf(x: tl.tensor) -> tl.tensor:
    return INVERSE_SQRT_2_PI * _gaussian(x)


@triton.jit
def fast_tail(a: tl.tensor) -> tl.tensor:
    """P(N > a) for a >= 0, with a relative error of 9e-6.

    The fit is to its log2 on [0, 11.7], where GELU falls below 1e-30. It keeps falling beyond
    that, so `a` needs no clamp.
    """
    p = -2.46938401e-09 * a + 1.69812173e-07
    p = p * a - 5.16543515e-06
    p = p * a + 9.21375406e-05
    p = p * a - 0.00108089499
    p = p * a + 0.008916334
    p = p * a - 0.0545432803
    p = p * a - 0.458089058
    p = p * a - 1.15131798
    return tl.exp2(p * a - 1.0)


@triton.jit
def precise_tail(x: tl.tensor) -> tl.tensor:
    """P(N > |x|).

    The fit is to its ratio to the Gaussian on [0, 12]. The relative error is 2e-8 from 0.7 to 1.6,
    where it counts in 1 - tail and in GELU's derivative too, and at most 7e-7 elsewhere.
    """
    t = fast_reciprocal(tl.abs(x) + 3.9375)
    p = -1328.2761 * t + 1201.5038
    p = p * t - 235.79251
    p = p * t + 67.77836
    p = p * t + 1.0016056
    p = p * t + 1.8579272
    p = p * t + 0.3893933
    return (p * t + 0.00013499282) * _gaussian(x)


@triton.jit
def precise_centre(x: tl.tensor) -> tl.tensor:
    """P(N < x) for |x| <= CENTRE, within 2e-9. The exponential of a tail would add 2 ULP."""
    square = x * x
    p = -6.6609923e-06 * square + 0.00011040122
    p = p * square - 0.0011828346
    p = p * square + 0.009971596
    p = p * square - 0.06649002
    p = p * square + 0.39894226
    return p * x + 0.5
