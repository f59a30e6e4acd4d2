"""The Mamba-3 layer (arXiv 2603.15569), with the parameters of `mamba-ssm`'s."""

from __future__ import annotations

import math
import operator
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as torch_module

from fastkern.mamba3 import ops, settings, shapes
from fastkern.mamba3.cache import Mamba3Cache
from fastkern.mamba3.layer import NORM_EPSILON, Layer, cache_dtypes
from fastkern.mamba3.reference import State
from fastkern.runtime import autocast, checks

_OWN = Layer._fields[:7]
_own_parameters = operator.itemgetter(*_OWN)
# Each row reads the weights anew, so beyond this cuBLAS is quicker.
_MAX_FUSED_ROWS = 4


def _weight(module: Any) -> Any:
    if module is None:
        return None
    weight = module._parameters.get("weight")
    return module.weight if weight is None else weight


def _is_plain(linear: Any) -> bool:
    """Whether calling it does nothing but multiply by its weight."""
    hooked = linear._forward_hooks or linear._forward_pre_hooks or "forward" in linear.__dict__
    hooked = hooked or torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return type(linear) is nn.Linear and not hooked and linear._parameters["bias"] is None


def _project(linear: Any, x: Tensor) -> Tensor:
    # A module's own call costs microseconds.
    is_direct = _is_plain(linear) and not (linear._backward_hooks or linear._backward_pre_hooks)
    result: Tensor = F.linear(x, _weight(linear)) if is_direct else linear(x)
    return result


class Mamba3Mixer(nn.Module):
    """docs/mamba3.md describes the arguments. As in `mamba-ssm`, other keywords have no effect."""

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
        self.chunk_size = checks.as_count("chunk_size", chunk_size, min=1)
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
        """That of `batch` sequences before their first token."""
        like = _weight(self.B_norm)
        shapes = self.sizes.cache_shapes(checks.as_count("batch", batch, min=0))
        kinds = zip(shapes, cache_dtypes(_computed_in(like)), strict=True)
        return Mamba3Cache(*(like.new_zeros(shape, dtype=dtype) for shape, dtype in kinds))

    def forward(
        self, u: Tensor, cache: Mamba3Cache | None = None, cu_seqlens: Tensor | None = None
    ) -> tuple[Tensor, Mamba3Cache]:
        """Mixes `(batch, length, d_model)`, after `cache` if given, which stays as it is.

        With offsets `cu_seqlens`, `u` is one row of packed sequences, and caches have a row each.
        """
        self._check_input("u", u)
        if u.ndim != 3 or u.shape[1] == 0 or (cu_seqlens is not None and u.shape[0] != 1):
            batch = "batch" if cu_seqlens is None else "1"
            wanted = f"({batch}, length of 1 or more, {self.d_model})"
            raise ValueError(f"u must have shape {wanted}, got {tuple(u.shape)}")
        rows = u.shape[0]
        if cu_seqlens is not None:
            checks.check_offsets("cu_seqlens", cu_seqlens, u.device)
            rows, cu_seqlens = cu_seqlens.shape[0] - 1, cu_seqlens.contiguous()
        state = None if cache is None else self._checked_state(cache, rows, u)
        y, *new = self._mix(_project(self._modules["in_proj"], u).contiguous(), cu_seqlens, state)
        return _project(self._modules["out_proj"], y), Mamba3Cache(*new)

    def step(self, token: Tensor, cache: Mamba3Cache) -> tuple[Tensor, Mamba3Cache]:
        """Mixes `(batch, d_model)` or `(batch, 1, d_model)`, and updates `cache` in place.

        It is for inference: the result has no gradient.
        """
        if not torch.is_grad_enabled():
            return self._step(token, cache)
        # `torch.no_grad()` would cost microseconds.
        torch._C._set_grad_enabled(False)
        try:
            return self._step(token, cache)
        finally:
            torch._C._set_grad_enabled(True)

    def _step(self, token: Tensor, cache: Mamba3Cache) -> tuple[Tensor, Mamba3Cache]:
        self._check_token(token, cache)
        state = cache.angle, cache.ssm, cache.k, cache.v
        if getattr(cache.ssm, "requires_grad", False):
            # These belong to a prefill's graph.
            cache.angle, cache.ssm, cache.k, cache.v = cache.clone()
            return self._step(token, cache)
        is_traced = is_dynamo_compiling()
        call = ops.STEP.traced if is_traced else ops.STEP.eager
        first, last = self._modules["in_proj"], self._modules["out_proj"]
        is_cast = torch._C._is_any_autocast_enabled()
        if (
            token.shape[0] <= _MAX_FUSED_ROWS
            and _is_plain(first)
            and _is_plain(last)
            and not is_cast
        ):
            y = call(None, *self._layer(), token, _weight(first), _weight(last), *state)
        else:
            self._checked_state(cache, token.shape[0], token)
            y = _project(
                last, call(None, *self._layer(), _project(first, token), None, None, *state)
            )
        if not is_traced:
            torch._C._increment_version(state)
        return y, cache

    def _mix(
        self, projected: Tensor, offsets: Tensor | None, state: State | None
    ) -> tuple[Tensor, ...]:
        return ops.prefill(self.sizes, self._layer(), projected, offsets, state)

    def _layer(self) -> tuple[Any, ...]:
        """The fields of `Layer`. Through `self.name`, each would cost half a microsecond."""
        modules, sizes = self._modules, self.sizes
        if is_dynamo_compiling() or len(self._parameters) != len(_OWN):
            own = tuple(getattr(self, name) for name in _OWN)
        else:
            own = _own_parameters(self._parameters)
        return (
            *own,
            _weight(modules["B_norm"]),
            _weight(modules["C_norm"]),
            _weight(modules.get("norm")),
            *(sizes.headdim, sizes.groups, sizes.angles, self.chunk_size, self.A_floor),
            self.a_activation == "softplus",
        )

    def _check_input(self, name: str, tokens: Tensor) -> None:
        if type(tokens) is not Tensor:
            checks.check_is_tensor(name, tokens)
        if tokens.ndim < 2 or tokens.shape[-1] != self.d_model:
            wanted = f"(batch, ..., {self.d_model})"
            raise ValueError(f"{name} must have shape {wanted}, got {tuple(tokens.shape)}")
        like = _weight(self._modules["B_norm"])
        if tokens.dtype != like.dtype and _computed_in(tokens) != _computed_in(like):
            checks.check_dtype(name, tokens, [like.dtype])
        checks.check_device(name, tokens, like.device)

    def _check_token(self, token: Tensor, cache: Mamba3Cache) -> None:
        self._check_input("token", token)
        if token.ndim > 2 and token.shape[1:-1] != (1,):
            wanted = f"(batch, {self.d_model}) or (batch, 1, {self.d_model})"
            raise ValueError(f"token must have shape {wanted}, got {tuple(token.shape)}")
        _check_is_cache(cache)

    def _checked_state(self, cache: Mamba3Cache, rows: int, tokens: Tensor) -> State:
        _check_is_cache(cache)
        state = cache.angle, cache.ssm, cache.k, cache.v
        shapes.check_cache(state, self.sizes, rows, _computed_in(tokens), tokens.device)
        return [tensor.contiguous() for tensor in state]

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        if self._warns_on_load:
            warnings.warn(settings.UNKNOWN_ACTIVATION, stacklevel=2)
        super()._load_from_state_dict(*arguments, **options)


def _check_is_cache(cache: object) -> None:
    if not isinstance(cache, Mamba3Cache):
        raise TypeError(f"cache must be a Mamba3Cache, got {type(cache).__name__}")


def _computed_in(tensor: Tensor) -> torch.dtype:
    """The dtype that a linear layer gives for it."""
    may_be_cast = torch._C._is_any_autocast_enabled() and tensor.dtype in checks.FLOATS
    if may_be_cast and autocast.is_enabled(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype
