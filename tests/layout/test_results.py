import itertools
import math
import random

import pytest
import torch

from benchmarks.cases.layout_peers import EAGER
from fastkern import layout
from fastkern.runtime import indexing
from tests.backends import BACKENDS, ops_interpreted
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
    slow,
)

SIZES = [(1, 1, 1, 1, 1), (2, 3, 1, 5, 7), (1, 12, 3, 2, 53), (2, 80, 2, 4, 16), (1, 4, 2, 16, 40)]
QUANTIZE = "ncdhw_quantize_fp8_static_ndhwc"


def check(backend, op, inputs, out=None):
    wanted = expected(op, inputs)
    assert_identical(backend.call(op, *inputs, out=out), wanted)


@every_op
@pytest.mark.parametrize(
    "dtype", [slow(torch.float16), torch.bfloat16, slow(torch.float32)], ids=str
)
def test_sizes(backend, op, dtype):
    for size in SIZES:
        check(backend, op, arguments(op, size, maker(backend.device, dtype)))


@every_op
def test_strided_inputs_and_outputs(backend, op):
    chance = random.Random(0)

    def random_view(*shape, dtype=torch.bfloat16):
        order = list(range(len(shape)))
        if chance.random() < 0.5:
            chance.shuffle(order)
        cuts = [(chance.choice([0, 0, 0, 1, 8]), chance.choice([1, 1, 1, 1, 2])) for _ in shape]
        sizes = [start + step * size for (start, step), size in zip(cuts, shape, strict=True)]
        whole = torch.empty_permuted(sizes, order, device=backend.device).normal_().to(dtype)
        return whole[tuple(slice(start, None, step) for start, step in cuts)]

    for _ in range(12):
        size = [chance.choice(each) for each in ([1, 2], [3, 8], [1, 2, 3], [1, 2], [3, 8])]
        inputs = arguments(op, size, random_view)
        shape, dtype, _ = DEFINITIONS[op].check(*inputs)
        check(backend, op, inputs, out=random_view(*shape, dtype=dtype))


@every_op
@pytest.mark.parametrize("kind", ["channels last", "frame slice", "broadcast"])
def test_common_views(backend, op, kind):
    def view(*shape):
        new = maker(backend.device)
        if kind == "broadcast" or len(shape) < 4:
            return new(*shape[:-1], 1).expand(shape)
        if kind == "channels last":
            return new(*shape).movedim(1, -1).contiguous().movedim(-1, 1)
        return new(*shape[:2], shape[2] + 2, *shape[3:])[:, :, 1:-1]

    check(backend, op, arguments(op, (2, 16, 2, 4, 8), view))


@pytest.mark.parametrize("op", ["add_bias_ncdhw", "time_unshuffle2", "update_cache2_ncdhw"])
@pytest.mark.parametrize("start", [0, 3])
@pytest.mark.slow
def test_long_rows_of_odd_length(backend, op, start):
    def view(*shape):
        return maker(backend.device)(start + math.prod(shape))[start:].view(shape)

    channels = 131 if backend.device == "cuda" else 2
    for frames in (1, 3):
        inputs = arguments(op, (1, channels, frames, 161, 53), view)
        check(backend, op, inputs)
        check(backend, op, inputs, out=view(*DEFINITIONS[op].check(*inputs).shape))


@pytest.mark.gpu
@every_op
@pytest.mark.parametrize("size", [(1, 12, 5, 483, 53), (1, 96, 3, 96, 80), (2, 320, 3, 128, 136)])
def test_the_tiles_of_large_tensors(op, size):
    inputs = arguments(op, size, maker("cuda"))
    found, wanted = call(op, *inputs), expected(op, inputs).contiguous()
    assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.slow
def test_output_larger_than_l2(backend):
    x = maker(backend.device)(1, 1030 if backend.device == "cuda" else 3, 2, 62, 64)
    check(backend, "channel_to_space3d", (x, x.shape[1], 2, 2, 8, False))


@every_op
def test_a_space_cut_into_several_launches(backend, monkeypatch, op):
    monkeypatch.setattr(indexing, "INDEX_LIMIT", 256)
    for frames in (1, 3):
        check(backend, op, arguments(op, (2, 5, frames, 3, 8), maker(backend.device)))


@every_op
def test_special_values(backend, op):
    values = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0, 0.0, 1e-40, 3e38, -1.5])

    def special(*shape):
        return values[torch.randint(len(values), shape)].to(backend.device, torch.bfloat16)

    check(backend, op, arguments(op, (1, 8, 3, 4, 8), special))


@every_op
@pytest.mark.parametrize("size", [(0, 4, 2, 2, 2), (1, 4, 0, 2, 2), (1, 4, 2, 2, 0)])
def test_empty(device, op, size):
    inputs = arguments(op, size, maker(device))
    for out in (None, blank_out(op, inputs)):
        assert_identical(call(op, *inputs, out=out), expected(op, inputs))


@every_op
def test_the_result_is_new_and_contiguous(device, op):
    for size in [(1, 1, 2, 1, 1), (2, 4, 3, 2, 2)]:
        inputs = arguments(op, size, maker(device))
        result = call(op, *inputs)
        assert result.is_contiguous()
        storages = [t.untyped_storage().data_ptr() for t in inputs if torch.is_tensor(t)]
        assert result.untyped_storage().data_ptr() not in storages


@pytest.mark.parametrize(
    ("ft", "fs", "repeats", "first_chunk"),
    [
        (1, 2, 1, False),
        (2, 2, 8, True),
        (2, 1, 1, True),
        (3, 3, 5, True),
        (2, 2, 3, False),
        (1, 4, 2, False),
    ],
)
def test_channel_to_space_against_its_definition(backend, ft, fs, repeats, first_chunk):
    x = maker(backend.device)(2, 3 * ft * fs * fs // repeats + 2, 2, 3, 8)
    wanted = x.new_empty(2, 3, 2 * ft, 3 * fs, 8 * fs)
    for o, i, j, k in itertools.product(range(3), range(ft), range(fs), range(fs)):
        wanted[:, o, i::ft, j::fs, k::fs] = x[:, (((o * ft + i) * fs + j) * fs + k) // repeats]
    found = backend.call("channel_to_space3d", x, 3, ft, fs, repeats, first_chunk)
    assert_identical(found, wanted[:, :, ft - 1 :] if first_chunk else wanted)


@pytest.mark.parametrize(
    ("ft", "fs", "group"),
    [(1, 1, 1), (1, 2, 4), (2, 2, 8), (2, 2, 3), (3, 1, 2), (2, 3, 6), (1, 2, 6)],
)
def test_pool_factors(backend, ft, fs, group):
    x = maker(backend.device, torch.float32)(2, 6, 5, 2 * fs, 8 * fs)
    check(backend, "avg_pool3d_channels", (x, 6 * ft * fs * fs // group, ft, fs, group))


def test_patches_feed_the_convolution_of_a_vit(backend):
    images = torch.randn(2, 28, 42, 3, device=backend.device)
    weight = torch.randn(5, 14, 14, 3, dtype=torch.float64, device=backend.device)
    wanted = torch.conv2d(images.double().movedim(3, 1), weight.movedim(3, 1), stride=14)
    found = backend.call("patch_im2col", images, 14).double() @ weight.flatten(1).T
    torch.testing.assert_close(found, wanted.movedim(1, 3).flatten(0, 2))
    assert layout.patch_im2col_bf16(images.new_zeros(2, 224, 224, 3)).shape == (512, 588)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("scale", [1 / 32, 0.875, 1e30])
def test_fp8_of_every_16_bit_value(backend, dtype, scale):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=backend.device).view(dtype)
    check(backend, QUANTIZE, (x.view(1, 64, 4, 16, 16), scale))


def test_fp8_multiplies_by_the_reciprocal_saturates_and_keeps_nan(backend):
    x = torch.tensor([203, torch.inf, -1e4, -0.0, 0.875 * 2**-9, torch.nan], device=backend.device)
    found = backend.call(QUANTIZE, x.bfloat16().view(1, 6, 1, 1, 1), 0.875)
    wanted = torch.tensor([240, 448, -448, -0.0, 2**-9, torch.nan])
    assert_identical(found.flatten(), wanted.to(found.dtype))


@pytest.mark.parametrize(("op", "slot"), [("ndhwc_to_ncdhw_add", 1), ("add_bias_ncdhw", 0)])
def test_in_place(backend, op, slot):
    inputs = arguments(op, (2, 80, 2, 4, 16), maker(backend.device))
    check(backend, op, inputs, out=inputs[slot])


@pytest.mark.parametrize("op", TWO_TENSORS)
@pytest.mark.parametrize(
    "dtypes",
    [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)],
    ids=["fp32 second", "fp32 first"],
)
@pytest.mark.parametrize("name", BACKENDS)
def test_mixed_dtypes_under_autocast(name, op, dtypes):
    device = "cuda" if name == "cuda" else "cpu"
    # The last size has long, misaligned rows.
    for size in [(2, 3, 1, 5, 7), (2, 16, 2, 4, 8), (1, 2, 1, 161, 53)]:
        inputs = arguments(op, size, maker(device, torch.float32))
        inputs = [tensor.to(dtype) for tensor, dtype in zip(inputs, dtypes, strict=True)]
        dtype = dtypes[0] if "bias" in op else torch.float32
        wanted = EAGER[op](*(tensor.to(torch.float32, copy=True) for tensor in inputs)).to(dtype)
        with torch.autocast(device, torch.bfloat16), ops_interpreted(name == "interpreter"):
            assert_identical(call(op, *inputs), wanted)


def test_two_moves_whose_axes_differ_but_are_as_many_in_all(backend):
    buffer = torch.randn(800, device=backend.device).bfloat16()
    previous = buffer.as_strided((2, 8, 2, 4, 2), (385, 48, 24, 4, 2), 1)
    current = buffer.as_strided((2, 8, 1, 4, 2), (328, 41, 41, 10, 1), 4)
    op, inputs = "pack_causal_cache3_nhwc", (previous, current)
    assert_identical(backend.call(op, *inputs), expected(op, inputs))


@pytest.mark.gpu
@pytest.mark.unsanitized
@every_op
def test_more_than_2_to_the_31_elements(op):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 60e9:
        pytest.skip("needs 60 GB of GPU memory")
    size = (9, 64, 2, 1024, 2048)
    inputs = arguments(op, size, lambda *s: torch.randn(s, dtype=torch.bfloat16, device="cuda"))
    result = call(op, *inputs)
    for item in (0, len(inputs[0]) // 2, len(inputs[0]) - 1):
        part = [v[item : item + 1] if torch.is_tensor(v) and v.ndim > 1 else v for v in inputs]
        wanted = expected(op, part).contiguous()
        found = result[item * len(wanted) : (item + 1) * len(wanted)]
        assert torch.equal(found.view(torch.uint8), wanted.view(torch.uint8))
