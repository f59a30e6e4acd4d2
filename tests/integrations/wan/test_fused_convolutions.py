"""The route of 16-bit inference on Hopper. A CPU takes it here too, through the references."""

import copy
from collections import Counter

import pytest
import torch

from fastkern import layout
from fastkern.integrations.diffusers import convolutions
from tests.integrations.wan.support import (
    assert_close,
    error,
    every_model,
    inputs,
    patched,
    results,
    stock,
)
from tests.integrations.wan.test_patching import offload

# fp16 rounds finely enough to tell a wrong step from noise.
HALF, LIMIT = torch.float16, 5e-3


@pytest.fixture
def calls(monkeypatch):
    counts = Counter()

    def counting(name, real):
        def call(*args, **kwargs):
            counts[name] += 1
            return real(*args, **kwargs)

        return call

    monkeypatch.setattr(convolutions, "_is_hopper", lambda device: True)
    for name in ("causal_conv3d_ndhwc", "conv_input_ndhwc"):
        monkeypatch.setattr(layout, name, counting(name, getattr(layout, name)))
    return counts


def in_fp32(vae, given):
    return results(copy.deepcopy(vae).float(), *(each.float() for each in given))


def assert_near(found, exact):
    assert_close([each.float() for each in found], exact, LIMIT)


@every_model
def test_results(device, calls, model):
    vae = stock(model, device).to(HALF)
    given = inputs(vae, batch=2)
    assert_near(results(patched(vae), *given), in_fp32(vae, given))
    # For each of 3 chunks: 3 stages of the encoder and of the decoder, and one outer convolution.
    assert calls["causal_conv3d_ndhwc"] == 3 * ((3 * 2 + 1) + (3 * 4 + 1))


@pytest.mark.slow
def test_more_channels_than_one_tile_can_norm(device, calls):
    vae = stock("2.1", device, dim_mult=[40, 2], temperal_downsample=[True]).to(HALF)
    given = [each[..., :2, :4] for each in inputs(vae, latent_frames=2, width=4)]
    assert_near(results(patched(vae), *given), in_fp32(vae, given))
    assert calls["causal_conv3d_ndhwc"]


def test_dropout_and_halves_without_a_cache(device, calls):
    vae = stock("2.1", device, dropout=1.0).to(HALF).train()
    ours, (video, latents) = patched(vae), inputs(vae, latent_frames=2)
    found = ours.encoder(video), ours.decoder(latents)
    assert_near(found, (vae.float().encoder(video.float()), vae.decoder(latents.float())))


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sequential", "block_level", "leaf_level"])
def test_a_convolution_outlasts_its_offloaded_weight(device, calls, tmp_path, how):
    vae = stock("2.2").to(HALF)
    given = [each.to(device) for each in inputs(vae, latent_frames=2, height=1, width=2)]
    ours = patched(vae)
    offload(how, ours, device, tmp_path)
    assert_near(results(ours, *given), in_fp32(vae.to(device), given))
    assert calls["causal_conv3d_ndhwc"]


@pytest.mark.slow
def test_a_stream_may_change_between_the_stock_decoder_and_the_patched_one(device, calls):
    def streamed(decoders):
        cache = [None] * 64
        return torch.cat(
            [
                decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
                for index, (decoder, frame) in enumerate(zip(decoders, frames, strict=True))
            ],
            2,
        )

    vae = stock("2.2", device).to(HALF)
    frames, ours = inputs(vae, latent_frames=4)[1].split(1, 2), patched(vae).decoder
    wanted = streamed([vae.decoder] * 4)
    for decoders in ([ours, vae.decoder], [vae.decoder, ours]):
        assert error(streamed(decoders * 2), wanted) < LIMIT


def test_gradients_and_autocast_stay_with_pytorch(device, calls):
    vae = patched(stock("2.1", device).bfloat16())
    latents = inputs(vae, latent_frames=1)[1]
    with torch.autocast(device, torch.bfloat16):
        vae.decode(latents)
    with torch.enable_grad():
        assert vae.decode(latents).sample.requires_grad
        assert not calls["causal_conv3d_ndhwc"]
        vae.requires_grad_(False).decode(latents)
    assert calls["causal_conv3d_ndhwc"]


@pytest.mark.gpu
@pytest.mark.unsanitized
def test_the_decoder_compiles_as_one_graph():
    vae = stock("2.2", "cuda", dim_mult=[1, 1], temperal_downsample=[True]).to(HALF)
    ours, latents = patched(vae), torch.randn(1, 4, 2, 2, 3, device="cuda", dtype=HALF)
    wanted = ours.decode(latents).sample
    ours.decoder = torch.compile(ours.decoder, fullgraph=True, backend="aot_eager")
    assert error(ours.decode(latents).sample, wanted) < LIMIT
