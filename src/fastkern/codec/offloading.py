"""Lets libraries that offload only parameters offload packed weights."""

from __future__ import annotations

from torch import nn

from fastkern.codec.placeholders import packed_names
from fastkern.codec.targets import QUANTIZED, check_model


def allow_offloading(model: nn.Module) -> None:
    """Turns the indices of each quantised layer from a buffer into a frozen uint8 parameter.

    accelerate and diffusers then offload them, where they would keep a buffer on the GPU. The
    `state_dict` stays the same, but `model.requires_grad_(True)` raises from then on. A model from
    transformers' `from_pretrained` is in this form already.

    Args:
        model: A quantised layer, or a module that holds some. It is changed in place.

    Raises:
        TypeError: `model` is no module.
    """
    check_model(model)
    for layer in model.modules():
        for _, indices, *_ in packed_names(layer) if isinstance(layer, QUANTIZED) else ():
            setattr(layer, indices, nn.Parameter(getattr(layer, indices), requires_grad=False))
