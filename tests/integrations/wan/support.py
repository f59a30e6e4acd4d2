import copy

import pytest
import torch
from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan

from fastkern.integrations.diffusers import patch_wan_vae

TINY = {"base_dim": 8, "z_dim": 4, "num_res_blocks": 1}
WAN_22 = {"is_residual": True, "in_channels": 12, "out_channels": 12, "patch_size": 2}
WAN_22 |= {"scale_factor_spatial": 16}
MODELS = {
    "2.1": (AutoencoderKLWan, TINY),
    "2.2": (AutoencoderKLWan, TINY | WAN_22 | {"decoder_base_dim": 16}),
    "qwen": (AutoencoderKLQwenImage, TINY),
}
every_model = pytest.mark.parametrize("model", MODELS)


def stock(model, device="cpu", **changes):
    """No weight of a norm is left at one."""
    cls, config = MODELS[model]
    torch.manual_seed(0)
    vae = cls(**config | changes).eval()
    for name, parameter in vae.named_parameters():
        if name.endswith("gamma"):
            parameter.data.uniform_(0.5, 1.5)
    return vae.to(device)


def patched(vae):
    return patch_wan_vae(copy.deepcopy(vae))


def inputs(vae, batch=1, latent_frames=3, height=2, width=3):
    """A video, and latents of that size."""
    scale, like = vae.spatial_compression_ratio, {"device": vae.device, "dtype": vae.dtype}
    video = torch.rand(batch, 3, 4 * latent_frames - 3, scale * height, scale * width) * 2 - 1
    return video.to(**like), torch.randn(batch, vae.z_dim, latent_frames, height, width).to(**like)


def results(vae, video, latents):
    return vae.encode(video).latent_dist.parameters, vae.decode(latents).sample


def error(found, wanted):
    assert found.shape == wanted.shape
    return ((found.double() - wanted.double()).norm() / wanted.double().norm()).item()


def assert_close(found, wanted, limit=1e-5):
    for ours, theirs in zip(found, wanted, strict=True):
        assert (ours.dtype, ours.device) == (theirs.dtype, theirs.device)
        assert error(ours, theirs) <= limit
