"""The kernels as machine code, and how many variants of them compile."""

import itertools
import re
from functools import partial

import pytest
import torch

import fastkern
from fastkern import layout
from fastkern.runtime import compiler
from fastkern.runtime.compiler import Variant
from tests.layout.support import (
    DEFINITIONS,
    TWO_TENSORS,
    arguments,
    assert_identical,
    blank_out,
    call,
    every_op,
    expected,
    maker,
)
from tests.machine_code import H100, checked_ptx, every_gpu, planned, variants

pytest.importorskip("triton")


def launches(op, size, dtype, gpu):
    inputs = arguments(op, size, partial(torch.empty, dtype=dtype, device="meta"))
    return planned(DEFINITIONS[op], gpu, *inputs)


@pytest.mark.slow
@every_op
@every_gpu
def test_awkward_sizes_compile_to_one_launch(op, gpu):
    for size, dtype in [((2, 3, 1, 5, 53), torch.float16), ((1, 12, 3, 6, 10), torch.float32)]:
        (launch,) = launches(op, size, dtype, gpu)
        checked_ptx(launch, gpu)


@pytest.mark.slow
@every_op
def test_even_sizes_move_at_least_8_bytes_at_a_time(op):
    (launch,) = launches(op, (1, 320, 17, 32, 32), torch.bfloat16, H100)
    accesses = re.findall(r"(?:ld|st)\.global\S*", checked_ptx(launch, H100))
    wide = {each[:2] for each in accesses if re.search(r"\.v[24]\.b32$", each)}
    narrow = {each for each in accesses if not re.search(r"\.v[24]\.b32$", each)}
    assert (wide, narrow) == ({"ld", "st"}, {"ld.global.b16"} if "bias" in op else set())


@pytest.mark.slow
@every_op
def test_huge_tensors_compile(op):
    found = launches(op, (9, 64, 2, 1024, 2048), torch.bfloat16, H100)
    assert len(found) > 1
    checked_ptx(found[-1], H100)


@pytest.mark.slow
@pytest.mark.parametrize("op", TWO_TENSORS)
def test_mixed_dtypes_compile_to_one_launch_with_wide_accesses(op):
    first, second = arguments(op, (1, 320, 1, 88, 160), partial(torch.empty, device="meta"))
    (launch,) = planned(DEFINITIONS[op].mixed, H100, first.bfloat16(), second)
    accesses = re.findall(r"(?:ld|st)\.global\S*", checked_ptx(launch, H100))
    narrow = {each for each in accesses if not re.search(r"\.v[24]\.b32$", each)}
    assert narrow == ({"ld.global.b32"} if "bias" in op else set())


# An even picture needs a variant for each size class and for a single frame. With an odd one, the
# frames also decide among four vector widths.
@every_op
@pytest.mark.parametrize(
    ("channels", "picture", "max_variants"),
    [
        (3, (480, 832), 4),
        (96, (30, 52), 5),
        (384, (32, 32), 5),
        (16, (30, 53), 6),
        (96, (45, 45), 9),
        (384, (45, 45), 12),
    ],
    ids=str,
)
def test_81_frame_counts_share_few_variants(op, channels, picture, max_variants):
    sizes = [(1, channels, frames, *picture) for frames in range(1, 82)]
    found = {
        Variant.of(each) for size in sizes for each in launches(op, size, torch.bfloat16, H100)
    }
    assert len(found) <= max_variants


def warm_up(op, device, frames, width):
    """For the calls that `arguments` makes of a 1 x 8 x frames x 5 x width video."""
    sizes = {"channels": 8, "frames": frames, "height": 5, "width": width}
    sizes |= {
        "upsample2x_quantize_fp8_static_nhwc": {"batch": frames},
        "time_unshuffle2": {"channels": 16},
        "channel_to_space3d": {"channels": 16, "out_channels": 8, "first_chunk": True},
        "avg_pool3d_channels": {"height": 10, "width": [2 * each for each in width]},
    }.get(op, {})
    if op.endswith("nhwc"):
        del sizes["frames"]
    fastkern.warmup(getattr(layout, op), device=device, **sizes)


@pytest.mark.parametrize("op", [op for op in DEFINITIONS if op != "patch_im2col"])
def test_warmup_reaches_every_variant_in_its_range(op):
    # On so small a GPU, small videos cross the size classes.
    gpu, frames, widths = H100._replace(multiprocessors=1, l2_bytes=2**16), range(1, 22), (7, 32)
    with variants(gpu) as seen:
        warm_up(op, "cpu", frames, widths)
    with variants(gpu) as needed:
        for count, width in itertools.product(frames, widths):
            call(op, *arguments(op, (1, 8, count, 5, width), maker("cpu")))
    assert len(needed) > 1
    assert needed == seen


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["ndhwc_to_ncdhw_bias", "channel_to_space3d"])
def test_nothing_compiles_after_warmup(monkeypatch, op):
    warm_up(op, "cuda", range(1, 10), [7])
    monkeypatch.setattr(
        compiler, "compile_variant", lambda *_: pytest.fail("a kernel was compiled")
    )
    for frames in range(1, 10):
        inputs = arguments(op, (1, 8, frames, 5, 7), maker("cuda"))
        # With an `out`, the call is planned anew.
        assert_identical(call(op, *inputs, out=blank_out(op, inputs)), expected(op, inputs))
