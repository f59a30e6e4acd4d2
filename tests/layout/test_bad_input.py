import math

import numpy as np
import pytest
import torch

from fastkern import layout
from tests.layout.support import (
    DEFINITIONS,
    arguments,
    assert_identical,
    blank_out,
    call,
    every_op,
    expected,
    maker,
)

SIZE = (2, 4, 2, 2, 4)


def assert_refused(op, good, changes, error, message, out=None):
    """Before and after a good call, with nothing written."""
    names = list(DEFINITIONS[op].parameters)
    bad = [changes.get(name, value) for name, value in zip(names, good, strict=True)]
    out = blank_out(op, good) if out is None else out
    before = out.clone()
    for _ in range(2):
        with pytest.raises(error, match=message):
            call(op, *bad, out=out)
        call(op, *good, out=blank_out(op, good))
    assert_identical(out, before)


@every_op
def test_each_tensor_is_checked(device, op):
    good = arguments(op, SIZE, maker(device))
    tensors = DEFINITIONS[op].tensors(None, good)
    for name, tensor in tensors.items():
        assert_refused(op, good, {name: tensor[None]}, ValueError, f"{name} must have shape")
        assert_refused(op, good, {name: tensor.int()}, TypeError, f"{name} must have dtype")
        if len(tensors) > 1:
            assert_refused(op, good, {name: tensor[1:]}, ValueError, "must have shape")
            assert_refused(op, good, {name: tensor.float()}, TypeError, "must have dtype")
            assert_refused(op, good, {name: tensor.to("meta")}, ValueError, "must be on device")


@every_op
def test_out_is_checked(device, op):
    good = arguments(op, SIZE, maker(device))
    out = blank_out(op, good)
    assert_refused(op, good, {}, ValueError, "out must have shape", out[1:])
    assert_refused(op, good, {}, TypeError, "out must have dtype", out.float())
    for name, tensor in DEFINITIONS[op].tensors(None, good).items():
        buffer = maker(device)(4096)
        shifted = buffer[1:].view(out.dtype)[: out.numel()].view(out.shape)
        inside = buffer[: tensor.numel()].view(tensor.shape)
        assert_refused(op, good, {name: inside}, ValueError, f"not overlap {name}", shifted)


def test_only_the_very_same_view_may_be_out(device):
    op, size = "ndhwc_to_ncdhw_add", (1, 2, 2, 2, 2)
    x, residual = good = arguments(op, size, maker(device))
    call(op, x, residual, out=residual)
    assert_refused(op, good, {}, ValueError, "not overlap residual", residual.transpose(3, 4))
    assert_refused(op, good, {}, ValueError, "not overlap x", x)


@pytest.mark.parametrize("op", [op for op in DEFINITIONS if "quantize" in op])
@pytest.mark.parametrize("scale", [0.0, -1.0, math.nan, math.inf, 1e39, 1e-39, 1e-50])
def test_bad_scale(device, op, scale):
    good = arguments(op, SIZE, maker(device))
    assert_refused(op, good, {"scale": scale}, ValueError, "positive and finite in fp32, got")


@pytest.mark.parametrize(
    ("op", "changes", "error", "message"),
    [
        ("channel_to_space3d", {"repeats": 3}, ValueError, "at least 11 channels .* got 8"),
        ("channel_to_space3d", {"repeats": 0}, ValueError, "repeats must be from 1"),
        ("channel_to_space3d", {"repeats": 2**70}, ValueError, "repeats must be from 1"),
        ("channel_to_space3d", {"spatial_factor": -2}, ValueError, "spatial_factor must be from"),
        (
            "channel_to_space3d",
            {"out_channels": 4.0},
            TypeError,
            "out_channels must be of type int",
        ),
        ("avg_pool3d_channels", {"group_size": 16}, ValueError, "group_size must be from 1 to 8"),
        ("avg_pool3d_channels", {"out_channels": 7}, ValueError, "= 32, got 28"),
        ("avg_pool3d_channels", {"factor_s": 3, "out_channels": 18}, ValueError, "multiples of"),
        ("patch_im2col", {"patch_size": 3}, ValueError, "multiples of patch_size = 3, got 4x8"),
        ("patch_im2col", {"patch_size": 0}, ValueError, "patch_size must be from 1"),
        ("ncdhw_quantize_fp8_static_ndhwc", {"scale": torch.ones(())}, TypeError, "type float"),
    ],
)
def test_bad_numbers(device, op, changes, error, message):
    assert_refused(op, arguments(op, SIZE, maker(device)), changes, error, message)


def test_frame_and_channel_counts(device):
    video = maker(device)(1, 3, 2, 2, 2)
    with pytest.raises(ValueError, match="even number of channels"):
        layout.time_unshuffle2(video)
    with pytest.raises(ValueError, match=r"current must have shape \(1, 3, 1, 2, 2\)"):
        layout.pack_causal_cache3_nhwc(video, video)
    with pytest.raises(ValueError, match="must not overlap itself"):
        layout.add_bias_ncdhw(video.expand(2, -1, -1, -1, -1), video.new_ones(3))


def test_other_kinds_of_number_are_welcome(device):
    x = maker(device)(1, 8, 2, 2, 2)
    for _ in range(2):
        found = layout.channel_to_space3d(x, np.int64(1), 2, np.int32(2), first_chunk=1)
        assert_identical(found, expected("channel_to_space3d", (x, 1, 2, 2, 1, True)))
        for scale in (2, np.float32(2)):
            found = layout.ncdhw_quantize_fp8_static_ndhwc(x, scale)
            assert_identical(found, expected("ncdhw_quantize_fp8_static_ndhwc", (x, 2.0)))
