"""The steps of a calibrated quantisation, on a working copy of the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import torch
from torch import nn

from fastkern.codec.calibration import sensitivity, sequential, tuning
from fastkern.codec.calibration.batches import Batch
from fastkern.codec.calibration.blocks import find_blocks, on_device
from fastkern.codec.calibration.recording import Recording, record
from fastkern.codec.calibration.working_copy import device_of, working_copy
from fastkern.codec.checkpoint import Checkpoint
from fastkern.codec.encoder import Encoder, PackedWeight, progress_bar
from fastkern.codec.targets import LinearTarget, Target


class Calibrator:
    """It never changes the model that it is given."""

    def __init__(
        self,
        model: nn.Module,
        targets: Sequence[Target],
        batches: Sequence[Batch],
        device: torch.device | None,
        seed: int,
        progress: bool,
    ) -> None:
        self._model = working_copy(model, device)
        for module in self._model.modules():
            # A block that is run again would find its own keys and values in the cache.
            if hasattr(getattr(module, "config", None), "use_cache"):
                module.config.use_cache = False  # type: ignore[union-attr]
        self._targets = [replace(t, module=self._model.get_submodule(t.name)) for t in targets]
        self._blocks = find_blocks(self._model, {t.module: t.size for t in self._targets})
        self._batches, self._device, self._seed, self._progress = batches, device, seed, progress
        self._teachers = Recording([], []).teachers

    def _record(self) -> Recording:
        with progress_bar(len(self._batches), self._progress, "Running", "batches") as bar:
            return record(
                self._model, self._blocks, self._targets, self._batches, self._device, bar.update
            )

    def sensitivities(self) -> dict[str, float]:
        blocks = self._record().blocks
        return sensitivity.sensitivities(
            self._model, blocks, self._batches, self._device, self._seed
        )

    def quantize(
        self, encoders: Mapping[str, Encoder], checkpoint: Checkpoint
    ) -> dict[str, list[PackedWeight]]:
        """The packed weights of each target that the batches reach."""
        blocks, self._teachers = self._record()
        total = sum(target.size for block in blocks for target in block.targets)
        with progress_bar(total, self._progress) as bar:
            return sequential.quantize_blocks(
                blocks, encoders, self._device, checkpoint, bar.update
            )

    def tune(
        self, packed: Mapping[str, list[PackedWeight]], gains: Sequence[str], epochs: int
    ) -> tuning.Factors | None:
        """Takes every target's weights. The working copy is quantised from here on."""
        if not (steps := tuning.steps(len(self._teachers), epochs)):
            return None
        device = self._device or device_of(self._model)
        for target in self._targets:
            weights = packed[target.name]
            home, dtype = target.weights[0].device, target.weights[0].dtype
            # Packed layers need 16 bits on a GPU, and a CPU is much quicker with dense ones.
            if dtype == torch.float32:
                sequential.overwrite(target, weights)
            else:
                layer = target.replacement([weight.to(home) for weight in weights])
                self._model.set_submodule(target.name, layer.requires_grad_(False))
        stored = [weight for weights in packed.values() for weight in weights]
        bits = fmean([len(w.codebooks) for w in stored], [w.indices.shape[1] for w in stored])
        rows = {
            target.name: packed[target.name][0].row_scales
            for target in self._targets
            if isinstance(target, LinearTarget)
        }
        with (
            on_device(self._model, self._device),
            progress_bar(steps, self._progress, "Tuning", "batches") as bar,
        ):
            teachers, seed = self._teachers, self._seed
            return tuning.tune(
                self._model, rows, gains, teachers, device, bits, epochs, seed, bar.update
            )
