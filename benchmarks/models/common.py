"""What the whole models share: a base for their cases, and one for each kind of asv class."""

from __future__ import annotations

from abc import abstractmethod
from typing import Any

import torch

from benchmarks.harness import measuring, suite, tracks
from benchmarks.harness.case import Binder, Calls, Case, Inputs
from benchmarks.harness.errors import Errors, Truth
from benchmarks.harness.timers import Call


def whole(call: Call, verified: Call | None = None) -> Calls:
    """A model's call. It is timed by the wall clock, because its user waits for the host too."""
    return Calls(call, waits=True, verified=verified)


def exact(values: torch.Tensor, dtype: torch.dtype) -> Truth:
    """The truth for a result in `dtype`, from a model of higher precision."""
    values = values.double()
    # Every output sums many terms, so a small one has the error of a typical one.
    typical = values.square().mean().sqrt().item()
    return Truth(values, dtype, typical * torch.finfo(dtype).eps)


class Model(Case):
    """One call of a model with seeded random weights. `eager` is the stock model.

    Its op names the model and the call, as `wan_decode` does.
    """

    family = "models"
    default_dtype = torch.bfloat16

    @property
    @abstractmethod
    def max_error(self) -> float:
        """The relative L2 error that fastkern and its peers may have."""

    @property
    def tolerance(self) -> str:
        return f"relative L2 of {self.max_error:g}"

    def tolerance_used(self, errors: Errors, inputs: Inputs, truth: Truth) -> float:
        return errors.relative_l2 / self.max_error

    def accepts_peer(self, errors: Errors, truth: Truth) -> bool:
        return errors.relative_l2 <= self.max_error

    def metrics(self, result: Any, errors: Errors) -> dict[str, float]:
        return {"relative L2": errors.relative_l2}

    def cold_copies(self, inputs: Inputs, device: torch.device) -> list[Inputs]:
        """None, as a model's layers evict each other from L2."""
        return []

    def yardsticks(self) -> dict[str, Binder]:
        return {}


@tracks.in_unit("relative L2")
def _relative_error(self: suite.Recorded, *_: object) -> float:
    """Against the same model in higher precision."""
    return self.metric("relative L2")


class OnGpu(suite.Recorded):
    """A subclass gives `case` and `params`, for a model that is cut to a few layers."""

    venue = measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error
    track_peak_memory = tracks.peak_memory
    track_wall_time = tracks.wall_time


class OnCpu(suite.Recorded):
    """A subclass gives `case` and `params`, for a tiny model on a machine without a GPU."""

    venue = measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error
    track_damped_wall_ratio = tracks.damped_wall_ratio
