"""Calibration data: the model's inputs, and which of their positions are padding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# Small batches bound the memory of activations and logits, and give tuning more steps.
_TOKENS_PER_BATCH = 512
_TOKEN_KEYS = {"input_ids", "attention_mask", "token_type_ids", "position_ids", "labels"}
_MASK_KEYS = "attention_mask", "decoder_attention_mask"


def map_tensors(function: Callable[[Any], Any], value: Any, kind: type = Tensor) -> Any:
    """Rebuilds nested tuples, lists and dicts with `function` of each `kind` in them."""
    if isinstance(value, kind):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item, kind) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item, kind) for key, item in value.items()}
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


@dataclass(frozen=True)
class Batch:
    """The arguments of one call of the model."""

    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]

    def run(self, model: Callable[..., Any], device: torch.device) -> Any:
        def moved(tensor: Tensor) -> Tensor:
            in_fp32 = device.type == "cpu" and tensor.is_floating_point()
            return tensor.detach().to(device, torch.float32 if in_fp32 else None, copy=True)

        try:
            return model(*map_tensors(moved, self.args), **map_tensors(moved, self.kwargs))
        except Exception as error:
            shapes = map_tensors(lambda tensor: tuple(tensor.shape), [*self.args, self.kwargs])
            error.add_note(f"The model was called on calibration inputs of shapes {shapes!r:.300}")
            raise

    def without_padding(self, tensor: Tensor) -> Tensor:
        """The rows `(positions, width)` that no mask of a fitting shape marks as padding."""
        rows = tensor.reshape(-1, tensor.shape[-1])
        masks = [
            mask.flatten() != 0
            for key in _MASK_KEYS
            if isinstance(mask := self.kwargs.get(key), Tensor) and mask.ndim == 2
            if tensor.shape[:-1] in (mask.shape, (mask.numel(),))
        ]
        return rows[torch.stack([mask.to(rows.device) for mask in masks]).all(0)] if masks else rows


def _is_tokens(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()


def _split_rows(tokens: Tensor) -> tuple[Tensor, ...]:
    return torch.split(tokens, max(_TOKENS_PER_BATCH // max(tokens.shape[1], 1), 1))


def _check_token_ids(ids: object, number: int) -> None:
    """A tokenizer gives lists by default, and a dataset's rows have no batch axis."""
    if isinstance(ids, list | tuple) or (isinstance(ids, Tensor) and ids.ndim < 2):
        found = f"shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else type(ids).__name__
        raise TypeError(
            f"calibration's input_ids must be a tensor (batch, length), got {found} in item "
            f"{number}; tokenise with return_tensors='pt', and batch a dataset with a DataLoader"
        )


def _batches(item: object, number: int) -> list[Batch]:
    if isinstance(item, list | tuple) and len(item) == 1:
        # So a DataLoader gives the batches of a TensorDataset.
        (item,) = item
    if isinstance(item, Tensor):
        return [Batch((part,), {}) for part in (_split_rows(item) if _is_tokens(item) else [item])]
    if not isinstance(item, Mapping):
        advice = "; of (input, label) pairs, give the inputs" * isinstance(item, list | tuple)
        raise TypeError(
            "calibration must hold tensors or dicts of keyword arguments, "
            f"got {type(item).__name__} as item {number}{advice}"
        )
    kwargs = {key: value for key, value in item.items() if key != "use_cache"}
    _check_token_ids(kwargs.get("input_ids"), number)
    is_text = kwargs.keys() <= _TOKEN_KEYS and all(map(_is_tokens, kwargs.values()))
    if not is_text or len({value.shape for value in kwargs.values()}) != 1:
        return [Batch((), kwargs)]
    parts = zip(*map(_split_rows, kwargs.values()), strict=True)
    return [Batch((), dict(zip(kwargs, part, strict=True))) for part in parts]


def _has_positions(batch: Batch) -> bool:
    mask = batch.kwargs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        return bool(mask.any())
    return any(tensor.numel() for tensor in tensors_in((batch.args, batch.kwargs)))


def read_batches(calibration: Iterable[Tensor | Mapping[str, Any]]) -> list[Batch]:
    """Goes through the iterable once. Batches of nothing but tokens are split by rows."""
    if isinstance(calibration, Tensor | Mapping | str) or not isinstance(calibration, Iterable):
        raise TypeError(
            "calibration must be an iterable of model inputs, such as a list of batches, "
            f"got {type(calibration).__name__}"
        )
    batches = [part for number, item in enumerate(calibration) for part in _batches(item, number)]
    if not (batches := list(filter(_has_positions, batches))):
        raise ValueError("calibration must hold an input that is not empty or padding, got none")
    return batches
