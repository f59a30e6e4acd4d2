"""A patched VAE against the stock one."""

import copy

import pytest
import torch

from tests.backends import ops_interpreted
from tests.integrations.wan.support import (
    assert_close,
    error,
    every_model,
    inputs,
    patched,
    results,
    stock,
)


@every_model
@pytest.mark.parametrize(("batch", "latent_frames"), [(1, 1), (2, 4)])
def test_fp32(device, model, batch, latent_frames):
    vae = stock(model, device)
    given = inputs(vae, batch, latent_frames)
    ours = patched(vae)
    with torch.inference_mode():
        found = results(ours, *given)
    assert_close(found, results(vae, *given))
    assert all(each.is_contiguous() for each in found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        ("2.1", {"num_res_blocks": 2}),
        ("2.1", {"base_dim": 6, "temperal_downsample": [True, False, True]}),
        ("2.2", {"dim_mult": [1, 1, 4, 4], "num_res_blocks": 2}),
        ("2.2", {"dim_mult": [2, 1, 1, 1], "temperal_downsample": [True, False, True]}),
    ],
)
def test_other_configurations(device, model, changes):
    vae = stock(model, device, **changes)
    given = inputs(vae)
    assert_close(results(patched(vae), *given), results(vae, *given))


@pytest.mark.parametrize("size", [(2, 8, 8), (7, 19, 13)])
def test_sizes_that_do_not_divide_and_strided_video(device, size):
    # On a GPU the stock model's attention fails for a single latent pixel, with a misaligned query.
    vae, video = stock("2.1"), torch.rand(2, *size, 3).movedim(4, 1)
    found = patched(vae).to(device).encode(video.to(device)).latent_dist.parameters
    assert_close([found.cpu()], [vae.encode(video).latent_dist.parameters])


@every_model
@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str
)
def test_16_bits_are_no_further_from_fp32_than_the_stock_model(device, model, dtype):
    # The weights are rounded for all three, so that only the arithmetic differs.
    vae = stock(model, device).to(dtype)
    given = inputs(vae)
    exact = results(copy.deepcopy(vae).float(), *(each.float() for each in given))
    for ours, theirs, wanted in zip(
        results(patched(vae), *given), results(vae, *given), exact, strict=True
    ):
        assert ours.dtype == dtype
        assert error(ours, wanted) <= error(theirs, wanted)


@pytest.mark.slow
@every_model
def test_autocast(device, model):
    vae = stock(model, device)
    given = inputs(vae)
    exact = results(vae, *given)
    with torch.autocast(device, torch.bfloat16):
        pairs = zip(results(patched(vae), *given), results(vae, *given), strict=True)
    for (ours, theirs), wanted in zip(pairs, exact, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, wanted) <= 1.1 * error(theirs, wanted)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["2.1", "2.2"])
def test_through_the_kernels(model):
    changes = (
        {"dim_mult": [1, 1], "decoder_base_dim": 8} if model == "2.2" else {"dim_mult": [1, 2]}
    )
    vae = stock(model, temperal_downsample=[True], **changes)
    scale = 4 if model == "2.2" else 2
    given = torch.rand(1, 3, 5, scale, 2 * scale), torch.randn(1, 4, 2, 1, 2)
    with ops_interpreted(True):
        found = results(patched(vae), *given)
    assert_close(found, results(vae, *given))


@pytest.mark.parametrize(
    "model", ["2.1", *(pytest.param(m, marks=pytest.mark.slow) for m in ("2.2", "qwen"))]
)
def test_tiling_and_slicing(device, model):
    vae = stock(model, device)
    scale = vae.spatial_compression_ratio
    vae.enable_tiling(3 * scale, 3 * scale, 2 * scale, 2 * scale)
    vae.enable_slicing()
    given = inputs(vae, batch=2, latent_frames=2, height=2, width=4)
    assert_close(results(patched(vae), *given), results(vae, *given))


@pytest.mark.parametrize("model", ["2.1", "2.2"])
def test_gradients(device, model):
    def gradients(vae):
        leaves = [each.clone().requires_grad_() for each in given]
        with torch.enable_grad():
            loss = sum(each.square().sum() for each in results(vae, *leaves))
        return torch.autograd.grad(loss, [*leaves, *vae.parameters()])

    vae = stock(model, device)
    given = inputs(vae)
    assert_close(gradients(patched(vae)), gradients(vae), limit=1e-4)


def test_dropout_acts_in_training_only(device):
    vae = stock("2.1", device, dropout=1.0)
    given, found = inputs(vae), []
    for is_training in (False, True):
        found.append(results(patched(vae.train(is_training)), *given))
        assert_close(found[-1], results(vae, *given))
    assert error(found[0][1], found[1][1]) > 0.01


@pytest.mark.parametrize("model", ["2.1", "2.2"])
def test_a_stream_may_change_between_the_stock_decoder_and_the_patched_one(device, model):
    def streamed(decoders):
        cache = [None] * 64
        return [
            decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=index == 0)
            for index, (decoder, frame) in enumerate(zip(decoders, frames, strict=True))
        ]

    vae = stock(model, device)
    frames, ours = inputs(vae, latent_frames=4)[1].split(1, 2), patched(vae).decoder
    assert_close(streamed([ours, vae.decoder] * 2), streamed([vae.decoder] * 4))
    assert_close(streamed([vae.decoder, ours] * 2), streamed([vae.decoder] * 4))


def test_the_halves_take_several_frames_without_a_cache(device):
    vae = stock("2.1", device, attn_scales=[0.25])
    ours, (video, latents) = patched(vae), inputs(vae, latent_frames=2)
    found = ours.encoder(video), ours.decoder(latents)
    assert_close(found, (vae.encoder(video), vae.decoder(latents)))


@pytest.mark.slow
@pytest.mark.unsanitized
def test_the_decoder_compiles_as_one_graph(device):
    vae = stock("2.2", device, dim_mult=[1, 1], temperal_downsample=[True])
    ours, latents = patched(vae), torch.randn(1, 4, 2, 2, 3, device=device)
    ours.decoder = torch.compile(ours.decoder, fullgraph=True, backend="aot_eager")
    assert_close(ours.decode(latents, return_dict=False), vae.decode(latents, return_dict=False))
