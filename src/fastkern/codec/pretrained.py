"""What the codec owes a model of transformers, which it recognises without importing."""

from __future__ import annotations

import gc
import importlib
import sys

from torch import nn

_FIRST_SUPPORTED = 5, 17


def fp32_names(model: nn.Module) -> list[str]:
    """The last names of the layers that would overflow in fp16, by their model's account."""
    lists = "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"
    holders = filter(_is_pretrained, model.modules())
    return [name for each in holders for key in lists for name in getattr(each, key, None) or ()]


def enable_save_pretrained(model: nn.Module) -> None:
    """Without this, `save_pretrained` writes a folder that loads with random weights."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is None:
        return
    if tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) < _FIRST_SUPPORTED:
        return
    # `model` may be a part of the one that is saved, and a module does not know what holds it.
    alive = [each for each in gc.get_objects() if issubclass(type(each), base)]
    parts = set(model.modules())
    for each in alive:
        is_built = "training" in vars(each)
        if is_built and not parts.isdisjoint(each.modules()):
            # The codec's one call upwards: whoever saves the model need not have imported this.
            name = "fastkern.integrations.transformers.quantization.quantizer"
            importlib.import_module(name).attach(each)


def _is_pretrained(module: nn.Module) -> bool:
    kinds = ((kind.__module__, kind.__name__) for kind in type(module).__mro__)
    return ("transformers.modeling_utils", "PreTrainedModel") in kinds
