"""Triton functions that any family's kernels may call. Importing this imports Triton."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_predecessor(ARCH: tl.constexpr) -> None:
    """Must precede a kernel's first load or store: it may have started before its turn."""
    if ARCH >= 90:
        gdc_wait()


@triton.jit
def release_successor(ARCH: tl.constexpr) -> None:
    """Lets the next kernel start, up to its own wait.

    Call it after `wait_for_predecessor`, so that the next kernel can overlap only this one.
    """
    if ARCH >= 90:
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Starts moving lines into L2. L2 is coherent, so this may precede `wait_for_predecessor`."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [pointers, mask.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def divide(index: tl.tensor, divider: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder of a non-negative int32, given `indexing.divider(size)`."""
    size, multiplier, shift = divider
    unsigned = index.to(tl.uint32)
    high = tl.umulhi(unsigned, multiplier.to(tl.uint32))
    quotient = ((high + unsigned) >> shift.to(tl.uint32)).to(tl.int32)
    return quotient, index - quotient * size


@triton.jit
def locate(index: tl.tensor, walk: tl.tuple, OPERAND: tl.constexpr) -> tl.tensor:
    """One operand's offset at a flat index, given `indexing.walk(axes)`.

    Calls for several operands share their divisions once compiled.
    """
    dividers = walk[0]
    strides = walk[1][OPERAND]
    offset = 0
    for axis in tl.static_range(len(dividers)):
        index, position = divide(index, dividers[axis])
        offset += position * strides[axis]
    return offset + index * strides[len(dividers)]


@triton.jit
def fast_reciprocal(x: tl.tensor) -> tl.tensor:
    """1 / x within 1 ULP in one instruction. Subnormal results become zero."""
    return tl.inline_asm_elementwise(
        "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1
    )


@triton.jit
def fast_sin(x: tl.tensor) -> tl.tensor:
    """Within 5e-7 for x in [-π, π]."""
    return tl.inline_asm_elementwise("sin.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def fast_cos(x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise("cos.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def to_fp8_bits(x: tl.tensor, ARCH: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest e4m3, ties to even. Saturates, and keeps NaN and -0."""
    # Older GPUs have no instruction for this, or none that Triton uses without rounding twice.
    if ARCH >= 90:
        bits = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.minimum(tl.abs(x), 448.0)
        word = size.to(tl.int32, bitcast=True)
        normal = (word + 0x7FFFF + ((word >> 20) & 1) - ((127 - 7) << 23)) >> 20
        # Next to 2**14, fp32 counts in e4m3's subnormal steps of 2**-9.
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
        magnitude = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        bits = (magnitude | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
    return bits
