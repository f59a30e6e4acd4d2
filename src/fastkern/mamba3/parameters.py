"""The parameters that belong to the mixer itself, and not to a norm or a projection."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from fastkern.mamba3.layer import Sizes
from fastkern.runtime.torch_compat import parameters_of

_NO_WEIGHT_DECAY = ("dt_bias", "D")


class StepSizes(NamedTuple):
    """The initial Δ is log-uniform from `min` to `max`, and at least `floor`."""

    min: float = 1e-3
    max: float = 0.1
    floor: float = 1e-4


class MixerParameters(nn.Module):
    """Makes and initialises them, and keeps `_no_weight_decay` on those that have it.

    PyTorch drops a parameter's attributes whenever it replaces the parameter: in `deepcopy`,
    `to_empty`, `load_state_dict(assign=True)` and `fully_shard`.
    """

    dt_bias: nn.Parameter
    D: nn.Parameter
    sizes: Sizes
    # Mixers that version 0.1.0 pickled have none of their own.
    initial_step_sizes = StepSizes()

    def _make_parameters(self, device: torch.device | str | None) -> None:
        sizes = self.sizes
        per_rank = sizes.heads, sizes.rank

        def blank(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=torch.float32))

        self.dt_bias, self.D = blank(sizes.heads), blank(sizes.heads)
        self.B_bias, self.C_bias = blank(*per_rank, sizes.d_state), blank(*per_rank, sizes.d_state)
        for name in ("mimo_x", "mimo_z", "mimo_o"):
            weight = blank(*per_rank, sizes.headdim) if sizes.is_mimo else None
            self.register_parameter(name, weight)
        self._reset_own_parameters()

    def initial_values(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields each of these parameters with a freshly drawn initial value."""
        low, high, floor = self.initial_step_sizes
        delta = torch.empty_like(self.dt_bias, dtype=torch.float32)
        delta = delta.uniform_(math.log(low), math.log(high)).exp().clamp(min=floor)
        # The inverse of softplus.
        yield self.dt_bias, delta + (-(-delta).expm1()).log()
        constants = {"D": 1.0, "B_bias": 1.0, "C_bias": 1.0}
        if self.sizes.is_mimo:
            share = 1 / self.sizes.rank
            constants |= {"mimo_x": share, "mimo_z": 1.0, "mimo_o": share}
        for name, value in constants.items():
            parameter = getattr(self, name)
            yield parameter, torch.full_like(parameter, value)

    @torch.no_grad()
    def _reset_own_parameters(self) -> None:
        for parameter, value in self.initial_values():
            parameter.copy_(value)

    def _mark_no_weight_decay(self) -> None:
        for name in _NO_WEIGHT_DECAY:
            if (parameter := parameters_of(self).get(name)) is not None:
                parameter._no_weight_decay = True

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _NO_WEIGHT_DECAY:
            self._mark_no_weight_decay()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._mark_no_weight_decay()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._mark_no_weight_decay()
        return self
