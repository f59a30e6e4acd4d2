"""What the patch leaves as it is, what it lives with, and what it refuses."""

import copy
import pickle

import pytest
import safetensors.torch
import torch
from diffusers import AutoencoderKLWan
from diffusers.hooks import HookRegistry, ModelHook
from torch import nn

from fastkern import layout
from fastkern.integrations.diffusers import patch_wan_vae, unpatch_wan_vae
from tests.integrations.wan.support import assert_close, inputs, patched, results, stock


@pytest.fixture
def passes(monkeypatch):
    """Grows with each call of the fused op."""
    calls, real = [], layout.conv_input_ndhwc

    def counted(*args, **kwargs):
        calls.append(None)
        return real(*args, **kwargs)

    monkeypatch.setattr(layout, "conv_input_ndhwc", counted)
    return calls


def attributes(vae):
    return [set(vars(module)) for module in vae.modules()]


def test_undoing_leaves_no_trace_and_no_other_model_changes(passes):
    vae, other = stock("2.1"), stock("2.1")
    given = inputs(vae, latent_frames=2)
    wanted, before = results(vae, *given), attributes(vae)
    assert patch_wan_vae(patch_wan_vae(vae)) is vae
    assert_close(results(other, *given), wanted, limit=0)
    assert not passes
    assert_close(results(vae, *given), wanted)
    assert passes
    passes.clear()
    assert unpatch_wan_vae(unpatch_wan_vae(vae)) is vae
    assert_close(results(vae, *given), wanted, limit=0)
    assert (passes, attributes(vae)) == ([], before)


def test_saving_loading_and_copying(tmp_path, passes):
    vae = stock("2.2")
    ours, given = patched(vae), inputs(vae, latent_frames=1)
    wanted = results(ours, *given)
    ours.save_pretrained(tmp_path)
    safetensors.torch.save_file(ours.state_dict(), tmp_path / "plain.safetensors")
    for state in (ours.state_dict(), AutoencoderKLWan.from_pretrained(tmp_path).state_dict()):
        torch.testing.assert_close(state, vae.state_dict(), rtol=0, atol=0)

    copies = copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))
    halved = {name: value / 2 for name, value in vae.state_dict().items()}
    for each in (ours, vae):
        each.load_state_dict(halved)
    assert_close(results(ours, *given), results(vae, *given))
    for each in copies:
        passes.clear()
        assert_close(results(each, *given), wanted, limit=0)
        assert passes


def test_channels_last_weights_need_no_conversion(monkeypatch):
    vae = stock("2.1")
    ours, given = patched(vae), inputs(vae, latent_frames=2)
    for parameter in ours.parameters():
        if parameter.ndim > 1:
            parameter.data = parameter.movedim(1, -1).contiguous().movedim(-1, 1)
    monkeypatch.delattr(layout, "ncdhw_to_blc")
    assert_close(results(ours, *given), results(vae, *given))


def test_half_a_model():
    vae = stock("2.1")
    latents, vae.encoder = inputs(vae, latent_frames=1)[1], None
    ours = patched(vae)
    assert_close(ours.decode(latents, return_dict=False), vae.decode(latents, return_dict=False))


def offload(how, vae, device, folder):
    accelerate, device = pytest.importorskip("accelerate"), torch.device(device)
    if how == "sequential":
        accelerate.cpu_offload(vae, device)
    elif how == "model":
        accelerate.cpu_offload_with_hook(vae, device)
    elif how == "fp8 storage":
        vae.to(device).enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    elif how == "disk":
        vae.enable_group_offload(device, num_blocks_per_group=1, offload_to_disk_path=str(folder))
    else:
        level = {"offload_type": how.split()[0], "num_blocks_per_group": 1}
        vae.enable_group_offload(device, **level, use_stream="stream" in how)


@pytest.mark.parametrize("patch_first", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "how",
    [
        "sequential",
        "model",
        "block_level",
        "leaf_level",
        "fp8 storage",
        pytest.param("disk", marks=pytest.mark.slow),
        pytest.param("block_level stream", marks=pytest.mark.gpu),
        pytest.param("leaf_level stream", marks=pytest.mark.gpu),
    ],
)
def test_offloading(device, tmp_path, passes, how, patch_first):
    if "stream" in how and device == "cpu":
        pytest.skip("streams need a GPU")
    vae, ours = stock("2.2"), stock("2.2")
    given = [each.to(device) for each in inputs(vae, latent_frames=2, height=1, width=2)]
    offload(how, vae, device, tmp_path / "stock")
    if patch_first:
        patch_wan_vae(ours)
    offload(how, ours, device, tmp_path / "ours")
    if not patch_first:
        patch_wan_vae(ours)
    wanted = results(vae, *given)
    assert_close(results(ours, *given), wanted)
    for found, expected in zip(ours.parameters(), vae.parameters(), strict=True):
        assert (found.device, found.dtype) == (expected.device, expected.dtype)
    assert passes
    passes.clear()
    assert_close(results(unpatch_wan_vae(ours), *given), wanted)
    assert not passes


@pytest.mark.parametrize("function", [patch_wan_vae, unpatch_wan_vae])
def test_another_class(function):
    subclass = type("Mine", (AutoencoderKLWan,), {})(base_dim=4, dim_mult=[1])
    for other in (nn.Linear(1, 1), None, subclass):
        with pytest.raises(TypeError, match=f"must be an Auto.* got {type(other).__name__}"):
            function(other)


class Skipping(ModelHook):
    def new_forward(self, module, x, **_):
        return x


def add_hook(block):
    HookRegistry.check_if_exists_or_initialize(block).register_hook(Skipping(), "skipping")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda b: setattr(b, "nonlinearity", nn.GELU()),
            r"nonlinearity must be SiLU\(\), got.*GELU",
        ),
        (lambda b: setattr(b, "norm3", nn.Identity()), "must have the children .* got .*norm3"),
        (lambda b: delattr(b, "norm2"), "must have the children"),
        (lambda b: setattr(b.conv1, "padding_mode", "reflect"), "conv1 must be .* got .*reflect"),
        (lambda b: setattr(b.conv1, "bias", None), "conv1 must hold the tensors"),
        (lambda b: setattr(b.norm1, "bias", nn.Parameter(torch.ones(4))), "bias='a parameter'"),
        (lambda b: setattr(b.norm1, "scale", 1.0), "norm1 must scale by the root"),
        (lambda b: b.register_buffer("gain", torch.ones(1)), r"must hold the tensors \[\], got"),
        (lambda b: b.conv1.register_forward_hook(print), "resnets.0.conv1 has a hook"),
        (lambda b: setattr(b, "forward", print), "resnets.0 has a hook or a replaced forward"),
        (add_hook, "resnets.0 has a hook"),
    ],
)
def test_an_unknown_layer_is_refused_and_nothing_changes(change, message):
    vae = stock("2.1", dim_mult=[1])
    change(vae.decoder.mid_block.resnets[0])
    before = attributes(vae)
    with pytest.raises(ValueError, match=message):
        patch_wan_vae(vae)
    assert attributes(vae) == before


def test_an_average_of_too_many_values_is_refused():
    with pytest.raises(ValueError, match="avg_shortcut must average at most 8 values, got 16"):
        patch_wan_vae(stock("2.2", dim_mult=[2, 1, 1, 1]))


def test_a_replaced_forward_is_refused_and_nothing_changes():
    vae = stock("2.1", dim_mult=[1])
    vae.decoder.forward, before = print, set(vars(vae.encoder))
    with pytest.raises(ValueError, match="forward must be that of diffusers, got <built-in"):
        patch_wan_vae(vae)
    assert set(vars(vae.encoder)) == before


def test_a_later_hook_or_adapter_is_never_skipped():
    peft, vae = pytest.importorskip("peft"), patched(stock("2.1", dim_mult=[1]))
    latents = torch.randn(1, 4, 1, 2, 2)
    handle = vae.decoder.conv_in.register_forward_pre_hook(print)
    with pytest.raises(ValueError, match="WanCausalConv3d has a hook"):
        vae.decode(latents)
    handle.remove()
    peft.inject_adapter_in_model(peft.LoraConfig(r=1, target_modules=["proj"]), vae)
    with pytest.raises(ValueError, match="only diffusers' own layers, got peft"):
        vae.decode(latents)
    assert unpatch_wan_vae(vae).decode(latents).sample.isfinite().all()


def test_bad_latents():
    vae = patched(stock("2.1", dim_mult=[1]))
    with pytest.raises(
        ValueError, match=r"z must have shape \(B, C, T, H, W\), got \(4, 1, 2, 2\)"
    ):
        vae.decode(torch.randn(4, 1, 2, 2))
