"""Puts the fused layers into a Wan VAE, and takes them out again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from diffusers import AutoencoderKLQwenImage, AutoencoderKLWan
from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify
from diffusers.models.autoencoders.vae import DecoderOutput
from torch import Tensor, nn

from fastkern.integrations.diffusers import hooks, layers, structure

_Vae = TypeVar("_Vae", bound=nn.Module)
_FORWARDS: dict[str, Callable[..., Tensor]] = {
    "Encoder3d": layers.encode_chunk,
    "Decoder3d": layers.decode_chunk,
}


def patch_wan_vae(vae: _Vae) -> _Vae:
    """Makes a VAE's `encode` and `decode` take one pass over memory between two convolutions.

    It changes no parameter, no other model and nothing in diffusers. `unpatch_wan_vae` undoes it,
    and a second call changes nothing.

    Args:
        vae: An `AutoencoderKLWan`, 2.1 or 2.2, or an `AutoencoderKLQwenImage`. It may be moved,
            offloaded or cast to fp16, bf16 or fp32, before or afterwards.

    Returns:
        `vae`.

    Raises:
        TypeError: For another class.
        ValueError: For a layer that differs from those that the patch knows, or that has a hook
            which the patch would skip. The model then stays as it was.
    """
    _check_class(vae)
    coders = []
    for name, kind in (("encoder", "Encoder3d"), ("decoder", "Decoder3d")):
        # Users drop the half that they do not need.
        if (coder := getattr(vae, name, None)) is not None:
            structure.check(f"vae.{name}", coder, kind)
            coders.append((coder, _FORWARDS[kind]))
    places = [hooks.places_of_forward(coder, forward) for coder, forward in coders]
    for (coder, forward), own in zip(coders, places, strict=True):
        hooks.replace_forward(coder, own, partial(forward, coder))
    vars(vae)["_decode"] = partial(_decode, vae)
    return vae


def unpatch_wan_vae(vae: _Vae) -> _Vae:
    """Undoes `patch_wan_vae`. A model that is not patched stays as it is.

    Args:
        vae: An `AutoencoderKLWan` or an `AutoencoderKLQwenImage`.

    Returns:
        `vae`.

    Raises:
        TypeError: For another class.
        ValueError: If other code has replaced the encoder's or the decoder's `forward` since.
    """
    _check_class(vae)
    # By kind and not by name, because `torch.compile` may have wrapped them.
    coders = [module for module in vae.modules() if structure.kind(module) in _FORWARDS]
    places = [hooks.places_of_forward(coder, _FORWARDS[structure.kind(coder)]) for coder in coders]
    for coder, own in zip(coders, places, strict=True):
        hooks.replace_forward(coder, own, hooks.stock_forward(coder))
    vars(vae).pop("_decode", None)
    return vae


def _check_class(vae: object) -> None:
    if type(vae) not in (AutoencoderKLWan, AutoencoderKLQwenImage):
        raise TypeError(
            f"vae must be an AutoencoderKLWan or an AutoencoderKLQwenImage, "
            f"got {type(vae).__name__}"
        )


def _decode(vae: Any, z: Tensor, return_dict: bool = True) -> Any:
    """Joins the chunks once. diffusers copies all earlier frames for each new chunk."""
    if vae.use_tiling:
        return type(vae)._decode(vae, z, return_dict)
    if z.ndim != 5:
        raise ValueError(f"z must have shape (B, C, T, H, W), got {tuple(z.shape)}")
    vae.clear_cache()
    # A single frame has no successor to keep a cache for.
    caches = list(vae._feat_map) if z.shape[2] > 1 else None
    chunks = []
    for index, frame in enumerate(vae.post_quant_conv(z).split(1, dim=2)):
        chunk = vae.decoder(frame, feat_cache=caches, feat_idx=[0], first_chunk=index == 0)
        chunks.append(unpatchify(chunk, vae.config.get("patch_size") or 1).clamp(-1, 1))
    del caches
    video = torch.cat(chunks, 2)
    return DecoderOutput(sample=video) if return_dict else (video,)
