"""The mixer with the interface of `mamba-ssm`'s `Mamba3`."""

from __future__ import annotations

from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from fastkern.mamba3 import settings
from fastkern.mamba3.cache import Mamba3Cache
from fastkern.mamba3.checks import calls
from fastkern.mamba3.modules import Mamba3Mixer
from fastkern.runtime.checks import as_count


class InferenceParams(Protocol):
    """What the layer uses of `mamba-ssm`'s class of this name."""

    seqlen_offset: int
    key_value_memory_dict: dict[Any, Any]


class Mamba3(Mamba3Mixer):
    """A replacement for `mamba-ssm`'s `Mamba3`, also inside its `Block` and `MambaLMHeadModel`.

    It has the parameters and kernels of `Mamba3Mixer`, and `mamba-ssm`'s arguments and results.

    Args:
        d_model: The width of input and output.
        d_state: The width of keys and queries. Even, and at most 256 on CUDA.
        expand: The inner width is `int(expand * d_model)`.
        headdim: A head's width. It divides the inner width, and is at most 128 on CUDA.
        ngroups: The number of sets of B and C. It divides the number of heads.
        rope_fraction: The share of `d_state` that is rotated: 0.5 or 1.0.
        dt_min: The initial step sizes are log-uniform from this to `dt_max`.
        dt_max: See `dt_min`.
        dt_init_floor: The minimum initial step size.
        A_floor: The minimum decay rate.
        is_outproj_norm: Whether each head is RMS-normalised before the gate.
        is_mimo: Selects MIMO.
        mimo_rank: MIMO's rank, at most 16 on CUDA.
        fuse_pregate_headwise_norm: No effect.
        chunk_size: Tokens per chunk in plain PyTorch. The CUDA kernels choose their own.
        dropout: No effect, as in `mamba-ssm`.
        layer_idx: The layer's key in `inference_params`.
        n_layer: No effect, as in `mamba-ssm`.
        device: Where the parameters are made.
        dtype: That of the `*.weight` parameters and the input. The other parameters are fp32.
        a_activation: `"heavy_tail"` (the default), or `"softplus"` for a checkpoint of `mamba-ssm`
            2.3.2. Loading a checkpoint warns unless it was given.
        **kwargs: Any other keyword has no effect, and warns.

    Raises:
        TypeError: For a size that is no integer, or a rate that is no number.
        ValueError: For a value outside the ranges above.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        expand: float = 2,
        headdim: int = 64,
        ngroups: int = 1,
        rope_fraction: float = 0.5,
        dt_min: float = 1e-3,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        fuse_pregate_headwise_norm: bool = True,
        chunk_size: int = 64,
        dropout: float = 0.0,
        layer_idx: int | None = None,
        n_layer: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        a_activation: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            d_model,
            d_state,
            expand,
            headdim,
            ngroups,
            rope_fraction,
            A_floor=A_floor,
            is_outproj_norm=is_outproj_norm,
            is_mimo=is_mimo,
            mimo_rank=mimo_rank,
            dt_min=dt_min,
            dt_max=dt_max,
            dt_init_floor=dt_init_floor,
            chunk_size=chunk_size,
            a_activation=a_activation,
            device=device,
            dtype=dtype,
        )
        settings.warn_of_unknown(kwargs, Mamba3)
        sizes = self.sizes
        self.layer_idx, self.expand, self.is_outproj_norm = layer_idx, expand, is_outproj_norm
        self.d_state, self.headdim, self.d_inner = sizes.d_state, sizes.headdim, sizes.inner
        self.nheads, self.num_bc_heads = sizes.heads, sizes.groups
        self.is_mimo, self.mimo_rank, self.num_rope_angles = sizes.is_mimo, sizes.rank, sizes.angles

    def allocate_inference_cache(
        self,
        batch_size: int,
        max_seqlen: int,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Returns the zeroed angle, ssm, k and v states, as `Mamba3Cache` describes them.

        Args:
            batch_size: The number of sequences.
            max_seqlen: No effect: the states do not grow.
            device: By default the layer's.
            dtype: That of the k and v states: by default the layer's.
            **kwargs: No effect, as in `mamba-ssm`.

        Raises:
            ValueError: If `batch_size` is negative.
        """
        angle, ssm, k, v = self.empty_cache(as_count("batch_size", batch_size, min=0), device)
        return angle, ssm, k.to(dtype or k.dtype), v.to(dtype or v.dtype)

    def forward(  # type: ignore[override]
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: InferenceParams | None = None,
    ) -> Tensor:
        """Mixes sequences. It is differentiable, except for a step.

        Args:
            u: `(batch, length, d_model)` in the layer's dtype, with a length of 1 or more.
            seq_idx: As in `mamba-ssm`, it has no effect. Without `cu_seqlens`, it warns of that.
            cu_seqlens: int32 or int64 `(sequences + 1,)` on `u`'s device, from 0 up to `length`.
                `u` is then one row of packed sequences.
            inference_params: `mamba-ssm`'s `InferenceParams`. The first rows of its states for
                `layer_idx`, which are made if absent, get the new state in place. If its
                `seqlen_offset` is above 0 the sequences continue from them, and one token of
                each is a step.

        Returns:
            The output, with the shape of `u`.

        Raises:
            TypeError: For a wrong type or dtype.
            ValueError: For a wrong shape, device or offsets, or `inference_params` without a
                `layer_idx` or without the states to continue.
        """
        if inference_params is None:
            return super().forward(u, None, cu_seqlens, seq_idx=seq_idx)[0]
        if self.layer_idx is None:
            raise ValueError("inference_params needs a layer built with a layer_idx, got None")
        stored = inference_params.key_value_memory_dict
        if inference_params.seqlen_offset == 0:
            y, new = super().forward(u, None, cu_seqlens, seq_idx=seq_idx)
            if self.layer_idx not in stored:
                stored[self.layer_idx] = tuple(tensor.detach().clone() for tensor in new)
                return y
            cache = _first_rows(stored[self.layer_idx], len(new.ssm))
        elif self.layer_idx not in stored:
            raise ValueError(
                f"inference_params must hold the states of layer {self.layer_idx} once its "
                f"seqlen_offset is {inference_params.seqlen_offset}, got {list(stored)}"
            )
        else:
            shape = calls.checked_shape(self, "u", u)
            rows = shape[0] if cu_seqlens is None else calls.prefill_rows(self, u, cu_seqlens)
            cache = _first_rows(stored[self.layer_idx], rows)
            if cu_seqlens is None and (len(shape) == 2 or shape[1] == 1):
                return super().step(u, cache)[0]
            # A backward pass needs the states as they are now.
            start = cache.clone() if torch.is_grad_enabled() else cache
            y, new = super().forward(u, start, cu_seqlens, seq_idx=seq_idx)
        cache.copy_(new)
        return y

    def step(  # type: ignore[override]
        self,
        u: Tensor,
        angle_state: Tensor,
        ssm_state: Tensor,
        k_state: Tensor,
        v_state: Tensor,
        **kwargs: Any,
    ) -> tuple[Tensor, ...]:
        """Mixes one token per sequence, and updates the states in place. It has no gradient.

        Args:
            u: `(batch, d_model)` or `(batch, 1, d_model)` in the layer's dtype.
            angle_state: fp32 `(batch, nheads, num_rope_angles)`. All four are contiguous.
            ssm_state: fp32 `(batch, nheads, headdim, d_state)`.
            k_state: `(batch, mimo_rank, nheads, d_state)` in the layer's dtype.
            v_state: `(batch, nheads, headdim)` in the layer's dtype.
            **kwargs: `slots` and `padding_slot`, as in `Mamba3Mixer.step`. Any other warns.

        Returns:
            The output, with the shape of `u`, and the four states.

        Raises:
            TypeError: For a wrong type or dtype.
            ValueError: For a wrong shape, stride or device.
        """
        indexing = {name: kwargs.pop(name) for name in ("slots", "padding_slot") if name in kwargs}
        settings.warn_of_unknown(kwargs, Mamba3Mixer.step)
        cache = Mamba3Cache(angle_state, ssm_state, k_state, v_state)
        y, cache = super().step(u, cache, **indexing)
        return y, *cache

    def _step_offloaded(self, *_: Any) -> NoReturn:
        raise RuntimeError("an offloaded Mamba3 steps only when it is called with inference_params")


def _first_rows(states: Any, rows: int) -> Mamba3Cache:
    """Views. `mamba-ssm` keeps the states of its largest batch for smaller ones."""
    if states[0].shape[0] == rows:
        return Mamba3Cache(*states)
    return Mamba3Cache(*(tensor[:rows] for tensor in states))
