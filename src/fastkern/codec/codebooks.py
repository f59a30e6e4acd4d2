"""The default codebooks, and one copy per device of any that layers share."""

from __future__ import annotations

import weakref
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from fastkern.codec.format import stages_for

_DEFAULTS = Path(__file__).with_name("codebooks.safetensors")
_in_use: weakref.WeakValueDictionary[tuple[torch.device, bytes], Tensor]
_in_use = weakref.WeakValueDictionary()


def default_codebooks(bits: int) -> Tensor:
    """A copy of the shipped fp16 codebooks `(bits, 256, 8)`, trained on unit Gaussians."""
    return load(_DEFAULTS.read_bytes())[str(stages_for(bits))].clone()


def shared(codebooks: Tensor) -> Tensor:
    """The tensor that all layers with these values on this device hold."""
    if codebooks.is_meta:
        return codebooks
    key = codebooks.device, _content(codebooks)
    held = _in_use.get(key)
    if held is None or (held.device, _content(held)) != key:
        # An inference tensor would keep gradients from every later layer.
        with torch.inference_mode(False):
            held = _in_use[key] = codebooks.detach().clone(memory_format=torch.contiguous_format)
    return held


def _content(codebooks: Tensor) -> bytes:
    return codebooks.numpy(force=True).tobytes()
