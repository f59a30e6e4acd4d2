"""Accounts for a model's bytes before and after quantisation."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tabulate import tabulate
from torch import Tensor, nn
from tqdm import tqdm

OTHER = "(other)"
_LARGE_SHARE = 0.01
_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")


class Size(NamedTuple):
    """Bytes before and after quantisation."""

    before: int
    after: int


@dataclass(frozen=True)
class Report:
    """What `quantize_model` did. `print` gives a summary.

    Attributes:
        quantized: The names of the layers that were replaced.
        left: Maps the name of each linear layer or layer of experts that stays as it was to the
            reason.
        sizes: Maps names to `(before, after)` in bytes. It has each of those layers, every other
            tensor of the `state_dict` with two or more axes or 1% of the bytes, and the rest as
            `"(other)"`. A tied tensor counts once, under its first name.
        uncalibrated: The quantised layers that no calibration input reached, if there was any.
    """

    quantized: list[str]
    left: dict[str, str]
    sizes: dict[str, Size] = field(default_factory=dict)
    uncalibrated: list[str] = field(default_factory=list)

    def __setstate__(self, state: dict[str, object]) -> None:
        # Reports that version 0.1.0 pickled lack these two.
        vars(self).update({"sizes": {}, "uncalibrated": []}, **state)

    @property
    def bytes_before(self) -> int:
        """The size of the whole model as it was."""
        return sum(size.before for size in self.sizes.values())

    @property
    def bytes_after(self) -> int:
        """The size of the whole model as it is."""
        return sum(size.after for size in self.sizes.values())

    def __str__(self) -> str:
        lines = [f"Quantised {len(self.quantized)} linear layers"]
        lines += (f"Left {name}: {reason}" for name, reason in self.left.items())
        lines += (f"No calibration input reached {name}" for name in self.uncalibrated)
        return "\n".join([*lines, self._table()] if self.sizes else lines)

    def _table(self) -> str:
        """Names that differ only in their numbers share a row."""
        quantized = set(self.quantized)
        groups: dict[tuple[str, str], list[str]] = defaultdict(list)
        for name in self.sizes:
            outcome = "quantised" if name in quantized else "unchanged"
            groups[_NUMBER.sub("*", name), outcome].append(name)
        rows = []
        for (pattern, outcome), names in groups.items():
            label = names[0] if len(names) == 1 else f"{pattern} ({len(names)})"
            before = sum(self.sizes[name].before for name in names)
            after = sum(self.sizes[name].after for name in names)
            rows.append((label, format_bytes(before), format_bytes(after), outcome))
        rows.append(("total", format_bytes(self.bytes_before), format_bytes(self.bytes_after), ""))
        alignment = "left", "right", "right", "left"
        headers = "", "before", "after", ""
        return str(tabulate(rows, headers, tablefmt="plain", colalign=alignment))


def format_bytes(count: int) -> str:
    return str(tqdm.format_sizeof(count, "B")) if count >= 1000 else f"{count}B"


def make_report(model: nn.Module, layers: Mapping[str, nn.Module], left: dict[str, str]) -> Report:
    """Takes the model before `layers` replace its modules of those names."""
    tensors = _distinct_tensors(model)
    large = _LARGE_SHARE * sum(tensor.nbytes for tensor in tensors.values())
    before: dict[str, int] = defaultdict(int)
    other = 0
    for name, tensor in tensors.items():
        owner = name.rpartition(".")[0]
        if owner in layers or owner in left:
            before[owner] += tensor.nbytes
        elif tensor.ndim >= 2 or tensor.nbytes >= large:
            before[name] = tensor.nbytes
        else:
            other += tensor.nbytes
    sizes = {name: Size(count, count) for name, count in before.items()}
    for name, layer in layers.items():
        after = sum(tensor.nbytes for tensor in _distinct_tensors(layer).values())
        sizes[name] = Size(before[name], after)
    return Report(list(layers), left, sizes | {OTHER: Size(other, other)})


def _distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    firsts: dict[int, tuple[str, Tensor]] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and not (value.is_sparse or nn.parameter.is_lazy(value)):
            firsts.setdefault(id(value), (name, value))
    return dict(firsts.values())
