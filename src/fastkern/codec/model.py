"""Replaces a whole model's linear layers."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor, nn

from fastkern.codec.encoder import Encoder, check_weight, progress_bar
from fastkern.codec.report import Report, make_report
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.codec.targets import as_target, check_model, find_targets, replace_layers

__all__ = ["Report", "quantize_model"]


def quantize_model(
    model: nn.Module,
    bits: int,
    skip: Iterable[str] = (),
    *,
    codebooks: Tensor | None = None,
    beam: int = DEFAULT_BEAM,
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Replaces a model's `nn.Linear` and GPT-2 `Conv1D` layers with `QuantizedLinear`s, in place.

    It leaves PEFT's adapters, and layers that are tied, hooked, empty or of a subclass. After an
    error or interruption the model is unchanged.

    Args:
        model: Holds linear layers in fp16, bf16 or fp32, on any devices.
        bits: Per weight: 2, 3 or 4.
        skip: Modules to leave, with all that they hold. Each is a full name or, if no module has
            that, the end of a name (`down_proj`) or a pattern (`layers.0.*_proj`).
        codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
        beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
        seed: Chooses the rotation's signs. The global random state is not touched.
        progress: Shows a bar on stderr once a second has passed.

    Returns:
        Which layers were replaced, why the others were not, and the bytes before and after.

    Raises:
        TypeError: `model` is no module or is itself a linear layer, or a weight has another dtype.
        ValueError: `skip` names no module, a weight is not finite, or an option is out of range.
    """
    check_model(model)
    if as_target("", model):
        raise TypeError("model must hold linear layers, got one; use QuantizedLinear.from_linear")
    encoder = Encoder(bits, codebooks, beam, seed)
    targets, left = find_targets(model, skip)
    for target in targets:
        for weight in target.weights:
            check_weight(f"{target.name}.weight", weight)

    layers = {}
    total = sum(weight.numel() for target in targets for weight in target.weights)
    with progress_bar(total, progress) as bar:
        for target in targets:
            packed = [encoder.encode(weight, bar.update) for weight in target.weights]
            layers[target.name] = target.replacement(packed)
    report = make_report(model, layers, left)
    replace_layers(model, layers)
    return report
