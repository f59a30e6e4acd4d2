"""Every gradient of a prefill against float64: portable, interpreted and on a GPU."""

import copy
from contextlib import contextmanager
from itertools import accumulate

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastkern.mamba3 import Mamba3Cache, ops
from fastkern.mamba3.checks import prefill as checks
from fastkern.mamba3.planning import backward as planning
from tests.backends import BACKENDS, interpreter, ops_interpreted
from tests.machine_code import H100
from tests.mamba3.support import MIMO, SISO, both_kinds, make, slow, tokens, truth

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
PIECES = ("z", "x", "B", "C", "dt", "a", "trap", "angles")


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


def device_of(backend):
    return "cuda" if backend == "cuda" else "cpu"


@contextmanager
def running_on(backend):
    if backend != "interpreter":
        yield
        return
    with interpreter().every_op() as launched:
        yield
    assert "keys_backward_kernel" in {launch.name for launch in launched}


def gradients(mixer, results, **inputs):
    """Those of a random sum of the results, by name. Each piece of `in_proj` stands alone."""
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    leaves = inputs | dict(mixer.named_parameters())
    found = dict(
        zip(leaves, torch.autograd.grad(results, [*leaves.values()], weights), strict=True)
    )
    pieces = found.pop("in_proj.weight").split(list(mixer.sizes.pieces))
    return found | dict(zip(PIECES, pieces, strict=True))


def assert_all_near(found, wanted, tolerance):
    assert found.keys() == wanted.keys()
    scales = {name: exact.norm() for name, exact in wanted.items()}
    # These have one sum for each head, which may nearly cancel. A column of `in_proj` sums terms
    # of the same size.
    for name, piece in (("dt_bias", "dt"), ("D", "x")):
        scales[name] = max(scales[name], scales[piece] / wanted[piece].shape[1] ** 0.5)
    errors = {
        name: float((found[name].to(exact) - exact).norm() / scales[name].clamp(min=1e-30))
        for name, exact in wanted.items()
    }
    assert {name: error for name, error in errors.items() if not error <= tolerance} == {}


def in_float64(mixer, u):
    return copy.deepcopy(mixer).double(), u.detach().double().requires_grad_()


def exact_gradients(mixer, u, with_cache=True):
    mixer, u = in_float64(mixer, u)
    y, cache = truth(mixer, u)
    return gradients(mixer, [y, *cache] if with_cache else [y], u=u)


def check_gradients(backend, mixer, u, cuts, tolerance=None):
    """Each prefill continues the last one's cache, and the final cache has gradients too."""
    u, outputs, cache = u.requires_grad_(), [], None
    with running_on(backend):
        for piece in u.split(cuts, 1):
            y, cache = mixer(piece, cache)
            outputs.append(y)
        found = gradients(mixer, [torch.cat(outputs, 1), *cache], u=u)
    assert_all_near(found, exact_gradients(mixer, u), tolerance or TOLERANCE[u.dtype])


@pytest.mark.parametrize(
    ("config", "dtype", "cuts"),
    [
        (SISO, torch.float32, [33, 2]),
        slow(MIMO, torch.bfloat16, [3, 9]),
        slow(SISO, torch.bfloat16, [129, 64]),
        slow(SISO, torch.float16, [33, 2]),
        slow(MIMO, torch.float32, [16, 9]),
        slow(MIMO, torch.float16, [3, 9]),
    ],
    ids=lambda value: "MIMO" if value is MIMO else "SISO" if value is SISO else str(value),
)
def test_dtypes(backend, config, dtype, cuts):
    mixer = make(config, device_of(backend), dtype)
    check_gradients(backend, mixer, tokens(mixer, 1, sum(cuts)), cuts)


@pytest.mark.parametrize(
    "config",
    [
        {"d_model": 9, "d_state": 46, "headdim": 9, "is_mimo": True, "mimo_rank": 3},
        slow({"d_model": 15, "d_state": 10, "headdim": 5, "ngroups": 3, "is_outproj_norm": True}),
        slow({"d_model": 3, "d_state": 2, "headdim": 3, "rope_fraction": 1.0}),
        slow(SISO | {"d_state": 70, "rope_fraction": 1.0}),
        slow(SISO | {"is_mimo": True, "mimo_rank": 1, "ngroups": 2, "a_activation": "softplus"}),
        slow(SISO | {"is_mimo": True, "mimo_rank": 16, "expand": 1}),
        slow({"d_model": 40, "headdim": 80, "d_state": 32, "is_outproj_norm": True}),
        slow(SISO | {"A_floor": 0.9}),
    ],
    ids=["odd MIMO", "odd", "smallest", "all turned", "rank 1", "rank 16", "wide head", "floor"],
)
def test_sizes(backend, config):
    mixer = make(config, device_of(backend))
    check_gradients(backend, mixer, tokens(mixer, 1, 6), [1, 5])


@pytest.mark.slow
@pytest.mark.parametrize("is_mimo", [False, True])
def test_the_tiles_of_an_h100(monkeypatch, is_mimo):
    tiling = planning.tiling
    monkeypatch.setattr(planning, "tiling", lambda _, *layer: tiling(H100, *layer))
    mixer = make({"d_model": 64, "is_mimo": is_mimo}, "cpu", torch.bfloat16)
    cuts = [2, 18] if is_mimo else [2, 70]
    check_gradients("interpreter", mixer, tokens(mixer, 1, sum(cuts)), cuts)


@pytest.mark.slow
@pytest.mark.parametrize(("pass_memory", "block_heads"), [(0, 16), (10**6, 2)])
def test_heads_in_several_passes_or_blocks(monkeypatch, pass_memory, block_heads):
    monkeypatch.setattr(planning, "_MAX_PASS_MEMORY", pass_memory)
    monkeypatch.setattr(planning, "_MAX_BLOCK_HEADS", block_heads)
    mixer = make(SISO | {"headdim": 4, "ngroups": 2}, "cpu")
    check_gradients("interpreter", mixer, tokens(mixer, 2, 3), [3])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.bfloat16, {"is_mimo": True}),
        (torch.bfloat16, {"is_mimo": True, "is_outproj_norm": True, "ngroups": 2}),
        (torch.bfloat16, {"is_mimo": True, "headdim": 96, "d_state": 200}),
        (torch.bfloat16, {"headdim": 32, "d_state": 64, "rope_fraction": 1.0}),
        (torch.float16, {}),
        (torch.float32, {"is_mimo": True}),
        (torch.float32, {"headdim": 128, "d_state": 256}),
    ],
    ids=str,
)
def test_real_sizes(dtype, options):
    mixer = make({"d_model": 384} | options, "cuda", dtype)
    check_gradients("cuda", mixer, tokens(mixer, 3, 380), [300, 77, 3])


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("d_model", [256, 384], ids=["Hopper's own", "any GPU's"])
def test_the_error_does_not_grow_with_the_length(d_model):
    mixer = make({"d_model": d_model}, "cuda", torch.bfloat16)
    u = tokens(mixer, 1, 8192).requires_grad_()
    y, cache = mixer(u)
    wide, wide_u = in_float64(mixer, u)
    exact, exact_cache = truth(wide, wide_u, mixer.in_proj(u))
    wanted = gradients(wide, [exact, *exact_cache], u=wide_u)
    assert_all_near(gradients(mixer, [y, *cache], u=u), wanted, TOLERANCE[u.dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("d_model", [1024, 384], ids=["Hopper's own", "any GPU's"])
@pytest.mark.parametrize("is_mimo", [False, True])
def test_every_run_gives_the_same_bits(d_model, is_mimo):
    mixer = make({"d_model": d_model, "is_mimo": is_mimo}, "cuda", torch.bfloat16)
    u = tokens(mixer, 4, 700).requires_grad_()
    first, *others = (gradients(mixer, [mixer(u)[0]], u=u) for _ in range(4))
    assert all(torch.equal(first[name], other[name]) for other in others for name in first)


def packed_gradients(mixer, u, cache, lengths):
    u, *state = (tensor.detach().requires_grad_() for tensor in (u, *cache))
    offsets = torch.tensor([0, *accumulate(lengths)], device=u.device)
    y, new = mixer(u, Mamba3Cache(*state) if state else None, offsets)
    leaves = {f"cache {i}": tensor for i, tensor in enumerate(state)}
    return gradients(mixer, [y, *new], u=u, **leaves)


@pytest.mark.parametrize(
    ("config", "lengths", "has_cache"),
    [
        (SISO | {"expand": 1}, [33, 0, 1], True),
        slow(SISO, [0, 31, 32, 2, 0], False),
        slow(MIMO, [7, 0, 10, 1], True),
    ],
)
def test_packed_sequences(backend, config, lengths, has_cache):
    mixer = make(config, device_of(backend))
    u = tokens(mixer, 1, sum(lengths))
    with torch.no_grad():
        cache = list(mixer(tokens(mixer, len(lengths), 3))[1]) if has_cache else []
    with running_on(backend):
        found = packed_gradients(mixer, u, cache, lengths)
    # The portable path in float64 runs each sequence by itself.
    wide, wide_u = in_float64(copy.deepcopy(mixer).cpu(), u.cpu())
    wanted = packed_gradients(wide, wide_u, [each.cpu().double() for each in cache], lengths)
    assert_all_near(found, wanted, TOLERANCE[u.dtype])


def set_piece(mixer, u, name, values):
    """Makes the first input channel set this piece of the projection, and nothing else."""
    with torch.no_grad():
        mixer.in_proj.weight[:, 0] = 0
        mixer.in_proj.weight.split(list(mixer.sizes.pieces))[PIECES.index(name)][:, 0] = 1
        u[0, :, 0] = torch.tensor(values).repeat(u.shape[1] // len(values))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a", [1e4, 1e4, -30, 2, -1e3]),
        slow("dt", [-200, -200, 4, 0, 6]),
        slow("trap", [-200, 200, 0, 200, -200]),
        slow("z", [-200, 200, 0, 1, -1]),
    ],
)
def test_saturated_terms(backend, name, values):
    mixer = make(SISO, device_of(backend))
    u = tokens(mixer, 1, 20)
    torch.nn.init.zeros_(mixer.dt_bias)
    set_piece(mixer, u, name, values)
    u.requires_grad_()
    with running_on(backend):
        found = gradients(mixer, [mixer(u)[0]], u=u)
    wanted = exact_gradients(mixer, u, with_cache=False)
    # That column multiplies the rounding errors by the huge input.
    for each in (found, wanted):
        each[name] = each[name][:, 1:]
    # Under strong decay, the gradient of a is a small difference of larger sums.
    assert_all_near(found, wanted, 1e-4)


@pytest.mark.slow
def test_autocast_and_checkpointing(backend):
    mixer = make(SISO, device_of(backend))
    u = tokens(mixer, 2, 9).requires_grad_()
    with running_on(backend):
        with torch.autocast(u.device.type, torch.bfloat16):
            y = checkpoint(lambda u: mixer(u)[0], u, use_reentrant=False)
        found = gradients(mixer, [y], u=u)
    assert {gradient.dtype for gradient in found.values()} == {torch.float32}
    assert_all_near(found, exact_gradients(mixer, u, with_cache=False), TOLERANCE[y.dtype])


@pytest.mark.unsanitized
@pytest.mark.parametrize("floors", [[1e-4], slow([0.5, 0.9])], ids=["static", "dynamic floor"])
def test_a_compiled_graph_runs_the_kernels(backend, floors):
    torch.compiler.reset()
    mixer = make(SISO, device_of(backend))
    compiled = torch.compile(mixer, fullgraph=True, backend="aot_eager")
    u = tokens(mixer, 1, 5).requires_grad_()
    for mixer.A_floor in floors:
        with running_on(backend):
            y, cache = compiled(u)
            found = gradients(mixer, [y, *cache], u=u)
        assert_all_near(found, exact_gradients(mixer, u), TOLERANCE[u.dtype])


@both_kinds
def test_second_derivatives(device, config):
    mixer = make(config, device)
    u = tokens(mixer, 1, 6).requires_grad_()
    wide, wide_u = in_float64(mixer, u)

    def of_the_gradient(mixer, u, y):
        return gradients(mixer, torch.autograd.grad(y.square().sum(), u, create_graph=True), u=u)

    wanted = of_the_gradient(wide, wide_u, truth(wide, wide_u)[0])
    assert_all_near(of_the_gradient(mixer, u, mixer(u)[0]), wanted, 3e-5)


def test_an_empty_batch_has_zero_gradients(backend):
    mixer = make(MIMO, device_of(backend))
    with ops_interpreted(backend == "interpreter"):
        mixer(tokens(mixer, 0, 3))[0].sum().backward()
    assert not any(parameter.grad.any() for parameter in mixer.parameters())


@pytest.mark.parametrize("offsets", [[-5, 2**40, 3], slow([7, 2**31 - 1, 3, 2**31])])
def test_offsets_that_were_not_checked_stay_in_bounds(monkeypatch, offsets):
    monkeypatch.setattr(checks, "offset_values", lambda _: None)
    mixer = make(SISO | {"expand": 1}, "cpu")
    u = tokens(mixer, 1, 10).requires_grad_()
    with running_on("interpreter"):
        y, _ = mixer(u, mixer.empty_cache(len(offsets) - 1), torch.tensor(offsets))
        y.sum().backward()
    assert u.grad.shape == u.shape


def prefill_and_gradients(device):
    mixer = make(SISO, device).requires_grad_(False)
    inputs = *mixer._layer(), mixer.in_proj(tokens(mixer, 1, 4)), None, *[None] * 4
    return inputs, [torch.randn_like(result) for result in ops.PREFILL(*inputs)]


def test_a_gradient_of_the_wrong_shape_is_refused(device):
    inputs, (d_y, *others) = prefill_and_gradients(device)
    with pytest.raises(ValueError, match=r"gradient of y must have shape \(1, 4, 32\)"):
        ops.BACKWARD(d_y[:, 1:], *others, *inputs)


def test_the_released_backward_op(device):
    inputs, upstream = prefill_and_gradients(device)
    found = torch.ops.fastkern.mamba3_prefill_backward(upstream, [1, 16], *inputs)
    leaves = inputs[1].requires_grad_(), inputs[16].requires_grad_()
    wanted = torch.autograd.grad(ops.PREFILL(*inputs), leaves, upstream)
    torch.testing.assert_close(tuple(found), wanted)
