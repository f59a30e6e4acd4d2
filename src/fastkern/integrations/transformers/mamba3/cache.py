"""The cache of a whole Mamba-3 model."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import Tensor
from transformers import Cache

from fastkern.mamba3 import Mamba3Cache
from fastkern.runtime.torch_compat import mark_static_address


class Mamba3ModelCache(Cache):
    """The state of a batch in every layer of a Mamba-3 model. It does not grow with the text.

    The first call that gets it makes its tensors. Without gradients, all later calls,
    `reorder_cache` and `reset` work in place, so that a CUDA graph can hold them.

    Args:
        is_compileable: Whether `generate` on a GPU compiles its decoding step into a CUDA graph.

    Attributes:
        states: Each layer's `Mamba3Cache`, by the layer's index.
    """

    is_compileable = False
    is_croppable = False

    def __init__(self, is_compileable: bool = False) -> None:
        super().__init__(layers=[])
        self.is_compileable = is_compileable
        self.states: dict[int, Mamba3Cache] = {}
        # A tensor, so that a graph's replays count too.
        self._length: Tensor | None = None

    def __len__(self) -> int:
        return len(self.states)

    @property
    def batch_size(self) -> int:
        """The number of rows, or -1 before the first call."""
        return self.states[0].ssm.shape[0] if self.states else -1

    def store(self, layer_idx: int, state: Mamba3Cache) -> None:
        """Makes `state` that of the layer `layer_idx`."""
        old = self.states.get(layer_idx)
        # A backward pass may need the old values.
        if old is None or old.ssm.requires_grad or torch.is_grad_enabled():
            self.states[layer_idx] = state
            for tensor in state:
                mark_static_address(tensor)
        else:
            old.copy_(state)

    def advance(self, count: int, device: torch.device) -> None:
        """Counts `count` more positions, padding included, in a tensor on `device`."""
        if self._length is None:
            self._length = torch.zeros((), dtype=torch.int64, device=device)
            mark_static_address(self._length)
        self._length.add_(count)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        """Returns the positions seen, which no `layer_idx` changes. It waits for the device."""
        return 0 if self._length is None else int(self._length)

    @torch.no_grad()
    def reset(self) -> None:
        """Returns every sequence to its start, and keeps the batch size."""
        for layer_idx, state in self.states.items():
            self.store(layer_idx, Mamba3Cache(*map(torch.zeros_like, state)))
        if self._length is not None:
            self._length.zero_()

    @torch.no_grad()
    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Gives row `i` the state of row `beam_idx[i]`."""
        for layer_idx, state in self.states.items():
            rows = beam_idx.to(state.ssm.device)
            self.store(layer_idx, Mamba3Cache(*(tensor.index_select(0, rows) for tensor in state)))

    def batch_select_indices(self, indices: Tensor) -> None:
        """Keeps the rows `indices`, in new tensors."""
        self.states = {layer_idx: state[indices] for layer_idx, state in self.states.items()}

    def batch_repeat_interleave(self, repeats: int) -> None:
        """Repeats each row `repeats` times, in new tensors."""
        for layer_idx, state in self.states.items():
            self.states[layer_idx] = Mamba3Cache(*(t.repeat_interleave(repeats, 0) for t in state))

    def crop(self, tokens_to_remove: int) -> NoReturn:
        """Raises `NotImplementedError` for any `tokens_to_remove`: a state cannot forget tokens."""
        raise NotImplementedError("a Mamba-3 cache keeps only its last state, so has no crop")
