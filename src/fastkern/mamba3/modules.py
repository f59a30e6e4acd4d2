"""The Mamba-3 layer (arXiv 2603.15569), with the parameters of `mamba-ssm`'s."""

from __future__ import annotations

import functools
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastkern.mamba3 import ops, settings, upstream
from fastkern.mamba3.cache import Mamba3Cache, leave_graph, state_of
from fastkern.mamba3.checks import calls
from fastkern.mamba3.layer import NORM_EPSILON, Layer, State, cache_dtypes
from fastkern.mamba3.parameters import MixerParameters, StepSizes
from fastkern.mamba3.planning.projection import BATCH_CLASSES, MAX_BATCH
from fastkern.mamba3.submodules import norm_weight, plain_weight, project, weight_of
from fastkern.runtime.checks import as_count, check_is_tensor, check_shape
from fastkern.runtime.torch_compat import (
    has_global_hooks,
    has_hooks,
    is_any_autocast_enabled,
    modules_of,
    parameters_of,
    set_grad_enabled,
)

_OWN = Layer._fields[: Layer._fields.index("B_norm")]
_own_parameters = operator.itemgetter(*_OWN)
_NO_STATE = (None,) * len(State._fields)


class Mamba3Mixer(MixerParameters):
    """The Mamba-3 mixer, SISO or MIMO. It loads the `state_dict` of `mamba-ssm`'s `Mamba3`.

    Args:
        d_model: The width of input and output.
        d_state: The width of keys and queries. Even, and at most 256 on CUDA.
        expand: The inner width is `int(expand * d_model)`.
        headdim: A head's width. It divides the inner width, and is at most 128 on CUDA.
        ngroups: The number of sets of B and C. It divides the number of heads.
        rope_fraction: The share of `d_state` that is rotated: 0.5 or 1.0.
        A_floor: The minimum decay rate.
        is_outproj_norm: Whether each head is RMS-normalised before the gate.
        is_mimo: Selects MIMO, which pairs other coordinates for its rotation, even at rank 1.
        mimo_rank: MIMO's rank, at most 16 on CUDA.
        dt_min: The initial step sizes are log-uniform from this to `dt_max`.
        dt_max: See `dt_min`.
        dt_init_floor: The minimum initial step size.
        chunk_size: Tokens per chunk in plain PyTorch. The CUDA kernels choose their own.
        a_activation: `"heavy_tail"` (the default), or `"softplus"` for a checkpoint of `mamba-ssm`
            2.3.2. Loading a checkpoint warns unless it was given.
        device: Where the parameters are made.
        dtype: That of the `*.weight` parameters and the input. The other parameters are fp32.
        **unused: `mamba-ssm`'s `dropout`, `fuse_pregate_headwise_norm`, `layer_idx` and `n_layer`
            have no effect. Neither has any other keyword, but that warns.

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
        *,
        A_floor: float = 1e-4,
        is_outproj_norm: bool = False,
        is_mimo: bool = False,
        mimo_rank: int = 4,
        dt_min: float = 1e-3,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        chunk_size: int = 64,
        a_activation: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **unused: Any,
    ) -> None:
        super().__init__()
        shape = d_model, d_state, expand, headdim, ngroups, rope_fraction
        sizes = self.sizes = settings.sizes_for(*shape, mimo_rank if is_mimo else 1, bool(is_mimo))
        settings.check_rates(A_floor, dt_min, dt_max, dt_init_floor, a_activation)
        settings.warn_of_unknown(unused, Mamba3Mixer)
        self.initial_step_sizes = StepSizes(dt_min, dt_max, dt_init_floor)
        self.d_model, self.A_floor = int(d_model), float(A_floor)
        self.chunk_size = as_count("chunk_size", chunk_size, min=1)
        self.a_activation = a_activation or settings.ACTIVATIONS[0]
        self._warns_on_load = a_activation is None

        made: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, sizes.width, bias=False, **made)
        self.B_norm, self.C_norm = (nn.RMSNorm(d_state, NORM_EPSILON, **made) for _ in range(2))
        self.norm = nn.RMSNorm(sizes.inner, NORM_EPSILON, **made) if is_outproj_norm else None
        self.out_proj = nn.Linear(sizes.inner, d_model, bias=False, **made)
        self._make_parameters(device)

    def reset_parameters(self) -> None:
        """Initialises every parameter anew and in place, as a mixer built on `meta` needs."""
        for module in self.children():
            if reset := getattr(module, "reset_parameters", None):
                reset()
        self._reset_own_parameters()

    def empty_cache(self, batch: int, device: torch.device | str | None = None) -> Mamba3Cache:
        """Returns a zeroed cache, or a pool for `slots`.

        Args:
            batch: The number of sequences.
            device: By default the mixer's. An offloaded mixer needs the one that it computes on.

        Raises:
            ValueError: If `batch` is negative.
        """
        like = weight_of(self.B_norm)
        like = like if device is None else torch.empty(0, dtype=like.dtype, device=device)
        return Mamba3Cache(*self._zeroed_state(as_count("batch", batch, min=0), like))

    def forward(
        self,
        u: Tensor,
        cache: Mamba3Cache | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        slots: Tensor | None = None,
        padding_slot: int = -1,
        seq_idx: Tensor | None = None,
        inference_params: None = None,
    ) -> tuple[Tensor, Mamba3Cache]:
        """Mixes whole sequences (a prefill). It is differentiable.

        Args:
            u: `(batch, length, d_model)` in the mixer's dtype, with a length of 1 or more.
            cache: The state after these sequences' earlier tokens. Without `slots`, it stays as
                it is.
            cu_seqlens: int32 or int64 `(sequences + 1,)` on `u`'s device, from 0 up to `length`.
                `u` is then one row of packed sequences, and both caches have a row per sequence.
                Checking it waits for the GPU, except while a CUDA graph is captured.
            slots: int32 or int64 `(sequences,)` on `u`'s device: each sequence's row of `cache`,
                which is then a contiguous pool of any size, is updated in place, and gets no
                gradient. No two may name the same row. A sequence whose slot is `padding_slot`,
                or no row of the pool, starts from zeros and leaves the pool alone.
            padding_slot: The slot of sequences that only pad the batch.
            seq_idx: As in `mamba-ssm`, it has no effect. Without `cu_seqlens`, it warns of that.
            inference_params: `mamba-ssm`'s name for its own cache. It must be None.

        Returns:
            The output, with the shape of `u`, and a new cache after the last token, or the pool.

        Raises:
            TypeError: For a wrong type or dtype.
            ValueError: For a wrong shape or device, or offsets that do not rise from 0 to `length`.
        """
        if seq_idx is not None or inference_params is not None:
            upstream.check_forward_keywords(cu_seqlens, inference_params)
        rows = calls.prefill_rows(self, u, cu_seqlens)
        if slots is None:
            return self._prefill(u, cache, cu_seqlens, rows)
        pool = calls.as_cache(cache)
        pooled = calls.checked_state(self.sizes, pool, rows, u, slots, padding_slot)
        start = Mamba3Cache(*ops.READ_SLOTS(slots, padding_slot, *pooled))
        y, new = self._prefill(u, start, cu_seqlens, rows)
        if pool.ssm.requires_grad:
            leave_graph(pool)
        values = [t.detach().to(old.dtype) for t, old in zip(state_of(new), pooled, strict=True)]
        ops.WRITE_SLOTS(slots, padding_slot, *state_of(pool), *values)
        return y, pool

    def step(
        self,
        token: Tensor | None = None,
        cache: Mamba3Cache | None = None,
        *,
        slots: Tensor | None = None,
        padding_slot: int = -1,
        **aliases: Tensor,
    ) -> tuple[Tensor, Mamba3Cache]:
        """Mixes one token per sequence, and updates `cache` in place.

        It is for inference: the result has no gradient. It can be captured in a CUDA graph.

        Args:
            token: `(batch, d_model)` or `(batch, 1, d_model)` in the mixer's dtype.
            cache: From a prefill or `empty_cache`, with `batch` rows and contiguous tensors. Those
                that require a gradient are first replaced by copies.
            slots: int32 or int64 `(batch,)` on the token's device: each token's row of `cache`,
                which is then a pool of any size. No two may name the same row. A token whose slot
                is `padding_slot`, or no row of the pool, leaves the pool alone and gives zeros.
            padding_slot: The slot of tokens that only pad the batch.
            **aliases: `mamba-ssm`'s names: `u` for `token`, and `angle_state`, `ssm_state`,
                `k_state` and `v_state` for the tensors of `cache`.

        Returns:
            The output, with the shape of `token`, and `cache`.

        Raises:
            TypeError: For a wrong type or dtype. After any error, `cache` has its old values.
            ValueError: For a wrong shape, stride or device.
        """
        if aliases:
            token, cache = upstream.step_arguments(token, cache, aliases)
        if not torch.is_grad_enabled():
            return self._step(token, cache, slots, padding_slot)
        # `torch.no_grad()` would cost microseconds.
        set_grad_enabled(False)
        try:
            return self._step(token, cache, slots, padding_slot)
        finally:
            set_grad_enabled(True)

    @torch.no_grad()
    def warmup(self, batch: Sequence[int] = (1,), length: Sequence[int] = (1,)) -> None:
        """Compiles and loads the kernels, so that no prefill and no step within these sizes does.

        That covers packing, caches and slots. Call it once the mixer has its device and dtype, and
        under autocast if it will run so. It calls no hook and changes no parameter.

        Args:
            batch: The numbers of sequences to expect.
            length: The numbers of tokens to expect. Every length uses the same kernels.
        """
        like, layer = weight_of(self.B_norm), self._layer()
        projected = like.new_zeros((1, 1, self.sizes.width), dtype=calls.computed_in(like))
        ops.PREFILL(*layer, projected, None, *_NO_STATE)
        first_slots = functools.partial(torch.arange, device=like.device)

        def step(token: Tensor, weights: Sequence[Tensor | None], dtype: torch.dtype) -> None:
            inputs = *layer, token, *weights, *self._zeroed_state(len(token), like, dtype)
            ops.STEP(*inputs)
            ops.STEP_SLOTS(*inputs, first_slots(len(token)), -1)

        # Under autocast, a step also takes a cache that was made outside.
        for dtype in dict.fromkeys((projected.dtype, like.dtype)):
            step(projected, (None, None), dtype)
            pooled = first_slots(1), -1, *self._zeroed_state(1, like, dtype)
            ops.WRITE_SLOTS(*pooled, *ops.READ_SLOTS(*pooled))
        if min(batch) <= MAX_BATCH and (weights := self._fusable_weights()):
            for rows in (1, *(smaller + 1 for smaller in BATCH_CLASSES[:-1])):
                wide = like.new_zeros(rows, 2 * self.d_model)
                step(wide[:, : self.d_model], weights, like.dtype)
                step(wide[:, ::2], weights, like.dtype)

    def _prefill(
        self, u: Tensor, cache: Mamba3Cache | None, cu_seqlens: Tensor | None, rows: int
    ) -> tuple[Tensor, Mamba3Cache]:
        state = None if cache is None else calls.state_to_continue(self.sizes, cache, rows, u)
        modules = modules_of(self)
        y, *new = self._mix(project(modules["in_proj"], u), cu_seqlens, state)
        return project(modules["out_proj"], y), Mamba3Cache(*new)

    def _step(
        self, token: Any, cache: Any, slots: Tensor | None, padding_slot: int
    ) -> tuple[Tensor, Mamba3Cache]:
        if has_hooks(self) and self.D.is_meta:
            return self._step_offloaded(token, cache, slots, padding_slot)
        rows = calls.step_rows(self, token, cache)
        if getattr(cache.ssm, "requires_grad", False):
            leave_graph(cache)
        state = cache.angle, cache.ssm, cache.k, cache.v
        op, indexing = (ops.STEP, ()) if slots is None else (ops.STEP_SLOTS, (slots, padding_slot))
        is_traced = is_dynamo_compiling()
        call = op.traced if is_traced else op.eager
        is_few = _is_few(rows) if is_traced or type(rows) is not int else rows <= MAX_BATCH
        if is_few and (weights := self._fusable_weights()):
            return call(None, *self._layer(), token, *weights, *state, *indexing), cache
        calls.checked_state(self.sizes, cache, rows, token, slots, padding_slot)
        modules = modules_of(self)
        projected = project(modules["in_proj"], token)
        y = call(None, *self._layer(), projected, None, None, *state, *indexing)
        return project(modules["out_proj"], y), cache

    def _step_offloaded(
        self, token: Tensor, cache: Mamba3Cache, slots: Tensor | None, padding_slot: int
    ) -> tuple[Tensor, Mamba3Cache]:
        """A prefill of one token: offloading hooks fetch the parameters only for `forward`."""
        check_is_tensor("token", token)
        if token.ndim > 2:
            check_shape("token", token, (len(token), 1, self.d_model))
        if calls.as_cache(cache).ssm.requires_grad:
            leave_graph(cache)
        u = token.unsqueeze(1) if token.ndim == 2 else token
        y, new = self(u, cache, slots=slots, padding_slot=padding_slot)
        if slots is None:
            cache.copy_(new)
        return y.view_as(token), cache

    def _mix(
        self, projected: Tensor, offsets: Tensor | None, state: State[Tensor] | None
    ) -> tuple[Tensor, ...]:
        """What goes into the output projection, and the new cache's tensors."""
        given = _NO_STATE if state is None else state
        run = ops.differentiable_prefill if torch.is_grad_enabled() else ops.PREFILL
        results: tuple[Tensor, ...] = run(*self._layer(), projected, offsets, *given)
        return results

    def _layer(self) -> tuple[Any, ...]:
        """The fields of `Layer`. Through `self.name`, each would cost half a microsecond."""
        parameters, modules, sizes = parameters_of(self), modules_of(self), self.sizes
        if is_dynamo_compiling() or len(parameters) != len(_OWN):
            own = tuple(getattr(self, name) for name in _OWN)
        else:
            own = _own_parameters(parameters)
        return (
            *own,
            norm_weight(modules["B_norm"], own[0]),
            norm_weight(modules["C_norm"], own[0]),
            None if (norm := modules.get("norm")) is None else norm_weight(norm, own[0]),
            sizes.headdim,
            sizes.groups,
            sizes.angles,
            self.chunk_size,
            self.A_floor,
            self.a_activation == "softplus",
        )

    def _fusable_weights(self) -> tuple[Tensor, Tensor] | None:
        """Those of the two projections, if the step's own kernels may stand in for the modules."""
        modules = modules_of(self)
        first, last = plain_weight(modules["in_proj"]), plain_weight(modules["out_proj"])
        if first is None or last is None or has_global_hooks() or is_any_autocast_enabled():
            return None
        return first, last

    def _zeroed_state(
        self, batch: int, like: Tensor, dtype: torch.dtype | None = None
    ) -> State[Tensor]:
        dtypes = cache_dtypes(dtype or calls.computed_in(like))
        kinds = zip(self.sizes.cache_shapes(batch), dtypes, strict=True)
        return State(*[like.new_zeros(shape, dtype=own) for shape, own in kinds])

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        if self._warns_on_load:
            warnings.warn(settings.UNKNOWN_ACTIVATION, stacklevel=2)
        super()._load_from_state_dict(*arguments, **options)


def _is_few(rows: Any) -> bool:
    """Whether a traced step fuses its projections. An exported one must serve its whole range."""
    if not torch.compiler.is_exporting():
        return bool(rows <= MAX_BATCH)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(rows <= MAX_BATCH)
