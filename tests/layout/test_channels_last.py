"""`conv_input_ndhwc` and `avg_pool3d_channels_ndhwc`."""

import itertools
import re

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness import errors, memory
from fastkern import layout
from fastkern.layout import channels_last, reference
from tests.backends import BACKENDS, ops_interpreted
from tests.layout.support import assert_identical, maker, slow
from tests.machine_code import H100, checked_ptx, every_gpu, planned, variants

every_backend = pytest.mark.parametrize("name", BACKENDS)


def device_of(name):
    return "cuda" if name == "cuda" else "cpu"


def every_step(new, size=(2, 3, 2, 5, 24), **changes):
    b, _, h, w, c = size
    steps = {"x": new(*size), "bias": new(c), "residual": new(*size), "norm_weight": new(c)}
    steps |= {"silu": True, "cache": new(b, 2, h, w, c), "history": 2, "padding": 0}
    return steps | {"keep_sum": True} | changes


def definition(
    x,
    bias=None,
    residual=None,
    norm_weight=None,
    silu=False,
    cache=None,
    history=0,
    padding=0,
    keep_sum=False,
):
    """In float64, and with nothing of the reference."""

    def merged(video):
        pairs = video.flatten(5, 6).flatten(3, 4).flatten(1, 2) if video.ndim == 8 else video
        return pairs.double()

    y = total = (
        merged(x) + (0 if bias is None else bias) + (0 if residual is None else merged(residual))
    )
    b, t, h, w, c = y.shape
    if norm_weight is not None:
        y = F.rms_norm(y, (c,), norm_weight.double(), eps=1e-300)
    frames = y.new_zeros(b, history + t, h + padding, w + padding, c)
    frames[:, history:, :h, :w] = y * y.sigmoid() if silu else y
    if cache is not None:
        frames[:, history - cache.shape[1] : history] = cache
    return frames, frames[:, t:], total[:, : t if keep_sum else 0]


def check(name, **inputs):
    dtype = inputs["x"].dtype
    with ops_interpreted(name == "interpreter"):
        found = layout.conv_input_ndhwc(**inputs)
    for result, wanted in zip(found, definition(**inputs), strict=True):
        assert (result.shape, result.dtype, result.is_contiguous()) == (wanted.shape, dtype, True)
        if wanted.numel():
            worst = errors.measure(result, errors.Truth(wanted, dtype, 1e-6)).max_ulp
            assert worst <= (8 if dtype == torch.float32 else 1)


@every_backend
@pytest.mark.parametrize(
    "dtype", [slow(torch.float16), torch.bfloat16, slow(torch.float32)], ids=str
)
@pytest.mark.parametrize(
    "channels", [slow(1), 3, slow(12), 96, slow(160), slow(232), slow(1024), slow(8192)]
)
def test_channels(name, dtype, channels):
    width = 37 if channels < 1024 else 2
    check(name, **every_step(maker(device_of(name), dtype), (1, 1, 1, width, channels)))


@every_backend
@pytest.mark.parametrize("absent", ["bias", "residual", "norm_weight", "silu", "cache", "keep_sum"])
def test_each_step_is_optional(name, absent):
    inputs = every_step(maker(device_of(name)), (1, 1, 1, 5, 8))
    del inputs[absent]
    check(name, **inputs)


@every_backend
@pytest.mark.parametrize(
    ("frames", "history", "cached", "padding"),
    [(1, 0, 0, 0), (1, 2, 1, 0), (3, 2, 2, 0), (2, 1, 1, 1), slow(1, 3, 0, 2), (0, 2, 1, 0)],
)
def test_history_and_padding(name, frames, history, cached, padding):
    new = maker(device_of(name))
    cache = new(2, cached, 1 + padding, 5 + padding, 8)
    changes = {"cache": cache, "history": history, "padding": padding}
    check(name, **every_step(new, (2, frames, 1, 5, 8), **changes))


@every_backend
def test_views_that_upsample_and_shuffle(name):
    new = maker(device_of(name))
    nearest = new(2, 1, 1, 1, 1, 3, 1, 8).expand(2, 1, 2, 1, 3, 3, 2, 8)
    shuffled = new(2, 1, 3, 2, 2, 3, 8).permute(0, 3, 1, 2, 4, 5, 6)[:, :, 0, None, None]
    for x, residual in itertools.permutations(
        [nearest, shuffled, new(2, 2, 3, 6, 16)[..., ::2]], 2
    ):
        check(name, x=x, residual=residual, keep_sum=True)


@every_backend
def test_fp32_parameters_beside_16_bit_video(name):
    new, wide = maker(device_of(name)), every_step(maker(device_of(name), torch.float32))
    check(name, **wide | {"x": new(*wide["x"].shape), "cache": None})


@every_backend
def test_special_pixels_spoil_no_other(name):
    x = torch.tensor([[0, 0], [1e-20, 0], [torch.nan, 1], [torch.inf, 1], [3, -4], [-1e4, 0]])
    inputs = every_step(torch.ones, (1, 1, 1, 6, 2), x=x.view(1, 1, 1, 6, 2), bias=None)
    inputs |= {"residual": None, "norm_weight": torch.tensor([100.0, 1])}
    wanted = reference.conv_input_ndhwc(**inputs)
    assert wanted[0][0, 2, 0].isnan().sum(1).tolist() == [0, 0, 2, 1, 0, 0]
    moved = {k: v.to(device_of(name)) if torch.is_tensor(v) else v for k, v in inputs.items()}
    with ops_interpreted(name == "interpreter"):
        found = layout.conv_input_ndhwc(**moved)
    torch.testing.assert_close(
        [t.cpu() for t in found], wanted, equal_nan=True, rtol=1e-6, atol=1e-30
    )


@pytest.mark.parametrize("size", [(0, 1, 2, 2, 4), (1, 1, 0, 2, 4), (1, 1, 2, 2, 0)])
def test_empty(device, size):
    frames, cache, total = layout.conv_input_ndhwc(**every_step(maker(device), size))
    assert (frames.shape[1], cache.shape[1], total.shape) == (3, 2, size)


def test_the_results_share_no_memory(device):
    x = maker(device, torch.float32)(1, 2, 2, 2, 4)
    results = layout.conv_input_ndhwc(x, history=2, keep_sum=True)
    assert len({tensor.untyped_storage().data_ptr() for tensor in (x, *results)}) == 4


def test_chunks_give_the_causal_convolution_of_the_whole(device):
    video, weight = torch.randn(2, 4, 7, 5, 6).double(), torch.randn(3, 4, 3, 3, 3).double()
    cache, results = None, []
    for chunk in video.float().to(device).movedim(1, 4).split([1, 1, 4, 1], 1):
        frames, cache, _ = layout.conv_input_ndhwc(chunk, cache=cache, history=2)
        results.append(F.conv3d(frames.movedim(4, 1).double().cpu(), weight, padding=(0, 1, 1)))
    wanted = F.conv3d(F.pad(video, (1, 1, 1, 1, 2, 0)), weight)
    torch.testing.assert_close(torch.cat(results, 2), wanted, atol=1e-5, rtol=0)


def gradients(function, inputs):
    leaves = [value.requires_grad_() for value in inputs.values() if torch.is_tensor(value)]
    results = function(**inputs)
    torch.manual_seed(1)
    loss = sum((each * torch.randn(each.shape, device=each.device)).sum() for each in results)
    return torch.autograd.grad(loss, leaves)


@pytest.mark.unsanitized
@pytest.mark.parametrize("is_compiled", [False, slow(True)])
def test_gradients_of_every_result_reach_every_input(device, is_compiled):
    inputs, function = every_step(maker(device, torch.float32)), layout.conv_input_ndhwc
    if is_compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    found, wanted = gradients(function, inputs), gradients(definition, inputs)
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_opcheck(device):
    new = maker(device, torch.float32)
    for op, inputs in (
        ("conv_input_ndhwc", tuple(every_step(new).values())),
        ("conv_input_ndhwc", (new(1, 1, 2, 2, 4), None, None, None, False, None, 0, 1, False)),
        ("avg_pool3d_channels_ndhwc_functional", (new(2, 3, 4, 4, 4), 8, 2, 2, 4)),
    ):
        verdicts = torch.library.opcheck(getattr(torch.ops.fastkern, op), inputs)
        assert set(verdicts.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("x", lambda x: x[0], ValueError, r"x must have shape \(B, T, H, W, C\) or"),
        ("x", lambda x: x.double(), TypeError, "x must have dtype"),
        ("x", lambda x: x.new_empty(1, 1, 1, 1, 8193), ValueError, "at most 8192 channels"),
        ("bias", lambda bias: bias[1:], ValueError, r"bias must have shape \(24,\), got \(23,\)"),
        ("bias", lambda bias: 1.0, TypeError, "bias must be a tensor"),
        ("norm_weight", lambda weight: weight.int(), TypeError, "norm_weight must have dtype"),
        ("norm_weight", lambda weight: weight.to("meta"), ValueError, "must be on device"),
        ("residual", lambda residual: residual[:, 1:], ValueError, "residual must have shape"),
        ("residual", lambda residual: residual.to("meta"), ValueError, "must be on device"),
        ("cache", lambda cache: cache[1:], ValueError, "cache must have shape"),
        ("cache", lambda cache: cache.float(), TypeError, "cache must have dtype"),
        ("history", lambda _: 1, ValueError, "at most history = 1 frames, got 2"),
        ("history", lambda _: -1, ValueError, "history must be at least 0, got -1"),
        ("padding", lambda _: 1, ValueError, r"cache must have shape \(2, 2, 3, 6, 24\)"),
        ("padding", lambda _: 0.5, TypeError, "padding must be of type int"),
    ],
)
def test_bad_input(device, name, change, error, message):
    inputs = every_step(maker(device))
    layout.conv_input_ndhwc(**inputs)
    with pytest.raises(error, match=message):
        layout.conv_input_ndhwc(**inputs | {name: change(inputs[name])})


@every_backend
@pytest.mark.parametrize(
    ("ft", "fs", "group"),
    [(1, 1, 1), (1, 2, 4), (2, 2, 4), slow(1, 2, 8), slow(2, 2, 3), slow(3, 1, 2)],
)
def test_pooling_equals_that_of_channels_first(name, ft, fs, group):
    x = maker(device_of(name))(2, 3, fs, 5 * fs, 24)
    counts = 24 * ft * fs * fs // group, ft, fs, group
    wanted = reference.avg_pool3d_channels(x.movedim(4, 1), *counts).movedim(1, 4)
    out = x.new_full((*wanted.shape, 2), torch.nan)[..., 0]
    with ops_interpreted(name == "interpreter"):
        assert_identical(layout.avg_pool3d_channels_ndhwc(x, *counts), wanted)
        assert_identical(layout.avg_pool3d_channels_ndhwc(x, *counts, out=out), wanted)


def test_pooling_has_a_gradient_and_checks_its_input(device):
    x = torch.randn(1, 3, 2, 4, 4, device=device, requires_grad=True)
    layout.avg_pool3d_channels_ndhwc(x, 8, 2, 2, 4).sum().backward()
    assert x.grad.eq(0.25).all()
    with pytest.raises(ValueError, match="= 32, got 28"):
        layout.avg_pool3d_channels_ndhwc(x, 7, 2, 2, 4)
    with pytest.raises(ValueError, match="multiples of factor_s = 2, got 2x3"):
        layout.avg_pool3d_channels_ndhwc(x[:, :, :, 1:], 8, 2, 2, 4)


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_no_size_and_no_choice_of_steps_compiles():
    with variants() as seen:
        for b, t, h, w in [(1, 1, 1, 1), (1, 4, 45, 45), (3, 2, 30, 52), (9, 81, 1080, 1920)]:
            layout.conv_input_ndhwc(**every_step(blank, (b, t, h, w, 96)))
            layout.conv_input_ndhwc(blank(b, t, 1, h, 2, w, 2, 96), padding=1)
            layout.avg_pool3d_channels_ndhwc(blank(b, t, 2 * h, 2 * w, 96), 192, 2, 2, 4)
    assert len(seen) == 2


def test_too_many_pixels_are_refused():
    with variants(), pytest.raises(ValueError, match=r"fewer than 2\*\*31 pixels"):
        layout.conv_input_ndhwc(blank(2**11, 2**10, 2**10, 1, 1))


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize("channels", [96, 160, 1024, 8192])
def test_every_access_takes_16_bytes(gpu, channels):
    inputs = every_step(blank, (1, 4, 45, 45, channels)).values()
    (launch,) = planned(channels_last._CONV_INPUT, gpu, *inputs)
    accesses = re.findall(r"(?:ld|st)\.global\S*", checked_ptx(launch, gpu))
    assert set(accesses) == {"ld.global.v4.b32", "st.global.v4.b32"}


@pytest.mark.slow
def test_strided_channels_are_never_taken_for_a_vector():
    x = blank(1, 4, 6, 8, 128)[..., ::2]
    inputs = every_step(lambda *shape: blank(*shape, 2)[..., 0], x.shape).values()
    for op, given in (
        (channels_last._CONV_INPUT, inputs),
        (channels_last._POOL, (x, 128, 2, 2, 4)),
    ):
        (launch,) = planned(op, H100, *given)
        assert set(re.findall(r"ld\.global\S*", checked_ptx(launch, H100))) == {"ld.global.b16"}


@pytest.mark.gpu
@pytest.mark.parametrize("size", [(2, 4, 60, 104, 96), (1, 2, 45, 45, 160), (1, 1, 30, 52, 1024)])
def test_real_sizes(size):
    inputs = every_step(maker("cuda"), size)
    check("cuda", **inputs)
    counts = inputs["x"][:, :, :30, :44], 2 * size[4], 2, 2, 4
    wanted = reference.avg_pool3d_channels_ndhwc(*counts)
    assert_identical(layout.avg_pool3d_channels_ndhwc(*counts), wanted)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_graphs_and_memory():
    inputs = every_step(maker("cuda"))
    held = sum(result.nbytes for result in layout.conv_input_ndhwc(**inputs))
    assert memory.peak_bytes(lambda: layout.conv_input_ndhwc(**inputs)) == held
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layout.conv_input_ndhwc(**inputs)
    inputs["x"].normal_()
    graph.replay()
    torch.testing.assert_close(results, layout.conv_input_ndhwc(**inputs), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_more_than_2_to_the_31_elements():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 40e9:
        pytest.skip("needs 40 GB of GPU memory")
    x = torch.randn(9, 2, 1024, 2048, 64, dtype=torch.bfloat16, device="cuda")
    frames, cache, total = layout.conv_input_ndhwc(x, cache=x, history=2, keep_sum=True)
    assert all(torch.equal(each, x) for each in (*frames.chunk(2, 1), cache, total))
    pooled = layout.avg_pool3d_channels_ndhwc(x, 128, 2, 2, 4)
    assert torch.equal(pooled[-1:], reference.avg_pool3d_channels_ndhwc(x[-1:], 128, 2, 2, 4))
