"""The mixer as a PyTorch module, and its cache."""

import copy
import io
import pickle
import warnings

import pytest
import torch
from torch import nn

from benchmarks.harness import memory
from fastkern.mamba3 import Mamba3Cache, Mamba3Mixer
from tests.mamba3.support import (
    MIMO,
    SISO,
    assert_near,
    assert_result,
    both_kinds,
    decoded,
    make,
    slow,
    tokens,
    truth,
)


def test_initial_parameters():
    mixer = Mamba3Mixer(1024, is_mimo=True, dtype=torch.bfloat16, layer_idx=3)
    for name, parameter in mixer.named_parameters():
        assert parameter.dtype == (torch.bfloat16 if name.endswith("weight") else torch.float32)
    assert mixer.in_proj.weight.shape == (5248, 1024)
    assert [p.unique().item() for p in (mixer.mimo_x, mixer.mimo_z, mixer.D)] == [0.25, 1, 1]
    delta = nn.functional.softplus(mixer.dt_bias)
    assert 0.999e-3 < delta.min() < delta.max() < 0.1001


def test_loading_warns_unless_the_activation_was_chosen():
    state = nn.Sequential(Mamba3Mixer(**SISO)).state_dict()
    with pytest.warns(UserWarning, match="which a_activation trained it"):
        nn.Sequential(Mamba3Mixer(**SISO)).load_state_dict(state)
    with warnings.catch_warnings(action="error"):
        nn.Sequential(Mamba3Mixer(**SISO, a_activation="heavy_tail")).load_state_dict(state)


@both_kinds
@pytest.mark.unsanitized
@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_gradients_through_a_cache(device, config, compiled):
    torch.compiler.reset()
    mixer = make(config, device)
    call = torch.compile(mixer, fullgraph=True) if compiled else mixer
    u = tokens(mixer, 2, 21).requires_grad_()
    first, cache = call(u[:, :13])
    y = torch.cat([first, call(u[:, 13:], cache)[0]], 1)
    leaves, upstream = [u, *mixer.parameters()], torch.randn_like(y)
    found = torch.autograd.grad(y, leaves, upstream)
    wanted = torch.autograd.grad(truth(mixer, u)[0], leaves, upstream)
    for gradient, exact in zip(found, wanted, strict=True):
        assert_near(gradient, exact, 3e-5)


@pytest.mark.unsanitized
@pytest.mark.parametrize("backend", ["aot_eager", slow("inductor")])
def test_packed_sequences_and_steps_compile(device, backend):
    torch.compiler.reset()
    mixer = make(SISO, device)
    u, offsets = tokens(mixer, 1, 18), torch.tensor([0, 9, 18], device=device)
    prefill = torch.compile(mixer, fullgraph=True, backend=backend)
    y, cache = prefill(u, cu_seqlens=offsets)
    y.sum().backward()
    with pytest.raises(ValueError, match="cu_seqlens must rise from 0 to 18"):
        prefill(u, cu_seqlens=offsets - 1)
    step, more = torch.compile(mixer.step, fullgraph=True, backend=backend), tokens(mixer, 2, 3)
    for token in more.unbind(1):
        y, cache = step(token, cache)
    exact, state = truth(mixer, torch.cat([u.view(2, 9, -1), more], 1))
    assert_result((y, cache), (exact[:, -1], state))


def test_a_step_after_a_prefill_with_gradients_spoils_nothing(device):
    mixer = make(SISO, device)
    u = tokens(mixer, 1, 6)
    y, cache = mixer(u[:, :4])
    stepped, cache = decoded(mixer, u[:, 4:], cache)
    assert not any(tensor.requires_grad for tensor in (stepped, *cache))
    assert_near(stepped, truth(mixer, u)[0][:, 4:], 1e-5)
    y.sum().backward()


def test_changed_weights_take_effect(device):
    mixer = make(MIMO, device).requires_grad_(False)
    u = tokens(mixer, 1, 3)
    for _ in range(2):
        assert_result(mixer(u), truth(mixer, u))
        assert_result(decoded(mixer, u, mixer.empty_cache(1)), truth(mixer, u))
        mixer.D = nn.Parameter(mixer.D * 3, requires_grad=False)
        for parameter in mixer.parameters():
            parameter.mul_(1.2)


def test_hooks_and_replaced_projections_reach_the_step(device):
    mixer = make(SISO, device)
    u = tokens(mixer, 1, 3)
    exact = truth(mixer, u)[0]
    mixer.out_proj.register_forward_hook(lambda module, inputs, y: 2 * y)
    mixer.in_proj = nn.Sequential(mixer.in_proj)
    assert_near(decoded(mixer, u, mixer.empty_cache(1))[0], 2 * exact, 1e-5)


def test_autocast(device):
    mixer = make(SISO, device)
    u = tokens(mixer, 2, 9)
    with torch.autocast(device, torch.bfloat16):
        y, cache = decoded(mixer, u[:, 6:], mixer(u[:, :6], mixer.empty_cache(2))[1])
    assert (y.dtype, cache.ssm.dtype) == (torch.bfloat16, torch.float32)
    assert_near(y, truth(mixer, u)[0][:, 6:], 2e-2)


def test_cache_rows_are_copies_and_can_be_replaced(device):
    mixer = make(MIMO, device)
    u = tokens(mixer, 3, 5)
    with torch.inference_mode():
        exact, cache = truth(mixer, u)[0][:, 4], mixer(u[:, :4])[1]
        for rows in (1, [2, 0, 2], slice(1, 3), torch.tensor([True, False, True], device=device)):
            y, _ = mixer.step(u[rows, 4].view(-1, 16), cache[rows])
            assert_near(y, exact[rows].view(-1, 16), 1e-5)
        cache[1] = mixer.empty_cache(1)
    assert [bool(row.any()) for row in cache.ssm] == [True, False, True]
    with pytest.raises(IndexError):
        cache[3]
    with pytest.raises(ValueError, match="the new rows must have shapes"):
        cache[:2] = mixer.empty_cache(1)


def test_cache_and_mixer_can_be_copied_and_saved():
    mixer, file = make(SISO, "cpu").requires_grad_(False), io.BytesIO()
    _, cache = copy.deepcopy(mixer)(tokens(mixer, 1, 2))
    torch.save(cache, file)
    file.seek(0)
    assert all(map(torch.equal, torch.load(file), cache))


def test_the_classes_that_released_pickles_name_are_found():
    mixer = make(SISO, "cpu")
    saved = pickle.dumps(mixer, protocol=2)
    assert b"fastkern.mamba3.layer\nSizes" in saved
    released = saved.replace(b"fastkern.mamba3.modules\n", b"fastkern.mamba3.mixer\n")
    assert released != saved
    u = tokens(mixer, 1, 2)
    assert torch.equal(pickle.loads(released)(u)[0], mixer(u)[0])


def test_storage_stays_put(device):
    mixer = make(MIMO | {"a_activation": "heavy_tail"}, device)
    cache = mixer.empty_cache(1)
    before = [tensor.data_ptr() for tensor in (*mixer.parameters(), *cache)]
    mixer.to(device).load_state_dict(copy.deepcopy(mixer).state_dict())
    mixer.step(tokens(mixer, 1, 1), cache)
    assert [tensor.data_ptr() for tensor in (*mixer.parameters(), *cache)] == before


def test_a_step_tells_autograd_that_it_changed_the_cache(device):
    mixer = make(SISO, device)
    cache, token = mixer.empty_cache(1), tokens(mixer, 1, 1)
    for _ in range(2):
        loss = (cache.v * mixer.D[:, None]).sum()
        mixer.step(token, cache)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@torch.no_grad()
def test_the_keywords_of_mamba_ssm(device):
    mixer = make(SISO, device)
    u, offsets = tokens(mixer, 1, 4), torch.tensor([0, 3], device=device)
    _, cache = mixer(u=u[:, :3], seq_idx=offsets, cu_seqlens=offsets, inference_params=None)
    states = dict(zip(["angle_state", "ssm_state", "k_state", "v_state"], cache, strict=True))
    y, _ = mixer.step(u=u[:, 3], **states)
    exact, state = truth(mixer, u)
    assert_result((y, cache), (exact[:, 3], state))
    with pytest.warns(UserWarning, match="seq_idx has no effect"):
        assert_near(mixer(u, seq_idx=offsets)[0], exact, 1e-5)
    for call, message in [
        (lambda: mixer(u, inference_params={}), "inference_params must be None, got dict"),
        (lambda: mixer.step(y, cache, u=y), "either token or u"),
        (lambda: mixer.step(y, cache, **states), "either cache or all of .* got cache, angle"),
        (lambda: mixer.step(y, k_state=cache.k), "either cache or all of .* got k_state$"),
        (lambda: mixer.step(y, state=cache), "unexpected keyword argument 'state'"),
        (lambda: mixer.step(cache=cache), "token must be a tensor"),
    ]:
        with pytest.raises(TypeError, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("batch", [1, 9])
def test_a_step_in_a_graph(batch):
    mixer = make(MIMO, "cuda")
    u, cache, graph = tokens(mixer, batch, 4), mixer.empty_cache(batch), torch.cuda.CUDAGraph()
    token = u[:, 0].clone()
    mixer.step(token, cache.clone())
    with torch.cuda.graph(graph):
        y, _ = mixer.step(token, cache)
    for each in u.unbind(1):
        token.copy_(each)
        graph.replay()
    exact, state = truth(mixer, u)
    assert_result((y, cache), (exact[:, -1], state))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("headdim", 5),
        ("ngroups", 3),
        ("d_state", 15),
        ("d_state", 2),
        ("d_model", 0),
        ("expand", 0),
        ("rope_fraction", 0.25),
        ("chunk_size", 0),
        ("mimo_rank", 0),
        ("A_floor", -1),
        ("dt_min", 1),
        ("a_activation", "relu"),
    ],
)
def test_bad_settings(name, value):
    with pytest.raises(ValueError, match=f"^{name} must .*got '?{value}"):
        Mamba3Mixer(**MIMO | {name: value})


@pytest.mark.parametrize("batch", [2, 9])
def test_bad_input_leaves_the_cache(device, batch):
    mixer, other = make(SISO, device).requires_grad_(False), make(MIMO, device)
    u = tokens(mixer, batch, 4)
    cache = mixer(u)[1]
    before, offsets = cache.clone(), torch.tensor([0, 1, 3], device=device)
    # A call that passed with other values must not spare the next one its check.
    mixer(u[:1], cu_seqlens=torch.tensor([0, 1, 4], device=device))
    halves = Mamba3Cache(*(tensor.half() for tensor in cache))
    for call, error, message in [
        (lambda: mixer(u[..., 1:], cache), ValueError, "u must have shape"),
        (lambda: mixer(u[:, :0], cache), ValueError, "u must have shape"),
        (lambda: mixer(u[0], cache), ValueError, "u must have shape"),
        (lambda: mixer(u.half(), cache), TypeError, "u must have dtype"),
        (lambda: mixer(u.to("meta"), cache), ValueError, "u must be on device"),
        (lambda: mixer(u[:1], cache), ValueError, r"cache.angle must have shape \(1,"),
        (lambda: mixer(u, tuple(cache)), TypeError, "cache must be a Mamba3Cache, got tuple"),
        (lambda: mixer(u, cu_seqlens=offsets), ValueError, r"u must have shape \(1,"),
        (lambda: mixer(u[:1], cu_seqlens=offsets), ValueError, "cu_seqlens must rise from 0 to 4"),
        (lambda: mixer(u[:1], cu_seqlens=offsets[:1]), ValueError, "cu_seqlens must rise from 0"),
        (lambda: mixer(u[:1], cu_seqlens=[0, 4]), TypeError, "cu_seqlens must be a tensor"),
        (lambda: mixer.step(u, cache), ValueError, "token must have shape"),
        (lambda: mixer.step(u[:, 0, 1:], cache), ValueError, "token must have shape"),
        (lambda: mixer.step(u[:1, 0], cache), ValueError, r"cache.angle must have shape \(1,"),
        (lambda: mixer.step(u[:, 0], None), TypeError, "cache must be a Mamba3Cache"),
        (lambda: mixer.step(u[:, 0], halves), TypeError, "cache.angle must have dtype"),
        (lambda: other.step(u[:, 0], cache), ValueError, "cache.k must have shape"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert all(map(torch.equal, cache, before))


@pytest.mark.gpu
def test_sizes_beyond_the_kernels():
    mixer = Mamba3Mixer(**SISO | {"d_state": 258}, device="cuda")
    with pytest.raises(ValueError, match="d_state must be at most 256 on CUDA, got 258"):
        mixer(tokens(mixer, 1, 1))


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_peak_memory():
    mixer = Mamba3Mixer(1024, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    u = tokens(mixer, 1, 4096)
    mixer(u)
    assert memory.peak_bytes(lambda: mixer(u)) <= 4 * mixer.in_proj(u).nbytes
