"""What training frameworks expect of a module."""

import copy
import warnings
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint

from fastkern.mamba3 import Mamba3Mixer
from tests.mamba3.support import (
    MIMO,
    SISO,
    assert_near,
    assert_result,
    both_kinds,
    decoded,
    make,
    tokens,
    truth,
)

CHOSEN = MIMO | {"a_activation": "heavy_tail"}


def spared(mixer):
    return {name for name, p in mixer.named_parameters() if getattr(p, "_no_weight_decay", False)}


def assert_gradients(found, mixer, u, tolerance):
    """They are those of the squares of the outputs."""
    wanted = torch.autograd.grad(truth(mixer, u)[0].square().sum(), list(mixer.parameters()))
    for gradient, exact in zip(found, wanted, strict=True):
        assert_near(gradient, exact, tolerance)


@both_kinds
@pytest.mark.parametrize("whom", ["the mixer", "every module"])
@torch.no_grad()
def test_a_mixer_built_on_meta_is_initialised_like_any_other(device, config, whom):
    config = config | {"dt_min": 0.5, "dt_max": 0.6}
    mixer = Mamba3Mixer(**config, device="meta").to_empty(device=device)
    for parameter in mixer.parameters():
        parameter.fill_(torch.nan)
    for module in [mixer] if whom == "the mixer" else mixer.modules():
        module.reset_parameters()
    usual = Mamba3Mixer(**config, device=device).state_dict()
    for name, parameter in mixer.named_parameters():
        is_random = "proj" in name or name == "dt_bias"
        assert parameter.isfinite().all() if is_random else torch.equal(parameter, usual[name])
    delta = nn.functional.softplus(mixer.dt_bias)
    assert 0.499 < delta.min() < delta.max() < 0.601


def test_weight_decay_spares_dt_bias_and_D_whatever_replaces_them():
    mixer, loaded = Mamba3Mixer(**CHOSEN), Mamba3Mixer(**CHOSEN, device="meta")
    loaded.load_state_dict(mixer.state_dict(), assign=True)
    materialized = Mamba3Mixer(**CHOSEN, device="meta").to_empty(device="cpu")
    for each in (mixer, copy.deepcopy(mixer), loaded, materialized):
        assert spared(each) == {"dt_bias", "D"}


def test_an_unknown_keyword_warns():
    with pytest.warns(UserWarning, match="no argument 'head_dim'.*did you mean 'headdim'") as seen:
        Mamba3Mixer(32, head_dim=32)
    assert seen[0].filename == __file__
    with warnings.catch_warnings(action="error"):
        Mamba3Mixer(32, layer_idx=0, n_layer=2, dropout=0.0, fuse_pregate_headwise_norm=False)


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("is_mixed", [False, True], ids=["fp32", "autocast"])
def test_checkpointing(device, use_reentrant, is_mixed):
    mixer = make(MIMO, device)
    u = tokens(mixer, 2, 20).requires_grad_()
    with torch.autocast(device, torch.bfloat16, enabled=is_mixed):
        y = checkpoint(lambda u: mixer(u)[0], u, use_reentrant=use_reentrant)
    y.float().square().sum().backward()
    assert y.dtype == (torch.bfloat16 if is_mixed else torch.float32)
    assert_gradients([p.grad for p in mixer.parameters()], mixer, u, 5e-2 if is_mixed else 3e-5)


def test_saved_tensors_may_be_offloaded(device):
    mixer = make(MIMO, device)
    u = tokens(mixer, 2, 20)
    with torch.autograd.graph.save_on_cpu():
        loss = mixer(u)[0].square().sum()
    assert_gradients(torch.autograd.grad(loss, list(mixer.parameters())), mixer, u, 3e-5)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@torch.no_grad()
def test_weights_offloaded_by_accelerate(device, config, dtype):
    accelerate = pytest.importorskip("accelerate")
    mixer = make(config, "cpu", dtype)
    u = tokens(mixer, 2, 5)
    wanted, u = truth(mixer, u), u.to(device)
    accelerate.cpu_offload(mixer, torch.device(device))
    first, cache = mixer(u[:, :3], mixer.empty_cache(2, device))
    second, stepped = decoded(mixer, u[:, 3:], cache)
    assert stepped is cache
    assert_result((torch.cat([first, second], 1), cache), wanted)
    assert all(parameter.is_meta for parameter in mixer.parameters())


def train_sharded(rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    distributed.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank
    )
    mesh, whole = init_device_mesh("cpu", (2,)), make(MIMO, "cpu")
    torch.manual_seed(0)
    u = tokens(whole, 2, 20)
    for dtype, tolerance in ((None, 3e-5), (torch.bfloat16, 5e-2)):
        mixer = copy.deepcopy(whole)
        fully_shard(mixer, mesh=mesh, mp_policy=MixedPrecisionPolicy(param_dtype=dtype))
        assert spared(mixer) == {"dt_bias", "D"}
        # Each rank has one of the two sequences, and gradients are averaged.
        (2 * mixer(u[rank, None])[0].float().square().sum()).backward()
        assert_gradients([p.grad.full_tensor() for p in mixer.parameters()], whole, u, tolerance)

    mixer = fully_shard(Mamba3Mixer(**SISO, device="meta"), mesh=mesh).to_empty(device="cpu")
    mixer.reset_parameters()
    assert spared(mixer) == {"dt_bias", "D"}
    delta = nn.functional.softplus(mixer.dt_bias.full_tensor())
    assert 0.999e-3 < delta.min() <= delta.max() < 0.1001
    assert mixer(u)[0].isfinite().all()
    distributed.destroy_process_group()


@pytest.mark.slow
def test_fsdp2_in_two_processes(tmp_path, monkeypatch):
    # The two meet through a file, and talk over the loopback interface alone.
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(train_sharded, (tmp_path / "store",), nprocs=2)
