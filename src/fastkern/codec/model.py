"""Replaces a whole model's linear layers."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fastkern.codec import bits as bit_widths
from fastkern.codec.calibration.batches import Batch, read_batches, tensors_in
from fastkern.codec.calibration.calibrator import Calibrator
from fastkern.codec.calibration.tuning import DEFAULT_EPOCHS, Factors
from fastkern.codec.calibration.working_copy import device_of
from fastkern.codec.checkpoint import Checkpoint
from fastkern.codec.encoder import Encoder, PackedWeight, check_weight, progress_bar
from fastkern.codec.modules import QuantizedLinear
from fastkern.codec.report import Report, make_report
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.codec.targets import (
    KEPT_IN_FP32,
    Target,
    as_target,
    check_model,
    find_targets,
    matching,
    replace_layers,
)
from fastkern.runtime import autocast
from fastkern.runtime.checks import as_count, as_device

__all__ = ["Report", "quantize_model"]


def _norm_gains(model: nn.Module, skip: Sequence[str]) -> list[str]:
    modules = dict(model.named_modules())
    skipped = tuple(f"{name}." for entry in skip for name in matching(modules, entry))
    return [
        f"{name}.weight"
        for name, module in modules.items()
        if "norm" in type(module).__name__.lower() and not f"{name}.".startswith(skipped)
        if "weight" in dict(module.named_parameters(recurse=False))
    ]


def _all_inputs(
    model: nn.Module, batches: Sequence[Batch], encoders: Mapping[str, Encoder]
) -> Iterator[object]:
    """What the packed weights depend on."""
    for name, encoder in encoders.items():
        yield from (name, encoder.codebooks, encoder.beam, encoder.seed)
    yield from tensors_in(model.state_dict())
    yield from tensors_in([(batch.args, batch.kwargs) for batch in batches])


def _encode_plainly(
    targets: Sequence[Target],
    encoders: Mapping[str, Encoder],
    device: torch.device | None,
    checkpoint: Checkpoint,
    progress: bool,
) -> dict[str, list[PackedWeight]]:
    done = {}
    total = sum(target.size for target in targets)
    with progress_bar(total, progress and total > 0) as bar:
        for target in targets:
            if packed := checkpoint.read(target.name):
                bar.update(target.size)
            else:
                encode = encoders[target.name].encode
                packed = [encode(w.to(device), bar.update).to(w.device) for w in target.weights]
                checkpoint.write(target.name, packed)
            done[target.name] = packed
    return done


def _replacement(target: Target, packed: list[PackedWeight], tuned: Factors | None) -> nn.Module:
    packed = [weight.to(target.weights[0].device) for weight in packed]
    if tuned and target.name in tuned.rows:
        (weight,) = packed
        factors = tuned.rows[target.name].to(weight.row_scales)
        packed = [weight._replace(row_scales=weight.row_scales * factors)]
    return target.replacement(packed)


def _restore_packed_weight(layer: nn.Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Version 0.1.0 quantised the layers that a model keeps in fp32, and its states must load."""
    keys = [prefix + field for field in PackedWeight._fields]
    if all(key in state for key in keys):
        packed = PackedWeight(*map(state.pop, keys))
        state[f"{prefix}weight"] = QuantizedLinear(packed, None, torch.float32).dequantize()


def quantize_model(
    model: nn.Module,
    bits: float | Mapping[str, int],
    skip: Iterable[str] = (),
    *,
    calibration: Iterable[Tensor | Mapping[str, Any]] | None = None,
    epochs: int = DEFAULT_EPOCHS,
    device: torch.device | str | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    codebooks: Tensor | None = None,
    beam: int = DEFAULT_BEAM,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Replaces a model's linear layers and experts with quantised ones, in place.

    It leaves PEFT's adapters, and layers that are tied, hooked, empty or of a subclass. After an
    error or interruption the model is unchanged.

    Args:
        model: Holds `nn.Linear` layers, GPT-2's `Conv1D` or transformers' experts in fp16, bf16 or
            fp32, on any devices.
        bits: Per weight: 2, 3 or 4. A mapping sets them by names like those of `skip`, where the
            narrowest entry wins and `"*"` covers the rest. With `calibration`, a number between
            them is the mean, and the layers that matter most get more.
        skip: Modules to leave, with all that they hold. Each is a full name or, if no module has
            that, the end of a name (`down_proj`) or a pattern (`layers.0.*_proj`).
        calibration: Typical inputs of the model, each a tensor or a dict of keyword arguments.
            Positions where `attention_mask` is 0 do not count. With them, the model's outputs stay
            much closer to what they were, and the weights of its norms may change.
        epochs: Passes over `calibration` that tune the rows' scales and the norms' weights. The
            quantised model must fit on the device, unless this is 0.
        device: Where the work is done, a block of the model at a time; by default, where each
            block is. The model stays where it is.
        checkpoint: A folder that keeps each finished layer, so that the same call resumes after
            an interruption. It is created if need be, and never emptied.
        codebooks: fp16 `(bits, 256, 8)`, if all layers have the same bits; by default the shipped.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs and the order of tuning. The global random state is not
            touched.
        progress: Shows a bar on stderr for each step that takes a second or more.

    Returns:
        Which layers were replaced, why the others were not, and the bytes before and after.

    Raises:
        TypeError: `model` is no module or is itself a linear layer, a weight has another dtype, or
            `calibration` holds something else.
        ValueError: `skip` or `bits` names no module, `bits` leaves a layer out, a weight or an
            activation is not finite, `calibration` is empty, or an option is out of range.
        OSError: `checkpoint` cannot be written.
    """
    check_model(model)
    if as_target("", model):
        raise TypeError("model must hold linear layers, got one; use QuantizedLinear.from_linear")
    skip = [skip] if isinstance(skip, str) else list(skip)
    targets, left = find_targets(model, skip)
    names = [target.name for target in targets]
    epochs = as_count("epochs", epochs, min=0)
    device = None if device is None else as_device("device", device)
    is_budget = calibration is not None and bit_widths.is_budget(bits)
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = {} if is_budget else bit_widths.bits_by_name(bits, names, modules)
    widths = bit_widths.OFFERED if is_budget else set(chosen.values())
    by_bits = {width: Encoder(width, codebooks, beam, seed) for width in widths}
    for target in targets:
        for weight in target.weights:
            check_weight(f"{target.name}.weight", weight)
    batches = [] if calibration is None else read_batches(calibration)

    where = device or device_of(model)
    # Calibration works through hooks, which compiled code would trace or miss.
    eager = torch.compiler.set_stance("force_eager") if batches else nullcontext()
    with eager, torch.inference_mode(False), torch.no_grad(), autocast.suspended(where):
        calibrator = None
        if batches and targets:
            calibrator = Calibrator(model, targets, batches, device, seed, progress)
        if calibrator and is_budget:
            sizes = {target.name: target.size for target in targets}
            chosen = bit_widths.allocate(float(bits), sizes, calibrator.sensitivities())  # type: ignore[arg-type]
        encoders = {name: by_bits[chosen[name]] for name in names}
        kept = Checkpoint(checkpoint, _all_inputs(model, batches, encoders))
        packed = calibrator.quantize(encoders, kept) if calibrator else {}
        unreached = [target for target in targets if target.name not in packed]
        packed |= _encode_plainly(unreached, encoders, device, kept, progress)
        tuned = calibrator.tune(packed, _norm_gains(model, skip), epochs) if calibrator else None

        layers = {t.name: _replacement(t, packed.pop(t.name), tuned) for t in targets}
        report = make_report(model, layers, left)
        replace_layers(model, layers)
        for name, reason in left.items():
            if reason == KEPT_IN_FP32:
                modules[name].register_load_state_dict_pre_hook(_restore_packed_weight)
        for name, factors in tuned.gains.items() if tuned else ():
            gain = model.get_parameter(name)
            gain.copy_(gain * factors.to(gain.device))
    return replace(report, uncalibrated=[target.name for target in unreached if calibrator])
