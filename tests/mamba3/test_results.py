"""The portable path, the kernels interpreted and the kernels on a GPU, against float64."""

from itertools import accumulate

import pytest
import torch

from fastkern.mamba3 import Mamba3Cache, Mamba3Mixer
from fastkern.mamba3.checks import prefill as checks
from tests.backends import ops_interpreted
from tests.mamba3.support import (
    GOLDEN_CASES,
    MIMO,
    SISO,
    assert_near,
    assert_result,
    both_kinds,
    decoded,
    golden,
    make,
    slow,
    tokens,
    truth,
)


@pytest.mark.parametrize("case", GOLDEN_CASES)
@pytest.mark.parametrize("activation", ["heavy_tail", slow("softplus")])
def test_golden(backend_device, case, activation):
    config, weights, data = golden(case)
    mixer = Mamba3Mixer(**config, a_activation=activation, device=backend_device)
    mixer.load_state_dict(weights)
    u = data["u"][:1].to(backend_device)
    if activation == "softplus":
        assert_near(mixer(u)[0], data["y_softplus"][:1], 1e-5)
        assert_near(truth(mixer, u)[0], data["y_softplus"][:1], 1e-7)
    else:
        wanted = data["y"][:1], [data[f"cache/{name}"][:1] for name in ("angle", "ssm", "k", "v")]
        assert_result(mixer(u), wanted)
        assert_result(truth(mixer, u), wanted, 1e-7)


def check_all_paths(mixer, batch, cuts):
    """A prefill, a continuation and steps."""
    u = tokens(mixer, batch, sum(cuts))
    start, middle, end = u.split(cuts, 1)
    first, cache = mixer(start)
    before = cache.clone()
    second, later = mixer(middle, cache)
    assert all(map(torch.equal, cache, before))
    third, later = decoded(mixer, end, later)
    exact, exact_cache = truth(mixer, u)
    assert_result((torch.cat([first, second, third], 1), later), (exact, exact_cache))
    assert_result((third, later), (exact[:, -cuts[2] :], exact_cache))


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.slow
def test_dtypes(backend_device, config, dtype):
    check_all_paths(make(config, backend_device, dtype), 2, [65, 18, 2])


@pytest.mark.parametrize(
    "config",
    [
        {"d_model": 15, "d_state": 10, "headdim": 5, "ngroups": 3, "is_outproj_norm": True},
        slow({"d_model": 24, "d_state": 46, "headdim": 24, "is_mimo": True, "mimo_rank": 3}),
        {"d_model": 1, "d_state": 2, "headdim": 1, "rope_fraction": 1.0},
        SISO | {"is_mimo": True, "mimo_rank": 1, "ngroups": 2, "a_activation": "softplus"},
        slow(SISO | {"is_mimo": True, "mimo_rank": 16, "expand": 1}),
    ],
    ids=["odd", "odd MIMO", "smallest", "rank 1", "rank 16"],
)
def test_sizes(backend_device, config):
    check_all_paths(make(config, backend_device), 1, [1, 35, 2])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "headdim", "d_state", "is_mimo"),
    [
        (torch.bfloat16, 64, 128, False),
        (torch.bfloat16, 64, 128, True),
        (torch.float16, 64, 128, False),
        (torch.float32, 64, 128, True),
        (torch.bfloat16, 96, 200, True),
        (torch.float16, 128, 256, False),
        (torch.float32, 128, 256, False),
    ],
)
def test_real_sizes(dtype, headdim, d_state, is_mimo):
    config = {"d_model": 384, "headdim": headdim, "d_state": d_state, "is_mimo": is_mimo}
    with torch.no_grad():
        for batch in (1, 5):
            check_all_paths(make(config, "cuda", dtype), batch, [300, 77, 3])


@both_kinds
@pytest.mark.slow
def test_packed_sequences(backend_device, config):
    mixer, lengths = make(config, backend_device), [33, 0, 1, 32, 5]
    past, u = tokens(mixer, 5, 2), tokens(mixer, 1, sum(lengths))
    offsets = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=backend_device)
    cache = mixer(past)[1]
    for given in (None, cache):
        y, new = mixer(u, given, cu_seqlens=offsets)
        for i, (own, found) in enumerate(
            zip(u.split(lengths, 1), y.split(lengths, 1), strict=True)
        ):
            if lengths[i]:
                exact, state = truth(mixer, torch.cat([past[i : i + 1], own], 1) if given else own)
                assert_result((found, new[i]), (exact[:, -lengths[i] :], state))
        assert all(map(torch.equal, list(new[1])[1:], list((given or mixer.empty_cache(5))[1])[1:]))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_sliced_offsets_and_cache_rows(backend_device, dtype):
    mixer = make({"d_model": 5, "d_state": 6, "headdim": 5}, backend_device)
    u = tokens(mixer, 3, 5)
    rows = Mamba3Cache(*(tensor[1:] for tensor in mixer(u[:, :2])[1]))
    offsets = torch.tensor([9, 0, 3, 6], dtype=dtype, device=backend_device)[1:]
    y, cache = mixer(u[1:, 2:].reshape(1, 6, 5), rows, offsets)
    exact, state = truth(mixer, u[1:])
    assert_result((y.view(2, 3, 5), cache), (exact[:, 2:], state))


@pytest.mark.parametrize("layout", ["unaligned", "transposed"])
def test_a_step_takes_any_strides(backend_device, layout):
    mixer = make(SISO, backend_device)
    u = tokens(mixer, 2, 1)
    padded = torch.nn.functional.pad(u[:, 0], (1, 0))
    token = padded[:, 1:] if layout == "unaligned" else u[:, 0].T.contiguous().T
    exact, state = truth(mixer, u)
    assert_result(mixer.step(token, mixer.empty_cache(2)), (exact[:, 0], state))


def test_autocast_takes_a_cache_from_outside(backend_device):
    mixer = make(SISO, backend_device)
    u = tokens(mixer, 2, 5)
    cache = mixer(u[:, :3])[1]
    with torch.autocast(backend_device, torch.bfloat16):
        results = mixer(u[:, 3:], cache), decoded(mixer, u[:, 3:], cache)
    exact, state = truth(mixer, u)
    for result in results:
        assert result[0].dtype == torch.bfloat16
        assert_result(result, (exact[:, 3:], state), 2e-2)
    assert cache.k.dtype == torch.float32


@both_kinds
@pytest.mark.parametrize("chunk_size", [1, 7, 5000])
def test_chunk_size_changes_nothing(config, chunk_size):
    mixer = make(config | {"chunk_size": chunk_size}, "cpu", torch.float64)
    u = tokens(mixer, 1, 40)
    with torch.no_grad():
        assert_result(mixer(u), truth(mixer, u), 1e-9)


@both_kinds
def test_strong_decay_between_weak(backend_device, config):
    mixer = make(config, backend_device)
    sizes, u = mixer.sizes, tokens(mixer, 1, 70)
    # The first input channel sets the decay rate alone.
    mixer.in_proj.weight[:, 0] = 0
    mixer.in_proj.weight[-sizes.angles - 2 * sizes.heads : -sizes.angles - sizes.heads, 0] = 1
    mixer.dt_bias.fill_(0)
    u[0, :, 0] = torch.where(torch.arange(70) % 9 < 4, 1e6, -1e3)
    assert_result(mixer(u), truth(mixer, u))


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("config", "dtype"), [(SISO, torch.float32), (MIMO, torch.float32), (MIMO, torch.float16)]
)
def test_weak_decay_over_32768_tokens(device, config, dtype):
    mixer = make(config | {"A_floor": 1e-4, "a_activation": "softplus"}, device, dtype)
    sizes, u = mixer.sizes, tokens(mixer, 1, 32768)
    with torch.no_grad():
        mixer.in_proj.weight[:, 0], u[..., 0] = 0, -30
        mixer.in_proj.weight[-sizes.angles - 2 * sizes.heads : -sizes.angles - sizes.heads, 0] = 1
        y = mixer(u)[0]
        exact = truth(mixer.cpu(), u.cpu())[0]
    assert_near(y[:, -1000:], exact[:, -1000:], 1e-5 if dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize("offsets", [[-5, 2**40, 3, -(2**40)], [-5, 2**31 - 1, 3, 2**31]])
def test_offsets_that_were_not_checked_stay_in_bounds(monkeypatch, offsets):
    monkeypatch.setattr(checks, "offset_values", lambda _: None)
    mixer = make(SISO, "cpu")
    u = tokens(mixer, 1, 40)
    with ops_interpreted(True), torch.no_grad():
        y, _ = mixer(u, cu_seqlens=torch.tensor(offsets))
    assert y.shape == u.shape


@pytest.mark.parametrize("is_mimo", [False, slow(True)])
def test_heads_that_several_programs_share(backend_device, is_mimo):
    config = {"d_model": 40, "headdim": 80, "d_state": 32, "is_outproj_norm": True}
    check_all_paths(make(config | {"is_mimo": is_mimo}, backend_device), 1, [9, 2, 1])


@pytest.mark.gpu
@pytest.mark.parametrize("is_mimo", [False, True])
def test_a_batch_whose_state_streams(is_mimo):
    with torch.no_grad():
        mixer = make({"d_model": 384, "is_mimo": is_mimo}, "cuda", torch.bfloat16)
        check_all_paths(mixer, 80, [2, 1, 2])
