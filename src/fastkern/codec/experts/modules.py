"""A mixture-of-experts layer whose weights stay packed."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from fastkern.codec.encoder import Encoder, PackedWeight, check_weight, progress_bar
from fastkern.codec.experts import checks, planning, stock
from fastkern.codec.experts.ops import GROUPED_LINEAR
from fastkern.codec.experts.stacking import padded_rows, stack
from fastkern.codec.format import BITS_PER_STAGE
from fastkern.codec.moving import moved_but_not_cast
from fastkern.codec.ops import DEQUANTIZE
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.runtime import autocast
from fastkern.runtime.checks import FLOATS, check_device, check_dtype, check_is_tensor, check_shape
from fastkern.runtime.torch_compat import buffers_of, parameters_of

_BUFFERS = {side: [f"{side}_{field}" for field in PackedWeight._fields] for side in ("up", "down")}


class QuantizedExperts(nn.Module):
    """A drop-in for transformers' experts, such as `MixtralExperts`, at 2, 3 or 4 bits.

    It keeps the dense module's gate, activation, biases and norm. It computes in fp16 or bf16, and
    on the CPU in fp32 too. Casting it never changes its packed weights.

    Args:
        experts: The dense module, of a class under transformers' `use_experts_implementation`.
            Its weights are not read, and may be on the meta device.
        up: From `encode`, each expert's `(out_features, in_features)` matrix of `gate_up_proj` or
            `up_proj`. All have the same codebooks and seed. The layer holds a copy.
        down: The same for `down_proj`, at the same bits.

    Raises:
        TypeError: `experts` is of another kind, or a dtype is wrong.
        ValueError: The packed weights do not fit `experts` or each other, or there are more than
            4096 experts.
    """

    _like: Tensor
    has_gate: bool
    is_transposed: bool

    def __init__(
        self, experts: nn.Module, up: Sequence[PackedWeight], down: Sequence[PackedWeight]
    ) -> None:
        super().__init__()
        _check_experts(experts)
        # The dense class's methods run on this module, so it takes over all that they may read.
        vars(self).update({k: v for k, v in vars(experts).items() if not hasattr(self, k)})
        for name, child in experts.named_children():
            self.add_module(name, copy.deepcopy(child))
        self._dense_class: Any = type(experts)
        self._rows: dict[str, int] = {}

        projections = stock.projections(experts)
        self.num_experts, _, self.hidden_size = projections[0].weight.shape
        dtype = projections[0].weight.dtype
        for side, weights, (_, dense, bias) in zip(_BUFFERS, (up, down), projections, strict=True):
            count, self._rows[side], columns = dense.shape
            stacked = stack(side, weights, (count, self._rows[side], columns))
            checks.count_experts(len(stacked.row_scales), self._rows[side])
            for name, tensor in zip(_BUFFERS[side], stacked, strict=True):
                self.register_buffer(name, tensor)
            self.register_parameter(f"{side}_bias", _frozen(bias, stacked.scales.device, dtype))
        check_device("down", down[0].codebooks, up[0].codebooks.device)
        check_shape("down's codebooks", down[0].codebooks, tuple(up[0].codebooks.shape))
        self.bits = len(up[0].codebooks) * BITS_PER_STAGE
        # Empty, and cast along with the module: it carries the layer's dtype.
        self.register_buffer("_like", up[0].scales.new_empty(0, dtype=dtype), persistent=False)

    @classmethod
    def from_experts(
        cls,
        experts: nn.Module,
        bits: int,
        *,
        codebooks: Tensor | None = None,
        beam: int = DEFAULT_BEAM,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Encodes dense experts, which stay as they are.

        Args:
            experts: Of a class under transformers' `use_experts_implementation`, in fp16, bf16 or
                fp32.
            bits: Per weight: 2, 3 or 4.
            codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
            beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
            seed: Chooses the rotation's signs. The global random state is not touched.
            progress: Shows a bar on stderr once a second has passed.

        Returns:
            A layer with `experts`' dtype, device and training mode.

        Raises:
            TypeError: `experts` is of another kind, or has another dtype.
            ValueError: A weight is empty or not finite, or an option is out of range.
        """
        _check_experts(experts)
        encoder, projections = Encoder(bits, codebooks, beam, seed), stock.projections(experts)
        for name, weights, _ in projections:
            for expert, weight in enumerate(weights):
                check_weight(f"experts.{name}[{expert}]", weight)
        with progress_bar(sum(each.weight.numel() for each in projections), progress) as bar:
            up, down = ([encoder.encode(w, bar.update) for w in p.weight] for p in projections)
        return cls(experts, up, down).train(experts.training)

    def dequantize(self, dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Restores the dense weights in their original basis.

        Args:
            dtype: fp16, bf16 or fp32; by default the layer's.

        Returns:
            New tensors under the dense module's names and in its shapes, with the biases if it
            has any.

        Raises:
            TypeError: `dtype` is none of the three.
        """
        like, state = self._like if dtype is None else self._like.to(dtype), {}
        for side, name in zip(_BUFFERS, stock.weight_names(self), strict=True):
            rows = self._rows[side]
            stacked = DEQUANTIZE(*self._packed(side), like)
            weight = stacked.unflatten(0, (-1, padded_rows(rows)))[:, :rows]
            state[name] = (weight.mT if self.is_transposed else weight).contiguous()
            if (bias := getattr(self, f"{side}_bias")) is not None:
                state[f"{name}_bias"] = bias.detach().to(like, copy=True)
        return state

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Sums each token's experts. It never waits for the GPU.

        Args:
            hidden_states: `(tokens, hidden_size)` in the layer's dtype; under autocast, in fp16,
                bf16 or fp32.
            top_k_index: int64 or int32 `(tokens, k)`: each token's experts. An index that names no
                expert adds nothing.
            top_k_weights: `(tokens, k)` in fp16, bf16 or fp32: multiplies each expert's result.

        Returns:
            `(tokens, hidden_size)` in the dtype of `hidden_states`.

        Raises:
            TypeError: A dtype is wrong, or `hidden_states` is fp32 on a GPU without autocast.
            ValueError: A shape or device is wrong.
        """
        self._check(hidden_states, top_k_index, top_k_weights)
        x = hidden_states
        if autocast.is_enabled(x.device):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        result = self._mix(GROUPED_LINEAR, x, top_k_index, top_k_weights)
        return result.to(hidden_states.dtype)

    def _check(self, hidden_states: Tensor, index: Tensor, weights: Tensor) -> None:
        like = buffers_of(self)["_like"]
        for name, tensor, dtypes in (
            ("hidden_states", hidden_states, FLOATS),
            ("top_k_index", index, checks.INDEX_DTYPES),
            ("top_k_weights", weights, FLOATS),
        ):
            check_is_tensor(name, tensor)
            check_dtype(name, tensor, dtypes)
            check_device(name, tensor, like.device)
        if not autocast.is_enabled(like.device):
            check_dtype("hidden_states", hidden_states, [like.dtype])
        if hidden_states.ndim != 2 or hidden_states.shape[1] != self.hidden_size:
            raise ValueError(
                f"hidden_states must have shape (tokens, {self.hidden_size}), "
                f"got {tuple(hidden_states.shape)}"
            )
        if index.ndim != 2 or index.shape[0] != hidden_states.shape[0] or index.shape[1] == 0:
            raise ValueError(
                f"top_k_index must have shape ({hidden_states.shape[0]}, 1 or more), "
                f"got {tuple(index.shape)}"
            )
        check_shape("top_k_weights", weights, tuple(index.shape))

    def _mix(
        self, product: Callable[..., Tensor], x: Tensor, index: Tensor, weights: Tensor
    ) -> Tensor:
        """`product` is the grouped product or its reference."""
        pairs = index.flatten()

        def project(side: str, rows: Tensor, repeats: int) -> Tensor:
            bias = parameters_of(self)[f"{side}_bias"]
            bias = None if bias is None else bias.to(x.dtype)
            return product(rows, bias, pairs, *self._packed(side), self._rows[side], repeats, False)

        activated = stock.activate(self, project("up", x, index.shape[1]))
        results = project("down", activated.to(x.dtype), 1)
        if getattr(self, "has_post_expert_norm", False):
            # The norm may look its weights up by expert, and may turn zeros into something else.
            nearest = pairs.clamp(0, self.num_experts - 1)
            results = self._dense_class._apply_post_expert_norm(self, results, nearest)
            results = torch.where((nearest == pairs)[:, None], results, 0)
        by_token: Tensor = results.unflatten(0, index.shape)
        return (by_token * weights[..., None]).sum(1)

    def _apply_gate(self, projected: Tensor) -> Tensor:
        gated: Tensor = self._dense_class._apply_gate(self, projected)
        return gated

    def _packed(self, side: str) -> list[Tensor]:
        # Offloading makes parameters of the indices.
        return [getattr(self, name) for name in _BUFFERS[side]]

    @torch.no_grad()
    def warmup(self, batch: Sequence[int], length: Sequence[int]) -> None:
        """Compiles the kernels for `batch * length` tokens that go to any number of experts.

        Call it under the autocast, if any, that the layer will run under. It runs no hook.

        Args:
            batch: The batch sizes to come.
            length: The sequence lengths to come.

        Raises:
            TypeError: The layer is fp32, on a GPU and not under autocast.
        """
        # One plan compiles for every count up to the switch, which even a token that goes to all
        # experts stays below.
        x, switch = self._like.new_zeros(1, self.hidden_size), planning.MAX_PAIRS_PER_EXPERT
        is_long = max(batch, default=0) * max(length, default=0) > switch
        for pairs in (1, switch * self.num_experts + 1)[: 1 + is_long]:
            index = torch.zeros(1, pairs, dtype=torch.int64, device=x.device)
            self.forward(x, index, x.new_zeros(1, pairs))

    def extra_repr(self) -> str:
        """Returns the sizes and the bits, as `print(layer)` shows them."""
        sizes = f"num_experts={self.num_experts}, hidden_size={self.hidden_size}"
        return f"{self._dense_class.__name__}, {sizes}, bits={self.bits}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        with moved_but_not_cast(self, _BUFFERS["up"] + _BUFFERS["down"], fn):
            super()._apply(fn, recurse)
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        held = buffers_of(self)
        before = {name: held[name] for name in ("up_codebooks", "down_codebooks")}
        super()._load_from_state_dict(*arguments, **options)
        for name, codebooks in before.items():
            if held[name] is not codebooks:
                # It was assigned, from a state in which many layers may hold this one tensor.
                held[name] = held[name].clone()
                self._like = held[name].new_empty(0, dtype=self._like.dtype)


def _check_experts(experts: nn.Module) -> None:
    if not isinstance(experts, nn.Module) or not stock.is_experts(experts):
        raise TypeError(
            "experts must be transformers' dense experts, such as MixtralExperts, "
            f"got {type(experts).__name__}"
        )
    if reason := stock.obstacle(experts):
        raise TypeError(f"experts cannot be quantised: {reason}")


def _frozen(bias: Tensor | None, device: torch.device, dtype: torch.dtype) -> nn.Parameter | None:
    if bias is None:
        return None
    return nn.Parameter(bias.detach().to(device, dtype, copy=True), requires_grad=False)
