"""A quantised model as one safetensors file. docs/codec.md gives the format."""

from __future__ import annotations

import base64
import json
import os
import shutil
from collections.abc import Collection, Hashable
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from fastkern.codec import checks
from fastkern.codec.encoder import PackedWeight
from fastkern.codec.format import BITS_PER_STAGE, STAGES
from fastkern.codec.placeholders import packed_names, placeholder
from fastkern.codec.targets import QUANTIZED, as_target, check_model, link_siblings, replace_layers
from fastkern.runtime.cache import written_aside
from fastkern.runtime.torch_compat import without_compile_wrappers

FORMAT, FORMAT_VERSION = "fastkern.codec", 1
# Non-persistent buffers go in the header, which safetensors limits to 100 MB.
_MAX_BUFFER_BYTES = 2**24


class _File(NamedTuple):
    tensors: dict[str, Tensor]
    layers: list[str]
    buffers: dict[str, Tensor]


def _state(model: nn.Module) -> dict[str, Tensor]:
    check_model(model)
    if isinstance(model, QUANTIZED) or as_target("", model):
        raise TypeError("model must hold linear layers, got one; wrap it in nn.Sequential")
    state = model.state_dict(keep_vars=True)
    for name, value in state.items():
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            raise ValueError(f"model must hold only dense tensors with values, but {name} is none")
    return _plainly_named(state)


def _plainly_named(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {without_compile_wrappers(name): tensor for name, tensor in tensors.items()}


def _non_persistent(model: nn.Module, state: Collection[str]) -> dict[str, Tensor]:
    buffers = _plainly_named(dict(model.named_buffers(remove_duplicate=False)))
    return {name: buffer for name, buffer in buffers.items() if name not in state}


def _aliases(state: dict[str, Tensor], by_value: Collection[str] = ()) -> dict[str, str]:
    """Maps each tied tensor's other names to its first. Those in `by_value` are tied if equal."""
    firsts: dict[Hashable, str] = {}
    found = {}
    for name, t in state.items():
        place: Hashable = id(t) if t.is_meta else (t.device, t.data_ptr(), t.stride())
        if name in by_value and t.numel():
            place = _on_cpu(t).view(-1).view(torch.uint8).numpy().tobytes()
        first = firsts.setdefault((place, t.dtype, t.shape), name)
        if first != name and t.numel():
            found[name] = first
    return found


def _on_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _buffer_metadata(buffers: dict[str, Tensor]) -> dict[str, str]:
    """As many as fit, smallest first. Among the tensors, older readers would refuse them."""
    small = {
        name: buffer
        for name, buffer in buffers.items()
        if buffer.layout == torch.strided
        and not buffer.is_meta
        and buffer.dtype != torch.complex128
        and 0 < buffer.nbytes <= _MAX_BUFFER_BYTES
    }
    aliases, kept, room = _aliases(small, by_value=small), {}, _MAX_BUFFER_BYTES
    for name in sorted(small.keys() - aliases.keys(), key=lambda name: (small[name].nbytes, name)):
        room -= small[name].nbytes
        if room >= 0:
            kept[name] = _on_cpu(small[name])
    if not kept:
        return {}
    return {
        "buffers": base64.b64encode(safetensors.torch.save(kept)).decode(),
        "buffer_aliases": json.dumps({name: to for name, to in aliases.items() if to in kept}),
    }


def save(model: nn.Module, path: str | os.PathLike[str]) -> None:
    """Writes a model's whole state as one safetensors file. Equal codebooks are stored once.

    Args:
        model: Usually from `quantize_model`, compiled or not. A lone layer must be wrapped in
            `nn.Sequential`.
        path: The file; `~` is expanded. One that exists is replaced in one step, or not at all.

    Raises:
        TypeError: `model` is no module, or is itself a linear layer.
        ValueError: Its state holds a meta or sparse tensor, or something that is no tensor.
        OSError: `path` is a folder, lies in none, or cannot be written.
    """
    state, target = _state(model), Path(os.path.expanduser(path)).resolve()
    if empty := [name for name, tensor in state.items() if tensor.is_meta]:
        raise ValueError(f"model must hold only dense tensors with values, but {empty[0]} is none")
    if target.is_dir() or os.path.basename(path) in ("", ".", ".."):
        raise IsADirectoryError(f"path must name a file, got the folder {path}")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path must lie in an existing folder, got {path}")
    layers = {name: m for name, m in _modules(model).items() if isinstance(m, QUANTIZED)}
    codebooks = {f"{name}.{keys[0]}" for name, m in layers.items() for keys in packed_names(m)}
    aliases = _aliases(state, by_value=codebooks)
    metadata = {
        "format": FORMAT,
        "format_version": str(FORMAT_VERSION),
        "layers": json.dumps(list(layers)),
        "aliases": json.dumps(aliases),
        **_buffer_metadata(_non_persistent(model, state)),
    }
    tensors = {name: _on_cpu(tensor) for name, tensor in state.items() if name not in aliases}
    with written_aside(target) as draft:
        # safetensors makes its files private; this one should be like any other.
        model_of_mode = target if target.exists() else draft.with_name(f"{draft.name}.mode")
        model_of_mode.open("a").close()
        try:
            save_file(tensors, draft, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        shutil.copymode(model_of_mode, draft)


def _modules(model: nn.Module) -> dict[str, nn.Module]:
    """A compiled module comes after its wrapper, and so takes the name."""
    modules = model.named_modules(remove_duplicate=False)
    return {without_compile_wrappers(name): module for name, module in modules}


def _check_version(metadata: dict[str, str]) -> None:
    if metadata.get("format") != FORMAT:
        raise ValueError(f"expected the format {FORMAT!r}, got {metadata.get('format')!r}")
    version = metadata.get("format_version", "")
    if version != str(FORMAT_VERSION):
        is_newer = version.isdecimal() and int(version) > FORMAT_VERSION
        advice = "; it needs a newer fastkern" if is_newer else ""
        raise ValueError(f"expected format version {FORMAT_VERSION}, got {version!r}{advice}")


def _read(path: Path) -> _File:
    """Gives the tensors under all their names."""

    def with_aliases(tensors: dict[str, Tensor], aliases: str) -> dict[str, Tensor]:
        others = {name: tensors[first] for name, first in json.loads(aliases).items()}
        return _plainly_named(tensors | others)

    # safetensors calls any file that it cannot open missing.
    path.open("rb").close()
    try:
        # Tensors that map the file would change with it.
        with safe_open(path, "pt", backend="pread") as file:
            metadata = file.metadata() or {}
            _check_version(metadata)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        buffers = {}
        if "buffers" in metadata:
            stored = safetensors.torch.load(base64.b64decode(metadata["buffers"]))
            buffers = with_aliases(stored, metadata["buffer_aliases"])
        layers = [without_compile_wrappers(name) for name in json.loads(metadata["layers"])]
        return _File(with_aliases(tensors, metadata["aliases"]), layers, buffers)
    except SafetensorError as error:
        raise ValueError(f"it is truncated or no safetensors file ({error})") from error
    except (AttributeError, KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"its metadata is damaged ({error!r})") from error


def _placeholder(name: str, dense: nn.Module | None, tensors: dict[str, Tensor]) -> nn.Module:
    """The layer that the file's packed weights fit, once they are checked."""
    if dense is None or not (target := as_target(name, dense)):
        found = "nothing" if dense is None else type(dense).__name__
        raise ValueError(
            f"it needs an unquantised nn.Linear, Conv1D or experts at {name}, "
            f"but the model has {found}"
        )
    layer = placeholder(target, STAGES[-1] * BITS_PER_STAGE)
    for fields in packed_names(layer):
        keys = [f"{name}.{field}" for field in fields]
        if missing := [key for key in keys if key not in tensors]:
            raise ValueError(f"it lacks {', '.join(missing)}")
        packed = PackedWeight(*(tensors[key] for key in keys))
        try:
            shape = checks.check_packed(*packed)
        except (TypeError, ValueError) as error:
            raise ValueError(f"its layer {name} is damaged: {error}") from error
        wanted = checks.check_packed(*map(layer.get_buffer, fields))
        if shape != wanted:
            raise ValueError(f"its {name} has shape {shape}, the model's {wanted}")
        if not all(tensor.isfinite().all() for tensor in packed if tensor.is_floating_point()):
            raise ValueError(f"its layer {name} is damaged: it holds NaN or infinite values")
    return placeholder(target, len(packed.codebooks) * BITS_PER_STAGE)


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


def _state_with(
    state: dict[str, Tensor], modules: dict[str, nn.Module], layers: dict[str, nn.Module]
) -> dict[str, Tensor]:
    """The model's state once `layers` have replaced its modules of those names."""
    old: dict[str, Tensor] = {}
    new: dict[str, Tensor] = {}
    for name, layer in layers.items():
        old |= modules[name].state_dict(prefix=f"{name}.")
        new |= layer.state_dict(prefix=f"{name}.", keep_vars=True)
    for name, first in _aliases(state).items():
        if tied := {name, first} & (old.keys() - new.keys()):
            raise ValueError(f"its {tied.pop()} is quantised, but the model ties it")
    return {name: tensor for name, tensor in state.items() if name not in old} | new


def _missing_buffers(own: dict[str, Tensor], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Values for the non-persistent buffers that are on the meta device."""
    wanted = {name: buffer for name, buffer in own.items() if buffer.is_meta and buffer.numel()}
    for name, buffer in wanted.items():
        if name not in stored or stored[name].shape != buffer.shape:
            raise ValueError(
                f"it lacks the non-persistent buffer {name} {tuple(buffer.shape)}, which the "
                "model has on the meta device; build the model with only its parameters "
                "there, as accelerate.init_empty_weights does"
            )
    return {name: stored[name].clone() for name in wanted}


@torch.no_grad()
def _fill(model: nn.Module, tensors: dict[str, Tensor], devices: dict[str, torch.device]) -> None:
    """Empties `tensors`. What the model has on meta goes to its module's device, or the CPU."""
    modules, state, shared = _modules(model), _state(model), _aliases(tensors)
    made: dict[int, Tensor] = {}
    own = state | _non_persistent(model, state)
    for name, tensor in own.items():
        if not tensor.is_meta:
            continue
        owner, _, attribute = name.rpartition(".")
        value = tensors.pop(name) if name in tensors else torch.empty(tensor.shape, device="cpu")
        if id(tensor) not in made:
            value = value.to(devices.get(owner, "cpu"), tensor.dtype, copy=name in shared)
            is_parameter = isinstance(tensor, nn.Parameter)
            made[id(tensor)] = nn.Parameter(value, tensor.requires_grad) if is_parameter else value
        setattr(modules[owner], attribute, made[id(tensor)])
    names = {without_compile_wrappers(name): name for name in model.state_dict()}
    model.load_state_dict({names[name]: tensors.pop(name) for name in list(tensors)}, strict=False)


def load(model: nn.Module, path: str | os.PathLike[str]) -> nn.Module:
    """Fills a model from `save`'s file, and replaces the layers that the file holds quantised.

    Args:
        model: Freshly built and unquantised, compiled or not. It keeps its devices and dtypes.
            What it has on the meta device, non-persistent buffers too, is loaded to the CPU.
        path: The file; `~` is expanded.

    Returns:
        `model`.

    Raises:
        TypeError: `model` is no module, or is itself a linear layer.
        FileNotFoundError: `path` names no file.
        OSError: The file cannot be read.
        ValueError: The file is damaged, foreign, newer or for another model. The model is then
            unchanged.
    """
    state, modules, source = _state(model), _modules(model), Path(os.path.expanduser(path))
    if not source.is_file():
        raise FileNotFoundError(f"path must name a file, got {path}")
    try:
        tensors, names, buffers = _read(source)
        layers = {name: _placeholder(name, modules.get(name), tensors) for name in names}
        _check_fit(tensors, _state_with(state, modules, layers))
        tensors |= _missing_buffers(_non_persistent(model, state), buffers)
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from error
    dense = {name: next(modules[name].parameters()) for name in layers}
    devices = {name: weight.device for name, weight in dense.items() if not weight.is_meta}
    everything = model.named_modules(remove_duplicate=False)
    paths = {without_compile_wrappers(name): name for name, _ in everything}
    replace_layers(model, {paths[name]: layer for name, layer in layers.items()})
    _fill(model, tensors, devices)
    link_siblings(model)
    return model
