"""`causal_conv3d_ndhwc`."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from benchmarks.harness import errors
from fastkern import layout
from fastkern.layout import channels_last
from fastkern.runtime import cuda_source
from tests.backends import BACKENDS, ops_interpreted
from tests.layout.support import maker, slow
from tests.machine_code import H100, check_plan, variants

every_backend = pytest.mark.parametrize("name", BACKENDS)
OUTPUTS = [16, 32, 64, 96, 128, 160, 192, 256]


def new_on(name, dtype=torch.bfloat16):
    return maker("cuda" if name == "cuda" else "cpu", dtype)


def blank(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def every_step(new, size=(1, 1, 2, 3, 8), outputs=8, taps=3, cached=2, **changes):
    b, t, h, w, c = size
    steps = {"x": new(*size), "weight": new(outputs, c, taps, 3, 3) * (9 * taps * c) ** -0.5}
    steps |= {"cache": new(b, cached, h, w, c), "bias": new(outputs)}
    steps |= {"residual": new(b, t, h, w, outputs)}
    steps |= {"norm_weight": new(outputs) if outputs <= 256 else None}
    return steps | {"silu": True, "keep_cache": True, "keep_sum": True} | changes


def definition(
    x,
    weight,
    cache=None,
    bias=None,
    residual=None,
    norm_weight=None,
    silu=False,
    keep_cache=True,
    keep_sum=False,
):
    """In float64, tap by tap, and with nothing of the reference."""
    (_, t, h, w, _), taps = x.shape, weight.shape[2]
    known = (x if cache is None else torch.cat([cache, x], 1)).double()
    padded = F.pad(known, (0, 0, 1, 1, 1, 1, t + taps - 1 - known.shape[1], 0))
    y = total = sum(
        padded[:, i : i + t, j : j + h, k : k + w] @ weight[:, :, i, j, k].double().T
        for i, j, k in itertools.product(range(taps), range(3), range(3))
    ) + sum(each.double() for each in (bias, residual) if each is not None)
    if norm_weight is not None:
        y = F.rms_norm(y, norm_weight.shape, norm_weight.double(), eps=1e-300)
    kept = min(taps - 1, known.shape[1]) * keep_cache
    return (
        y * y.sigmoid() if silu else y,
        known[:, known.shape[1] - kept :],
        total[:, : t * keep_sum],
    )


def check(name, **inputs):
    dtype = inputs["x"].dtype
    with ops_interpreted(name == "interpreter"):
        found = layout.causal_conv3d_ndhwc(**inputs)
    exact = definition(**inputs)
    for result, wanted in zip(found, exact, strict=True):
        assert (result.shape, result.dtype, result.is_contiguous()) == (wanted.shape, dtype, True)
        if wanted.numel():
            assert errors.measure(result, errors.Truth(wanted, dtype, 2e-4)).max_ulp <= 1
    assert torch.equal(found.cache.double(), exact[1])


@every_backend
@pytest.mark.parametrize(
    ("channels", "outputs"),
    [(3, 3), *(slow(8, n) for n in OUTPUTS), slow(20, 12), slow(72, 24), slow(8, 91), slow(8, 328)],
)
def test_channels(name, channels, outputs):
    check(name, **every_step(new_on(name), (1, 1, 2, 3, channels), outputs, cached=1))


@every_backend
@pytest.mark.slow
def test_fp16_and_several_tiles(name):
    check(name, **every_step(new_on(name, torch.float16), (2, 1, 17, 18, 24), cached=1))


@every_backend
@pytest.mark.parametrize(
    "absent", ["cache", "bias", "residual", "norm_weight", "silu", "keep_cache", "keep_sum"]
)
def test_each_step_is_optional(name, absent):
    inputs = every_step(new_on(name), cached=1)
    inputs[absent] = False if inputs[absent] is True else None
    check(name, **inputs)


@every_backend
@pytest.mark.parametrize("channels", [8, slow(3)])
@pytest.mark.parametrize(
    ("frames", "taps", "cached"), [(1, 3, 2), (3, 3, 0), slow(2, 3, 1), (2, 2, 1), (1, 1, 0)]
)
def test_history(name, channels, frames, taps, cached):
    check(name, **every_step(new_on(name), (1, frames, 2, 3, channels), 8, taps, cached))


@every_backend
@pytest.mark.parametrize("step", [1, slow(2)])
def test_strides(name, step):
    def spread(*shape):
        index = (*[slice(1, None)] * (len(shape) - 1), slice(None, step * shape[-1], step))
        return new_on(name)(*(size + 1 for size in shape[:-1]), 2 * shape[-1])[index]

    inputs = every_step(spread, (2, 1, 2, 3, 8))
    check(name, **inputs | {"weight": inputs["weight"].movedim(1, 4).contiguous().movedim(4, 1)})


@every_backend
def test_a_nan_reaches_only_its_neighbours_and_zeros_stay_zero(name):
    inputs = every_step(new_on(name), (1, 1, 4, 5, 8), cache=None, bias=None, residual=None)
    inputs["x"].zero_()[0, 0, 0, 4, 7] = torch.nan
    with ops_interpreted(name == "interpreter"):
        frames = layout.causal_conv3d_ndhwc(**inputs).frames[0, 0]
    assert frames[:2, 3:].isnan().all()
    assert not frames[2:].any()
    assert not frames[:, :3].any()


def test_chunks_give_the_whole_video(device):
    inputs = every_step(maker(device), (1, 6, 3, 5, 8))
    video, weight, cache, parts = inputs["x"], inputs["weight"], None, []
    for x in video.split([1, 1, 4], 1):
        frames, cache, _ = layout.causal_conv3d_ndhwc(x, weight, cache)
        parts.append(frames)
    whole = layout.causal_conv3d_ndhwc(video, weight).frames
    torch.testing.assert_close(torch.cat(parts, 1), whole)


def test_gradients(device):
    inputs = every_step(maker(device))
    leaves = [each.requires_grad_() for each in inputs.values() if torch.is_tensor(each)]
    found, wanted = (
        torch.autograd.grad(sum(each.double().square().sum() for each in call(**inputs)), leaves)
        for call in (layout.causal_conv3d_ndhwc, definition)
    )
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": blank(1, 1, 2, 3, 8).float()}, TypeError, "x must .*float32"),
        ({"x": blank(1, 2, 3, 8)}, ValueError, r"x must have shape \(B, T, H, W, C\)"),
        ({"x": blank(1, 0, 2, 3, 8)}, ValueError, "x must have a frame"),
        ({"weight": blank(8, 8, 3, 3, 3).half()}, TypeError, "weight must .*float16"),
        ({"weight": blank(8, 8, 3, 1, 1)}, ValueError, r"weight must .*\(8, 8, 3, 3, 3\)"),
        ({"weight": blank(8, 4, 3, 3, 3)}, ValueError, r"weight must .*\(8, 8, 3, 3, 3\)"),
        ({"weight": blank(8, 8, 4, 3, 3)}, ValueError, "1 to 3 frames"),
        ({"weight": blank(0, 8, 3, 3, 3)}, ValueError, "1 to 8192 outputs"),
        ({"cache": blank(1, 3, 2, 3, 8)}, ValueError, "fewer frames than weight's 3, got 3"),
        ({"cache": blank(1, 2, 3, 2, 8)}, ValueError, r"cache must .*\(1, 2, 2, 3, 8\)"),
        ({"bias": blank(7)}, ValueError, r"bias must .*\(8,\)"),
        ({"bias": torch.zeros(8).bfloat16()}, ValueError, "bias must .*cpu"),
        ({"residual": blank(1, 1, 2, 3, 4)}, ValueError, r"residual must .*\(1, 1, 2, 3, 8\)"),
        ({"outputs": 264, "norm_weight": blank(264)}, ValueError, "at most 256 channels, got 264"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        layout.causal_conv3d_ndhwc(**every_step(blank, **changes))


def test_no_size_and_no_choice_of_steps_compiles():
    with variants() as seen:
        for size in [(1, 1, 1, 1), (1, 4, 45, 45), (9, 81, 1080, 1920)]:
            inputs = every_step(blank, (*size, 96), 96)
            layout.causal_conv3d_ndhwc(**inputs)
            layout.causal_conv3d_ndhwc(inputs["x"], inputs["weight"][:, :, 1:], keep_cache=False)
    assert len(seen) == 3


def test_too_many_tiles_are_refused():
    with variants(), pytest.raises(ValueError, match=r"at most 2\*\*30 tiles"):
        layout.causal_conv3d_ndhwc(blank(2**16, 2**15, 1, 1, 8), blank(8, 8, 3, 3, 3))


@pytest.mark.slow
@pytest.mark.parametrize("outputs", OUTPUTS)
def test_each_tile_compiles_and_fits(outputs):
    inputs = every_step(blank, (1, 4, 45, 45, 96), outputs).values()
    check_plan(channels_last._CAUSAL_CONV, H100, *inputs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("size", "outputs"),
    [
        ((2, 4, 60, 104, 96), 96),
        ((1, 4, 60, 104, 96), 3),
        ((1, 4, 45, 45, 12), 160),
        ((1, 2, 45, 45, 384), 192),
        ((1, 2, 45, 45, 256), 256),
        ((1, 1, 30, 52, 1024), 1024),
    ],
)
def test_real_sizes(size, outputs):
    check("cuda", **every_step(maker("cuda"), size, outputs))


@pytest.mark.gpu
def test_the_form_for_other_gpus(monkeypatch):
    def as_if_newer(launch, arch):
        seen.append(launch.kernel.name)
        return real(launch, 100 if arch == 90 else arch)

    real, seen = cuda_source.translation_unit, []
    monkeypatch.setattr(cuda_source, "translation_unit", as_if_newer)
    check("cuda", **every_step(maker("cuda"), (1, 2, 19, 21, 72), 96))
    assert "causal_conv.cu" in seen


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_graphs():
    inputs = every_step(maker("cuda"), (1, 4, 120, 208, 96), 96)
    layout.causal_conv3d_ndhwc(**inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = layout.causal_conv3d_ndhwc(**inputs)
    inputs["x"].normal_()
    graph.replay()
    torch.testing.assert_close(results, layout.causal_conv3d_ndhwc(**inputs), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_more_than_2_to_the_31_elements():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 16e9:
        pytest.skip("needs 16 GB of GPU memory")
    x = torch.randn(17, 2, 1024, 2048, 32, dtype=torch.bfloat16, device="cuda")
    weight = maker("cuda")(32, 32, 3, 3, 3)
    frames, cache, _ = layout.causal_conv3d_ndhwc(x, weight, x, residual=x)
    last = layout.causal_conv3d_ndhwc(x[-1:], weight, x[-1:], residual=x[-1:])
    assert torch.equal(frames[-1:], last.frames)
    assert torch.equal(cache[-1:], x[-1:])
