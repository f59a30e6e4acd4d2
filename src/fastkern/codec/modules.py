"""A linear layer whose weight stays packed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fastkern.codec import checks, grid, handover, reference, samples, siblings
from fastkern.codec.encoder import PackedWeight, encode
from fastkern.codec.format import BITS_PER_STAGE
from fastkern.codec.moving import moved_but_not_cast
from fastkern.codec.ops import (
    DEQUANTIZE,
    GRID_LINEAR,
    MAX_TOKENS,
    PACKED_LINEAR,
    SLAB_BYTES,
    max_tokens,
)
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.codec.weight import Weight, restore_unread_weights
from fastkern.runtime import autocast
from fastkern.runtime.checks import FLOATS, check_device, check_dtype, check_is_tensor, check_shape
from fastkern.runtime.registry import TensorFactory, register
from fastkern.runtime.torch_compat import (
    buffers_of,
    is_any_autocast_enabled,
    parameters_of,
    read_only_in_export,
    read_only_in_graph,
    rewritten_in_graph,
)


class QuantizedLinear(nn.Linear):
    """A drop-in for `nn.Linear` whose weight is stored at 2, 3 or 4 bits.

    It computes in fp16 or bf16, and on the CPU in fp32 too. On a GPU, an fp32 layer runs under
    autocast. Casting it changes the dtype of its input, output and bias, and never its packed
    weight. Its tensors are its own, and keep their storage unless they change device.

    It subclasses `nn.Linear`, so that PEFT and diffusers treat it as one.

    Args:
        weight: From `encode`. The layer holds a copy, on the same device.
        bias: `(out_features,)` or None. The layer holds a copy in `dtype` that needs no gradient.
        dtype: That of the input and the output: fp16, bf16 or fp32.

    Raises:
        TypeError: A dtype is wrong.
        ValueError: The tensors' shapes or devices do not belong together.
    """

    codebooks: Tensor
    indices: Tensor
    scales: Tensor
    row_scales: Tensor
    signs: Tensor
    bias: nn.Parameter | None  # type: ignore[assignment]
    is_on_grid: bool
    """Whether the weight lay on the byte grid when it was set, and so takes the quicker kernel."""
    _like: Tensor
    _followers: tuple[QuantizedLinear, ...] = ()
    _handover: handover.Handover | None = None

    def __init__(self, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        nn.Module.__init__(self)
        self.out_features, self.in_features = checks.check_packed(*weight)
        self.bits = len(weight.codebooks) * BITS_PER_STAGE
        # Loading a state writes in place, which must reach no other layer.
        for name, tensor in weight._asdict().items():
            self.register_buffer(name, tensor.detach().clone())
        self._owns_codebooks = True
        # Empty, and cast along with the module: it carries the layer's dtype.
        self.register_buffer("_like", weight.scales.new_empty(0, dtype=dtype), persistent=False)
        check_dtype("the layer", self._like, FLOATS)
        self.register_parameter("bias", None)
        if bias is not None:
            check_shape("bias", bias, (self.out_features,))
            self.bias = nn.Parameter(bias.detach().to(self._like, copy=True), requires_grad=False)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        bits: int,
        *,
        codebooks: Tensor | None = None,
        beam: int = DEFAULT_BEAM,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Encodes a dense layer, which stays as it is.

        Args:
            linear: Of any size, in fp16, bf16 or fp32.
            bits: Per weight: 2, 3 or 4.
            codebooks: fp16 `(bits, 256, 8)`; by default the shipped ones.
            beam: Paths kept per vector, from 1 to 256. Wider is slower and more accurate.
            seed: Chooses the rotation's signs. The global random state is not touched.
            progress: Shows a bar on stderr once a second has passed.

        Returns:
            A layer with `linear`'s dtype, device, bias and training mode.

        Raises:
            TypeError: `linear` is no `nn.Linear`, or has another dtype.
            ValueError: Its weight is empty or not finite, or an option is out of range.
        """
        if not isinstance(linear, nn.Linear) or isinstance(linear, QuantizedLinear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        check_dtype("linear.weight", linear.weight, FLOATS)
        weight = encode(
            linear.weight, bits, codebooks=codebooks, beam=beam, seed=seed, progress=progress
        )
        return cls(weight, linear.bias, linear.weight.dtype).train(linear.training)

    @property
    def packed(self) -> PackedWeight:
        """The five tensors that hold the weight. They are the layer's own, not copies."""
        return PackedWeight(self.codebooks, self.indices, self.scales, self.row_scales, self.signs)

    @property
    def weight(self) -> Tensor:
        """The dense weight `(out_features, in_features)`, built anew for each use of its values.

        Its dtype, shape and device cost nothing. A write to it, to its `data` or to a view encodes
        the whole weight again, which adds a rounding error, and warns of that. Inside compiled
        code it is a copy, and a graph that writes to it fails to compile.
        """
        if not is_compiling():
            return Weight.of(self, self._like)
        read_only = read_only_in_graph if is_dynamo_compiling() else read_only_in_export
        return read_only(self.dequantize(), "a quantised layer's weight")

    @weight.setter
    def weight(self, value: Tensor) -> None:
        check_is_tensor("weight", value)
        Weight.of(self, self._like).data = value

    def reset_parameters(self) -> None:
        """Does nothing: code that initialises a model's layers must not erase a packed weight."""

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Adds `param` under `name`, as `nn.Module` does, but raises `TypeError` for `weight`."""
        if name == "weight":
            raise TypeError(
                "a quantised layer's weight cannot be a parameter or be tied to one; "
                "to change its values, use weight.copy_"
            )
        super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Holds `tensor` under `name`, as `nn.Module` does, and saves it if `persistent`."""
        super().register_buffer(name, tensor, persistent)
        if name in ("codebooks", "scales", "signs"):
            self._choose_product()

    def _choose_product(self) -> None:
        # Either product is right for any weight, so a choice that goes stale costs only time.
        held: Any = buffers_of(self)
        codebooks, scales, signs = tensors = [*map(held.get, ("codebooks", "scales", "signs"))]
        has_values = all(type(tensor) is Tensor and not tensor.is_meta for tensor in tensors)
        self.is_on_grid = not has_values or grid.is_on_grid(codebooks, scales)
        self._kind = siblings.kind_of(codebooks, signs) if has_values and self.is_on_grid else ""
        if signs is not None:
            self._max_tokens = max_tokens(signs, self.is_on_grid)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Restores the dense weight in its original basis.

        Args:
            dtype: fp16, bf16 or fp32; by default the layer's.

        Returns:
            A new tensor `(out_features, in_features)`, saturated to `dtype`'s finite range.

        Raises:
            TypeError: `dtype` is none of the three.
        """
        like = self._like if dtype is None else self._like.to(dtype)
        call = DEQUANTIZE.traced if is_dynamo_compiling() else DEQUANTIZE.eager
        result: Tensor = call(None, *self.packed, like)
        return result

    def forward(self, x: Tensor | None = None, *, input: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """Computes `x @ weight.T + bias`. For few tokens, it never builds the dense weight.

        Args:
            x: `(..., in_features)` in the layer's dtype; under autocast, in fp16, bf16 or fp32.
            input: `nn.Linear`'s name for `x`. Give one of the two.

        Returns:
            `(..., out_features)` in the layer's dtype, or under autocast in autocast's.

        Raises:
            TypeError: `x` has another dtype, or is fp32 on a GPU without autocast.
            ValueError: `x` has another width or device.
        """
        # Through `self.name`, each of these would cost half a microsecond.
        held: Any = buffers_of(self)
        bias: Any = parameters_of(self)["bias"]
        if input is not None:
            if x is not None:
                raise TypeError("give x or input, got both")
            x = input
        if not isinstance(x, Tensor) or x.dtype != held["_like"].dtype or is_any_autocast_enabled():
            x, bias = self._cast(x, bias)
        product = GRID_LINEAR if self.is_on_grid else PACKED_LINEAR
        if is_dynamo_compiling():
            traced: Tensor = product.traced(None, x, *self.packed, bias)
            if self._kind:
                return rewritten_in_graph(traced, self._kind, siblings.merge_calls)
            return traced
        if (self._followers or self._handover) and (shared := self._shared(x)) is not None:
            return shared
        # The op makes the same switch, at more cost to the host. A subclass's size may be symbolic.
        if (
            type(x) is Tensor
            # Autograd would keep the dense weight until the backward pass.
            and not x.requires_grad
            and x.numel() > self._max_tokens * self.in_features
            and self.in_features * self.out_features * x.itemsize <= SLAB_BYTES
        ):
            check_device("x", x, held["_like"].device)
            checks.check_input(x, self.in_features)
            return nn.functional.linear(x, self.dequantize(x.dtype), bias)
        indices = held["indices"] if "indices" in held else parameters_of(self)["indices"]
        stored = held["codebooks"], indices, held["scales"], held["row_scales"]
        result: Tensor = product.eager(None, x, *stored, held["signs"], bias)
        return result

    def _shared(self, x: Tensor) -> Tensor | None:
        """The result from a launch that siblings share, if there is one."""
        is_few = type(x) is Tensor and x.numel() <= self._max_tokens * self.in_features
        if not is_few or torch.is_grad_enabled() or is_any_autocast_enabled():
            return None
        return self._handover.collect(self, x) if self._handover else handover.lead(self, x)

    def _cast(self, x: Any, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Follows autocast as `nn.Linear` does. Without it, a wrong dtype is an error."""
        check_is_tensor("x", x)
        if x.dtype in FLOATS and autocast.is_enabled(x.device):
            dtype = torch.get_autocast_dtype(x.device.type)
            return x.to(dtype), None if bias is None else bias.to(dtype)
        check_dtype("x", x, [self._like.dtype])
        return x, bias

    @torch.no_grad()
    def warmup(self, batch: Sequence[int], length: Sequence[int]) -> None:
        """Compiles the kernels for inputs `(batch, length, in_features)` and their slices.

        Call it under the autocast, if any, that the layer will run under. It runs no hook.

        Args:
            batch: The batch sizes to come.
            length: The sequence lengths to come.

        Raises:
            TypeError: The layer is fp32, on a GPU and not under autocast.
        """
        # One plan compiles for every count up to the switch. Batch and length merge into one
        # axis unless the input is sliced or transposed.
        x = self._like.new_zeros(2, 2, self.in_features)
        for tokens in (x, x.transpose(0, 1)):
            # A launch that siblings share has kernels of its own.
            for layer in (self, *self._followers):
                layer.forward(tokens)
            with torch.enable_grad():
                self.forward(tokens)
        if max(batch, default=0) * max(length, default=0) > self._max_tokens:
            self.forward(x.new_zeros(self._max_tokens + 1, self.in_features))

    def extra_repr(self) -> str:
        """Returns the sizes and the bits, as `print(layer)` shows them."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, bits={self.bits}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        restore_unread_weights(self)
        with moved_but_not_cast(self, PackedWeight._fields, fn):
            super()._apply(fn, recurse)
        self._max_tokens = max_tokens(self.signs, self.is_on_grid)
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        restore_unread_weights(self)
        codebooks = self.codebooks
        super()._load_from_state_dict(*arguments, **options)
        if self.codebooks is not codebooks:
            # It was assigned, from a state in which many layers may hold this one tensor.
            self.codebooks = self.codebooks.clone()
            self._like = self.codebooks.new_empty(0, dtype=self._like.dtype)
        self._choose_product()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_owns_codebooks" not in state:
            # In pickles without this mark, layers share one tensor.
            self.codebooks, self._owns_codebooks = self.codebooks.clone(), True
        if "_kind" not in state:
            self._choose_product()


def _sample(
    make: TensorFactory,
    *,
    batch: int = 2,
    length: int = 2,
    in_features: int = 256,
    out_features: int = 16,
    bits: int = 4,
    bias: bool = True,
    on_grid: bool = False,
) -> tuple[QuantizedLinear, Tensor]:
    weight = samples.packed_weight(make, out_features, in_features, bits)
    if on_grid:
        ones = torch.ones_like(weight.scales)
        weight = weight._replace(codebooks=grid.round_to_grid(weight.codebooks), scales=ones)
    layer = QuantizedLinear(weight, make.normal(out_features) if bias else None, make.dtype)
    return layer, make.normal(batch, length, in_features)


def _reference(layer: QuantizedLinear, x: Tensor) -> Tensor:
    weight = layer.packed._replace(codebooks=layer.codebooks.double())
    return reference.packed_linear(x, *weight, layer.bias)


@register(
    _sample,
    _reference,
    name="QuantizedLinear",
    dtypes=[torch.float16, torch.bfloat16],
    max_sizes={"batch": 3, "length": 40, "in_features": 2500, "out_features": 70, "bits": 4},
    other_sizes=(
        {"batch": 1, "length": 1},
        {"batch": 1, "length": MAX_TOKENS + 1},
        {"on_grid": True},
        {"on_grid": True, "batch": 1, "length": 25, "in_features": 16384, "out_features": 2},
    ),
)
def _forward(layer: QuantizedLinear, x: Tensor) -> Tensor:
    return layer.forward(x)
