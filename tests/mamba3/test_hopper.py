"""The kernels for the usual layer on Hopper, against float64: in the emulator and on a GPU."""

import copy
from contextlib import contextmanager
from itertools import accumulate
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from fastkern.mamba3 import Mamba3Mixer, ops
from fastkern.mamba3.checks import prefill as checks
from fastkern.mamba3.ops import training
from tests.backends import interpreter
from tests.machine_code import GPUS, H100, check_launch, planned
from tests.mamba3.support import assert_result, make, slow, tokens, truth
from tests.mamba3.test_backward import (
    TOLERANCE,
    assert_all_near,
    exact_gradients,
    gradients,
    in_float64,
    packed_gradients,
    set_piece,
)
from tests.mamba3.test_compilation import backward_launches, prefill_inputs

SISO = {"d_model": 32, "expand": 16}
MIMO = SISO | {"is_mimo": True}
FORWARD = {"chunk_terms.cu", "chunk_scan.cu"}
BACKWARD = {"chunk_terms.cu", "chunk_states.cu", "chunk_gradients.cu"}
# So few multiprocessors that a block takes several heads and several chunks.
SMALL_HOPPER = H100._replace(multiprocessors=2)


@pytest.fixture(params=["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return "cuda" if request.param == "cuda" else "cpu"


@contextmanager
def running_on(device, kernels):
    if device == "cuda":
        yield
        return
    on_hopper = mock.patch.object(training, "_gpu_of", return_value=GPUS[90])
    with on_hopper, interpreter().every_op(SMALL_HOPPER) as launched:
        yield
    assert kernels <= {launch.name for launch in launched}


@pytest.mark.parametrize(
    ("config", "batch", "cuts"),
    [
        slow(SISO, 1, [66, 3]),
        slow(MIMO, 1, [17, 16]),
        slow(MIMO | {"mimo_rank": 2, "ngroups": 2, "a_activation": "softplus"}, 2, [1, 35]),
        slow(MIMO | {"mimo_rank": 1, "A_floor": 0.9}, 1, [130]),
    ],
    ids=["SISO", "MIMO", "rank 2", "rank 1"],
)
def test_results_and_gradients(device, config, batch, cuts):
    mixer = make(config, device, torch.bfloat16)
    u, outputs, cache = tokens(mixer, batch, sum(cuts)).requires_grad_(), [], None
    with running_on(device, FORWARD | BACKWARD):
        for piece in u.split(cuts, 1):
            y, cache = mixer(piece, cache)
            outputs.append(y)
        y = torch.cat(outputs, 1)
        found = gradients(mixer, [y, *cache], u=u)
    with torch.no_grad():
        assert_result((y, cache), truth(mixer, u))
    assert_all_near(found, exact_gradients(mixer, u), TOLERANCE[u.dtype])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "lengths", "has_cache"), [(SISO, [0, 65, 2, 0], False), (MIMO, [7, 0, 33, 1], True)]
)
def test_packed_sequences(device, config, lengths, has_cache):
    mixer = make(config, device, torch.bfloat16)
    u = tokens(mixer, 1, sum(lengths))
    offsets = torch.tensor([0, *accumulate(lengths)], device=device)
    wide, wide_u = in_float64(copy.deepcopy(mixer).cpu(), u.cpu())
    with torch.no_grad():
        cache = mixer(tokens(mixer, len(lengths), 3))[1] if has_cache else None
    wide_cache = [each.cpu().double() for each in cache or []]
    with running_on(device, FORWARD | BACKWARD):
        found = packed_gradients(mixer, u, cache or [], lengths)
        result = mixer(u, cache, offsets)
    assert_all_near(found, packed_gradients(wide, wide_u, wide_cache, lengths), TOLERANCE[u.dtype])
    exact = wide(wide_u, cache and type(cache)(*wide_cache), offsets.cpu())
    assert_result(result, (exact[0].to(device), [each.to(device) for each in exact[1]]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a", [1e4, 1e4, -30, 2, -1e3]),
        ("dt", [-200, -200, 1, 0, -6]),
        ("trap", [-200, 200, 0, 200, -200]),
        ("z", [-200, 200, 0, 1, -1]),
    ],
)
def test_saturated_terms(device, name, values):
    mixer = make(SISO, device, torch.bfloat16)
    u = tokens(mixer, 1, 70)
    set_piece(mixer, u, name, values)
    u.requires_grad_()
    with running_on(device, FORWARD | BACKWARD):
        y, cache = mixer(u)
        found = gradients(mixer, [y], u=u)
    assert_result((y, cache), truth(mixer, u))
    wanted = exact_gradients(mixer, u, with_cache=False)
    # That column multiplies the rounding errors by the huge input.
    for each in (found, wanted):
        each[name] = each[name][:, 1:]
    assert_all_near(found, wanted, TOLERANCE[u.dtype])


@pytest.mark.slow
def test_saving_the_states_changes_no_bit(device):
    mixer = make(SISO, device, torch.bfloat16)
    u = tokens(mixer, 1, 66).requires_grad_()

    def of(forward):
        y, *cache = forward(u)
        return cache[1].grad_fn.name(), gradients(mixer, [y, *cache], u=u)

    def plain(u):
        y, cache = mixer(u)
        return y, *cache

    with running_on(device, FORWARD | BACKWARD):
        name, saving = of(plain)
        _, checkpointed = of(lambda u: checkpoint(plain, u, use_reentrant=False))
        with mock.patch.object(training, "_saves", return_value=False):
            other_name, recomputing = of(plain)
    assert (name, other_name) == ("Mamba3SavingPrefillBackward", "Mamba3PrefillBackward")
    for found in (saving, checkpointed):
        torch.testing.assert_close(found, recomputing, rtol=0, atol=0)


@pytest.mark.slow
def test_second_derivatives_of_a_saving_prefill(device):
    mixer = make(SISO, device, torch.bfloat16)
    u = tokens(mixer, 1, 6).requires_grad_()
    wide, wide_u = in_float64(mixer, u)

    def of_the_gradient(mixer, u, y):
        return gradients(mixer, torch.autograd.grad(y.sum(), u, create_graph=True), u=u)

    with running_on(device, FORWARD):
        y = mixer(u)[0]
    wanted = of_the_gradient(wide, wide_u, truth(wide, wide_u)[0])
    assert_all_near(of_the_gradient(mixer, u, y), wanted, 2 * TOLERANCE[u.dtype])


def test_what_the_saving_ops_refuse():
    pytest.importorskip("triton")
    inputs = prefill_inputs(Mamba3Mixer(**MIMO, dtype=torch.bfloat16).requires_grad_(False))
    with pytest.raises(ValueError, match="of the usual SISO layer on Hopper"):
        planned(training.SAVING_PREFILL, GPUS[90], *inputs)
    *results, saved = training.SAVING_PREFILL(*inputs)
    with pytest.raises(ValueError, match="saved must have shape"):
        training.SAVED_BACKWARD(saved[1:], *results, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("offsets", [[-5, 2**40, 3], [17, 2**31 - 1, 3, 2**31]])
def test_offsets_that_were_not_checked_stay_in_bounds(monkeypatch, offsets):
    monkeypatch.setattr(checks, "offset_values", lambda _: None)
    mixer = make(MIMO, "cpu", torch.bfloat16)
    u = tokens(mixer, 1, 20).requires_grad_()
    with running_on("cpu", FORWARD | BACKWARD):
        y, _ = mixer(u, mixer.empty_cache(len(offsets) - 1), torch.tensor(offsets))
        y.sum().backward()
    assert u.grad.shape == u.shape


@pytest.mark.gpu
@pytest.mark.parametrize("is_mimo", [False, True])
def test_blocks_that_take_many_heads_and_chunks(is_mimo):
    mixer = make({"d_model": 768, "is_mimo": is_mimo}, "cuda", torch.bfloat16)
    u = tokens(mixer, 70, 130).requires_grad_()
    found = gradients(mixer, [mixer(u)[0]], u=u)
    wide, wide_u = copy.deepcopy(mixer).float(), u.detach().float().requires_grad_()
    # The other kernels, which the other tests hold to 1e-5.
    assert_all_near(found, gradients(wide, [wide(wide_u)[0]], u=wide_u), TOLERANCE[u.dtype])


def own_launches(gpu, dtype=torch.bfloat16, **options):
    pytest.importorskip("triton")
    mixer = Mamba3Mixer(**{"d_model": 1024} | options, dtype=dtype)
    launches = planned(ops.PREFILL, gpu, *prefill_inputs(mixer)) + backward_launches(mixer, gpu)
    return [launch for launch in launches if launch.is_cuda_cpp]


def test_which_layers_they_take():
    assert {launch.kernel.name for launch in own_launches(H100)} == FORWARD | BACKWARD
    assert not own_launches(GPUS[100])
    assert not own_launches(H100, torch.float16)
    for other in ({"d_model": 384}, {"is_outproj_norm": True}, {"rope_fraction": 1.0}):
        assert not own_launches(H100, **other)


@pytest.mark.slow
@pytest.mark.parametrize("rank", [1, 2, 4])
def test_they_fit_and_do_not_spill(rank):
    for launch in own_launches(H100, is_mimo=rank > 1, mimo_rank=rank):
        check_launch(launch, H100)
