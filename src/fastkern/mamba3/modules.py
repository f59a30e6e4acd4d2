"""The Mamba-3 layer (arXiv 2603.15569), with the parameters of `mamba-ssm`'s."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastkern.mamba3 import ops, settings, upstream
from fastkern.mamba3.cache import Mamba3Cache
from fastkern.mamba3.checks.layer import cached_dtype, check_cache
from fastkern.mamba3.layer import NORM_EPSILON, Layer, State, cache_dtypes
from fastkern.runtime import autocast
from fastkern.runtime.checks import (
    FLOATS,
    as_count,
    check_device,
    check_dtype,
    check_is_tensor,
    check_offsets,
)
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
# Each row reads the weights anew, so beyond this cuBLAS is quicker.
_MAX_FUSED_ROWS = 4


class Mamba3Mixer(nn.Module):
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
        **unused: As in `mamba-ssm`, other keywords, such as `layer_idx`, have no effect.

    Raises:
        TypeError: For a size that is no integer, or a rate that is no number.
        ValueError: For a value outside the ranges above.
    """

    dt_bias: nn.Parameter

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
        self.d_model, self.A_floor = int(d_model), float(A_floor)
        self.chunk_size = as_count("chunk_size", chunk_size, min=1)
        self.a_activation = a_activation or settings.ACTIVATIONS[0]
        self._warns_on_load = a_activation is None

        made: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = nn.Linear(d_model, sizes.width, bias=False, **made)
        self.B_norm, self.C_norm = (nn.RMSNorm(d_state, NORM_EPSILON, **made) for _ in range(2))
        self.norm = nn.RMSNorm(sizes.inner, NORM_EPSILON, **made) if is_outproj_norm else None
        self.out_proj = nn.Linear(sizes.inner, d_model, bias=False, **made)

        made["dtype"] = torch.float32
        delta = torch.empty(sizes.heads, **made).uniform_(math.log(dt_min), math.log(dt_max))
        delta = delta.exp().clamp(min=dt_init_floor)
        self.dt_bias = nn.Parameter(delta + (-(-delta).expm1()).log())
        self.D = nn.Parameter(torch.ones(sizes.heads, **made))
        per_rank = sizes.heads, sizes.rank
        self.B_bias, self.C_bias = (
            nn.Parameter(torch.ones(*per_rank, d_state, **made)) for _ in "BC"
        )
        for name, value in (("mimo_x", 1 / sizes.rank), ("mimo_z", 1), ("mimo_o", 1 / sizes.rank)):
            weight = nn.Parameter(torch.full((*per_rank, headdim), value, **made))
            self.register_parameter(name, weight if is_mimo else None)

    def empty_cache(self, batch: int) -> Mamba3Cache:
        """Returns a zeroed cache for `batch` sequences, on the mixer's device.

        Raises:
            ValueError: If `batch` is negative.
        """
        dtype = _computed_in(_weight(self.B_norm))
        return Mamba3Cache(*self._zeroed_state(as_count("batch", batch, min=0), dtype))

    def forward(
        self,
        u: Tensor,
        cache: Mamba3Cache | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        seq_idx: Tensor | None = None,
        inference_params: None = None,
    ) -> tuple[Tensor, Mamba3Cache]:
        """Mixes whole sequences (a prefill). It has first derivatives.

        Args:
            u: `(batch, length, d_model)` in the mixer's dtype, with a length of 1 or more.
            cache: The state after these sequences' earlier tokens. It stays as it is.
            cu_seqlens: int32 or int64 `(sequences + 1,)` on `u`'s device, from 0 up to `length`.
                `u` is then one row of packed sequences, and both caches have a row per sequence.
                Checking it waits for the GPU, except while a CUDA graph is captured.
            seq_idx: As in `mamba-ssm`, it has no effect. Without `cu_seqlens`, it warns of that.
            inference_params: `mamba-ssm`'s name for its own cache. It must be None.

        Returns:
            The output, with the shape of `u`, and a new cache after the last token.

        Raises:
            TypeError: For a wrong type or dtype.
            ValueError: For a wrong shape or device, or offsets that do not rise from 0 to `length`.
        """
        if seq_idx is not None or inference_params is not None:
            upstream.check_forward_keywords(cu_seqlens, inference_params)
        shape = self._checked_shape("u", u)
        if len(shape) != 3 or shape[1] == 0 or (cu_seqlens is not None and shape[0] != 1):
            batch = "batch" if cu_seqlens is None else "1"
            wanted = f"({batch}, length of 1 or more, {self.d_model})"
            raise ValueError(f"u must have shape {wanted}, got {tuple(shape)}")
        rows = shape[0]
        if cu_seqlens is not None:
            check_offsets("cu_seqlens", cu_seqlens, u.device)
            rows = cu_seqlens.shape[0] - 1
        state = None if cache is None else self._state_to_continue(cache, rows, u)
        modules = modules_of(self)
        y, *new = self._mix(_project(modules["in_proj"], u), cu_seqlens, state)
        return _project(modules["out_proj"], y), Mamba3Cache(*new)

    def step(
        self, token: Tensor | None = None, cache: Mamba3Cache | None = None, **aliases: Tensor
    ) -> tuple[Tensor, Mamba3Cache]:
        """Mixes one token per sequence, and updates `cache` in place.

        It is for inference: the result has no gradient. It can be captured in a CUDA graph.

        Args:
            token: `(batch, d_model)` or `(batch, 1, d_model)` in the mixer's dtype.
            cache: From a prefill or `empty_cache`, with `batch` rows and contiguous tensors. Those
                that require a gradient are first replaced by copies.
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
            return self._step(token, cache)
        # `torch.no_grad()` would cost microseconds.
        set_grad_enabled(False)
        try:
            return self._step(token, cache)
        finally:
            set_grad_enabled(True)

    @torch.no_grad()
    def warmup(self, batch: Sequence[int] = (1,), length: Sequence[int] = (1,)) -> None:
        """Compiles and loads the kernels, so that no prefill and no step within these sizes does.

        That covers plain, cached and packed prefills. Call it once the mixer has its device and
        dtype, and under autocast if it will run so. It calls no hook and changes no parameter.

        Args:
            batch: The numbers of sequences to expect.
            length: The numbers of tokens to expect. Every length uses the same kernels.
        """
        like, layer = _weight(self.B_norm), self._layer()
        projected = like.new_zeros((1, 1, self.sizes.width), dtype=_computed_in(like))
        ops.PREFILL(*layer, projected, None, *_NO_STATE)
        # Under autocast, a step also takes a cache that was made outside.
        for dtype in dict.fromkeys((projected.dtype, like.dtype)):
            ops.STEP(*layer, projected, None, None, *self._zeroed_state(1, dtype))
        if min(batch) <= _MAX_FUSED_ROWS and (weights := self._fusable_weights()):
            wide = like.new_zeros(1, 2 * self.d_model)
            for token in (wide[:, : self.d_model], wide[:, ::2]):
                ops.STEP(*layer, token, *weights, *self._zeroed_state(1, like.dtype))

    def _step(self, token: Any, cache: Any) -> tuple[Tensor, Mamba3Cache]:
        rows = self._checked_rows(token, cache)
        if getattr(cache.ssm, "requires_grad", False):
            # These belong to a prefill's graph.
            cache.angle, cache.ssm, cache.k, cache.v = cache.clone()
        state = cache.angle, cache.ssm, cache.k, cache.v
        is_traced = is_dynamo_compiling()
        call = ops.STEP.traced if is_traced else ops.STEP.eager
        is_few = _is_few(rows) if is_traced or type(rows) is not int else rows <= _MAX_FUSED_ROWS
        if is_few and (weights := self._fusable_weights()):
            return call(None, *self._layer(), token, *weights, *state), cache
        self._check_cache(cache, rows, token)
        modules = modules_of(self)
        y = call(None, *self._layer(), _project(modules["in_proj"], token), None, None, *state)
        return _project(modules["out_proj"], y), cache

    def _mix(
        self, projected: Tensor, offsets: Tensor | None, state: State[Tensor] | None
    ) -> tuple[Tensor, ...]:
        """What goes into the output projection, and the new cache's tensors."""
        given = _NO_STATE if state is None else state
        results: tuple[Tensor, ...] = ops.PREFILL(*self._layer(), projected, offsets, *given)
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
            _weight(modules["B_norm"]),
            _weight(modules["C_norm"]),
            None if (norm := modules.get("norm")) is None else _weight(norm),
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
        first, last = _plain_weight(modules["in_proj"]), _plain_weight(modules["out_proj"])
        if first is None or last is None or has_global_hooks() or is_any_autocast_enabled():
            return None
        return first, last

    def _zeroed_state(self, batch: int, dtype: torch.dtype) -> State[Tensor]:
        like = _weight(self.B_norm)
        kinds = zip(self.sizes.cache_shapes(batch), cache_dtypes(dtype), strict=True)
        return State(*[like.new_zeros(shape, dtype=own) for shape, own in kinds])

    def _checked_shape(self, name: str, tokens: Tensor) -> torch.Size:
        if type(tokens) is not Tensor:
            check_is_tensor(name, tokens)
        shape = tokens.shape
        if len(shape) < 2 or shape[-1] != self.d_model:
            wanted = f"(batch, ..., {self.d_model})"
            raise ValueError(f"{name} must have shape {wanted}, got {tuple(shape)}")
        like = _weight(modules_of(self)["B_norm"])
        if tokens.dtype != like.dtype and _computed_in(tokens) != _computed_in(like):
            check_dtype(name, tokens, [like.dtype])
        if tokens.device != like.device:
            check_device(name, tokens, like.device)
        return shape

    def _checked_rows(self, token: Tensor, cache: Mamba3Cache) -> int:
        shape = self._checked_shape("token", token)
        if len(shape) > 2 and (len(shape) > 3 or shape[1] != 1):
            wanted = f"(batch, {self.d_model}) or (batch, 1, {self.d_model})"
            raise ValueError(f"token must have shape {wanted}, got {tuple(shape)}")
        _check_is_cache(cache)
        return shape[0]

    def _check_cache(self, cache: Mamba3Cache, rows: int, tokens: Tensor) -> State[Tensor]:
        _check_is_cache(cache)
        state, dtype = State(cache.angle, cache.ssm, cache.k, cache.v), _computed_in(tokens)
        if is_any_autocast_enabled() and autocast.is_enabled(tokens.device):
            dtype = cached_dtype(state, dtype)
        check_cache(state, self.sizes, rows, dtype, tokens.device)
        return state

    def _state_to_continue(self, cache: Mamba3Cache, rows: int, tokens: Tensor) -> State[Tensor]:
        """The cache's tensors, checked, and in the dtype that the tokens are computed in."""
        state, dtype = self._check_cache(cache, rows, tokens), _computed_in(tokens)
        if state.k.dtype == dtype:
            return state
        return State(state.angle, state.ssm, state.k.to(dtype), state.v.to(dtype))

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        if self._warns_on_load:
            warnings.warn(settings.UNKNOWN_ACTIVATION, stacklevel=2)
        super()._load_from_state_dict(*arguments, **options)


def _weight(module: Any) -> Any:
    weight = parameters_of(module).get("weight")
    return module.weight if weight is None else weight


def _plain_weight(linear: Any) -> Any:
    """Its weight if, global hooks aside, calling it does nothing but multiply by that."""
    if type(linear) is not nn.Linear or has_hooks(linear):
        return None
    parameters = parameters_of(linear)
    if parameters.get("bias", True) is not None:
        return None
    weight = parameters.get("weight")
    return linear.weight if weight is None else weight


def _project(linear: Any, x: Tensor) -> Tensor:
    # A module's own call costs microseconds.
    weight = _plain_weight(linear)
    result: Tensor = linear(x) if weight is None or has_global_hooks() else F.linear(x, weight)
    return result


def _is_few(rows: Any) -> bool:
    """Whether a traced step fuses its projections. An exported one must serve its whole range."""
    if not torch.compiler.is_exporting():
        return bool(rows <= _MAX_FUSED_ROWS)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(rows <= _MAX_FUSED_ROWS)


def _check_is_cache(cache: object) -> None:
    if not isinstance(cache, Mamba3Cache):
        raise TypeError(f"cache must be a Mamba3Cache, got {type(cache).__name__}")


def _computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype that a linear layer gives for it."""
    may_be_cast = is_any_autocast_enabled() and tensor.dtype in FLOATS
    if may_be_cast and autocast.is_enabled(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
