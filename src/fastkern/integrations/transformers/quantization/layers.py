"""Swaps a model's layers for those of a quantised checkpoint, and back for dense ones."""

from __future__ import annotations

import copy
import re
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from fastkern.codec import QuantizedLinear
from fastkern.codec.offloading import allow_offloading
from fastkern.codec.placeholders import packed_names, placeholder
from fastkern.codec.pretrained import fp32_names
from fastkern.codec.targets import QUANTIZED, as_target


def quantized_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QUANTIZED)}


def dense_key(name: str, layer: nn.Module) -> str:
    """The name of a weight that the layer had before it was quantised."""
    return f"{name}.weight" if isinstance(layer, QuantizedLinear) else f"{name}.down_proj"


def insert_placeholders(model: Any, bits: Mapping[str, int], dtype: torch.dtype) -> None:
    """The checkpoint may be of the same base model with another head, or with none."""
    modules, prefix = dict(model.named_modules()), f"{model.base_model_prefix}."
    in_fp32 = fp32_names(model) if dtype == torch.float16 else []
    for stored, width in bits.items():
        candidates = stored, prefix + stored, stored.removeprefix(prefix)
        if (name := next((name for name in candidates if name in modules), None)) is None:
            continue
        if (target := as_target(name, modules[name])) is None:
            raise ValueError(
                f"the checkpoint has a quantised layer at {name}, "
                f"but the model has {type(modules[name]).__name__}"
            )
        layer = placeholder(target, width)
        if any(f".{entry}." in f".{name}." for entry in in_fp32):
            layer.float()
        allow_offloading(layer)
        model.set_submodule(name, layer)
    layers = quantized_layers(model)
    if bits and not layers:
        raise ValueError(
            f"the model has none of the checkpoint's quantised layers, such as {next(iter(bits))}"
        )
    ignored = {re.escape(dense_key(name, layer)) + "$" for name, layer in layers.items()}
    ignored.update(model._keys_to_ignore_on_load_unexpected or ())
    model._keys_to_ignore_on_load_unexpected = ignored


def check_loaded(model: nn.Module, wanted: Mapping[str, Tensor]) -> None:
    """`wanted` is the model's state on the meta device.

    transformers only warns of a missing tensor, and 5.17 takes one of any shape.
    """
    for name, tensor in model.state_dict().items():
        if name in wanted and tensor.shape != wanted[name].shape:
            raise ValueError(
                f"the checkpoint's {name} must have shape {tuple(wanted[name].shape)}, "
                f"got {tuple(tensor.shape)}"
            )
    for name, layer in quantized_layers(model).items():
        for key in chain.from_iterable(packed_names(layer)):
            tensor, dtype = getattr(layer, key), wanted[f"{name}.{key}"].dtype
            # Offloading makes new tensors, without the mark.
            if not hasattr(tensor, "_is_hf_initialized") and not hasattr(layer, "_hf_hook"):
                raise ValueError(f"the checkpoint lacks {name}.{key}")
            if tensor.is_floating_point() and tensor.dtype != dtype:
                # All that lies in a layer that the model keeps in fp32 has been widened.
                setattr(layer, key, tensor.to(dtype))


@torch.no_grad()
def restore_dense_layers(model: Any, dtype: torch.dtype) -> None:
    layers = quantized_layers(model)
    if any(name.endswith(".base_layer") for name in layers):
        raise ValueError("model must have no adapters; dequantise it first, and then load them")
    if any(hasattr(layer, "_hf_hook") for layer in layers.values()):
        raise ValueError("model must not be offloaded; load it without a device_map")
    with torch.device("meta"):
        skeleton = type(model)(copy.deepcopy(model.config))
    for name in list(layers):
        layer, dense = layers.pop(name), skeleton.get_submodule(name)
        if isinstance(layer, QuantizedLinear):
            weight = layer.dequantize(dtype)
            state = {"weight": weight if isinstance(dense, nn.Linear) else weight.T.contiguous()}
            state |= {} if layer.bias is None else {"bias": layer.bias.to(dtype)}
        else:
            dense.config = layer.config
            children = {key: value for key, value in layer.state_dict().items() if "." in key}
            state = layer.dequantize(dtype) | children
        dense.load_state_dict(state, assign=True)
        model.set_submodule(name, dense.train(layer.training))
