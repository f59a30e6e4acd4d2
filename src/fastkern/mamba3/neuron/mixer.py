"""`Mamba3Mixer` with a path for Neuron tensors."""

from __future__ import annotations

import importlib
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from fastkern.mamba3 import reference
from fastkern.mamba3.cache import Mamba3Cache
from fastkern.mamba3.checks import calls
from fastkern.mamba3.layer import Layer, State
from fastkern.mamba3.modules import Mamba3Mixer
from fastkern.mamba3.neuron.scan import check_tiles, nki_scan
from fastkern.mamba3.scan import chunked_scan
from fastkern.runtime import checks

DEVICE_TYPES = ("neuron", "xla")
_GUIDE = "https://awsdocs-neuron.readthedocs-hosted.com/en/latest/setup/index.html"


def _require(module: str) -> None:
    try:
        importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Neuron needs AWS's SDK, but {module} cannot be imported ({error}); set the machine "
            f'up as {_GUIDE} says, then pip install ".[neuron]" in the checkout of fastkern'
        ) from error


def _require_device(device: object) -> None:
    if isinstance(device, str) and device.startswith("neuron"):
        _require("torch_neuronx")


class NeuronMamba3Mixer(Mamba3Mixer):
    """`Mamba3Mixer` with a path for AWS Neuron, never yet compiled for or run on that hardware.

    On other devices it behaves as `Mamba3Mixer`. On Neuron, `step` returns a new cache.

    Args:
        *arguments: Those of `Mamba3Mixer`.
        mimo_rank: 1 is SISO, unless `is_mimo` says otherwise.
        is_mimo: By default, whether `mimo_rank` is above 1.
        chunk_size: Tokens per chunk. By default `64 // mimo_rank`.
        use_nki_ssd: Whether Neuron tensors are scanned by the NKI kernel, or in torch.
        **options: The other keywords of `Mamba3Mixer`.

    Raises:
        ImportError: For a Neuron device without AWS's SDK.
    """

    def __init__(
        self,
        *arguments: Any,
        mimo_rank: int = 1,
        is_mimo: bool | None = None,
        chunk_size: int | None = None,
        use_nki_ssd: bool = True,
        **options: Any,
    ) -> None:
        _require_device(options.get("device"))
        rank = checks.as_count("mimo_rank", mimo_rank, min=1)
        is_mimo = rank > 1 if is_mimo is None else is_mimo
        chunk_size = max(64 // rank, 1) if chunk_size is None else chunk_size
        options |= {"mimo_rank": rank, "is_mimo": is_mimo, "chunk_size": chunk_size}
        super().__init__(*arguments, **options)
        self.use_nki_ssd = use_nki_ssd

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Moves or casts the parameters as `nn.Module.to` does, and returns the mixer.

        Args:
            *arguments: A device, a dtype, or both.
            **options: The keywords of `nn.Module.to`.

        Raises:
            ImportError: For a Neuron device without AWS's SDK.
        """
        _require_device(arguments[0] if arguments else options.get("device"))
        return super().to(*arguments, **options)

    def forward(
        self,
        u: Tensor,
        cache: Mamba3Cache | None = None,
        cu_seqlens: Tensor | None = None,
        **aliases: Any,
    ) -> tuple[Tensor, Mamba3Cache]:
        """Mixes whole sequences, as `Mamba3Mixer.forward` does.

        Args:
            u: `(batch, length, d_model)` in the mixer's dtype.
            cache: The state after these sequences' earlier tokens. It stays as it is.
            cu_seqlens: int32 or int64 offsets from 0 up to `length`, for a row of packed sequences.
            **aliases: The other keywords of `Mamba3Mixer.forward`.

        Returns:
            The output, with the shape of `u`, and a new cache after the last token.

        Raises:
            ImportError: On Neuron, if the NKI kernel is chosen and NKI is missing.
            NotImplementedError: On Neuron, for `slots`.
            ValueError: On Neuron, also for sizes that do not fit the kernel's tiles.
        """
        if _is_on_neuron(u):
            _refuse_slots(aliases.get("slots"))
        if self.use_nki_ssd and _is_on_neuron(u):
            check_tiles(self.sizes, self.chunk_size)
            if not torch.compiler.is_dynamo_compiling():
                _require("nki.isa")
        return super().forward(u, cache, cu_seqlens, **aliases)

    def warmup(self, batch: Sequence[int] = (1,), length: Sequence[int] = (1,)) -> None:
        """Compiles the CUDA kernels ahead of time, as `Mamba3Mixer.warmup` does.

        Args:
            batch: The numbers of sequences to expect.
            length: The numbers of tokens to expect.

        Raises:
            NotImplementedError: On Neuron, whose own compiler builds each shape at its first call.
        """
        if _is_on_neuron(self.D):
            raise NotImplementedError("Neuron compiles each shape anew; call the mixer on each")
        super().warmup(batch, length)

    def _mix(
        self, projected: Tensor, offsets: Tensor | None, state: State[Tensor] | None
    ) -> tuple[Tensor, ...]:
        if not _is_on_neuron(projected):
            return super()._mix(projected, offsets, state)
        lengths, total = None, projected.shape[1]
        if offsets is not None:
            lengths = checks.sequence_lengths("cu_seqlens", offsets, total, projected.device)
        scan = nki_scan if self.use_nki_ssd else chunked_scan
        y, new = reference.mix_packed(Layer(*self._layer()), projected, state, lengths, scan)
        return y, *new

    def _step(
        self, token: Tensor, cache: Mamba3Cache, slots: Tensor | None, padding_slot: int
    ) -> tuple[Tensor, Mamba3Cache]:
        if not _is_on_neuron(token):
            return super()._step(token, cache, slots, padding_slot)
        _refuse_slots(slots)
        rows = calls.step_rows(self, token, cache)
        state = calls.state_to_continue(self.sizes, cache, rows, token)
        projected = self.in_proj(token).view(-1, 1, self.sizes.width)
        # One token has no chunks to carry a state across.
        y, new = reference.mix_packed(Layer(*self._layer()), projected, state, None, chunked_scan)
        return self.out_proj(y).view(token.shape), Mamba3Cache(*new)


def _refuse_slots(slots: Tensor | None) -> None:
    if slots is not None:
        raise NotImplementedError("slots must be None on Neuron, which updates no cache in place")


def _is_on_neuron(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_cuda and value.device.type in DEVICE_TYPES
