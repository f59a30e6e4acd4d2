"""A quantised model as one safetensors file. docs/codec.md gives the format."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Collection, Hashable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fastkern.codec import checks
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.modules import QuantizedLinear
from fastkern.codec.targets import check_model, replace_layers
from fastkern.runtime.cache import written_aside

FORMAT, FORMAT_VERSION = "fastkern.codec", 1


def _state(model: nn.Module) -> dict[str, Tensor]:
    check_model(model)
    if isinstance(model, nn.Linear | QuantizedLinear):
        raise TypeError("model must hold linear layers, got one; wrap it in nn.Sequential")
    state = model.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.is_meta or value.layout != torch.strided:
            raise ValueError(f"model must hold only dense tensors with values, but {name} is none")
    return state


def _aliases(state: dict[str, Tensor], by_value: Collection[str] = ()) -> dict[str, str]:
    """Maps each tied tensor's other names to its first. Those in `by_value` are tied if equal."""
    firsts: dict[Hashable, str] = {}
    found = {}
    for name, t in state.items():
        if name in by_value:
            first = firsts.setdefault(t.numpy(force=True).tobytes(), name)
        else:
            first = firsts.setdefault((t.device, t.data_ptr(), t.dtype, t.shape, t.stride()), name)
        if first != name and t.numel():
            found[name] = first
    return found


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model's whole state as one safetensors file. Equal codebooks are stored once.

    Args:
        model: Usually from `quantize_model`. A lone layer must be wrapped in `nn.Sequential`.
        path: The file. One that exists is replaced in one step, or not at all.

    Raises:
        TypeError: `model` is no module, or is itself a linear layer.
        ValueError: Its state holds a meta or sparse tensor, or something that is no tensor.
        OSError: `path` is a folder, lies in none, or cannot be written.
    """
    state, target = _state(model), Path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"path must name a file, got the folder {path}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path must lie in an existing folder, got {path}")
    modules = model.named_modules(remove_duplicate=False)
    layers = [name for name, module in modules if isinstance(module, QuantizedLinear)]
    aliases = _aliases(state, by_value={f"{name}.codebooks" for name in layers})
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "layers": json.dumps(layers),
        "aliases": json.dumps(aliases),
    }
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in state.items()
        if name not in aliases
    }
    with written_aside(target) as draft:
        # safetensors makes its files private; this one should be like any other.
        model_of_mode = target if target.exists() else draft.with_name(f"{draft.name}.mode")
        model_of_mode.open("a").close()
        save_file(tensors, draft, metadata)
        shutil.copymode(model_of_mode, draft)


def _check_version(metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"expected the format {FORMAT!r}, got {metadata.get('format')!r}")
    version = metadata.get("format_version", "")
    if version != str(FORMAT_VERSION):
        is_newer = version.isdecimal() and int(version) > FORMAT_VERSION
        advice = "; it needs a newer fastkern" if is_newer else ""
        raise ValueError(f"expected format version {FORMAT_VERSION}, got {version!r}{advice}")


def _read(path: Path) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors under all their names, and the names of the quantised layers."""
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            _check_version(metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        tensors |= {name: tensors[first] for name, first in json.loads(metadata["aliases"]).items()}
        return tensors, [str(name) for name in json.loads(metadata["layers"])]
    except SafetensorError as error:
        raise ValueError(f"it is truncated or no safetensors file ({error})") from error
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"its metadata is damaged ({error!r})") from error


def _layer(name: str, linear: nn.Module | None, tensors: dict[str, Tensor]) -> QuantizedLinear:
    """Takes the packed weight out of `tensors`."""
    if not isinstance(linear, nn.Linear):
        found = "nothing" if linear is None else type(linear).__name__
        raise ValueError(f"it needs an unquantised nn.Linear at {name}, but the model has {found}")
    keys = [f"{name}.{field}" for field in PackedWeight._fields]
    if missing := [key for key in keys if key not in tensors]:
        raise ValueError(f"it lacks {', '.join(missing)}")
    packed = PackedWeight(*(tensors.pop(key).to(linear.weight.device) for key in keys))
    try:
        shape = checks.check_packed(*packed)
    except (TypeError, ValueError) as error:
        raise ValueError(f"its layer {name} is damaged: {error}") from error
    if shape != linear.weight.shape:
        raise ValueError(f"its {name} has shape {shape}, the model's {tuple(linear.weight.shape)}")
    if not all(tensor.isfinite().all() for tensor in packed if tensor.is_floating_point()):
        raise ValueError(f"its layer {name} is damaged: it holds NaN or infinite values")
    return QuantizedLinear(packed, linear.bias, linear.weight.dtype)


def _check_fit(tensors: dict[str, Tensor], wanted: dict[str, Tensor]) -> None:
    if missing := sorted(wanted.keys() - tensors.keys()):
        raise ValueError(f"it lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    if extra := sorted(tensors.keys() - wanted.keys()):
        raise ValueError(f"it has {len(extra)} tensors that the model lacks, such as {extra[0]}")
    for name, own in wanted.items():
        stored = tensors[name]
        if stored.shape != own.shape or stored.is_floating_point() != own.is_floating_point():
            raise ValueError(
                f"its {name} is {stored.dtype} {tuple(stored.shape)}, "
                f"the model's {own.dtype} {tuple(own.shape)}"
            )
    for name, first in _aliases(wanted).items():
        if tensors[name] is not tensors[first] and not torch.equal(tensors[name], tensors[first]):
            raise ValueError(f"its {name} and {first} differ, but the model ties them")


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Fills a model from `save`'s file, and replaces the layers that the file holds quantised.

    Args:
        model: Freshly built and unquantised. It keeps its devices and dtypes.
        path: The file.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is no module, or is itself a linear layer.
        FileNotFoundError: `path` names no file.
        ValueError: The file is damaged, foreign, newer or for another model. The model is then
            unchanged.
    """
    state, modules = _state(model), dict(model.named_modules(remove_duplicate=False))
    if not Path(path).is_file():
        raise FileNotFoundError(f"path must name a file, got {path}")
    try:
        tensors, names = _read(Path(path))
        layers = {name: _layer(name, modules.get(name), tensors) for name in names}
        replaced = {f"{name}.weight" for name in layers}
        for name, first in _aliases(state).items():
            if tied := {name, first} & replaced:
                raise ValueError(f"its {tied.pop()} is quantised, but the model ties it")
        _check_fit(tensors, {name: t for name, t in state.items() if name not in replaced})
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    replace_layers(model, layers)
    model.load_state_dict(tensors, strict=False)
    return model
