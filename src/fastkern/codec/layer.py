"""A linear layer whose weight stays packed."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastkern.codec import shapes
from fastkern.codec.codebooks import shared
from fastkern.codec.encoder import PackedWeight, encode
from fastkern.codec.format import BITS_PER_STAGE
from fastkern.codec.ops import DEQUANTIZE, PACKED_LINEAR
from fastkern.codec.shapes import MAX_TOKENS
from fastkern.runtime import autocast, checks


class QuantizedLinear(nn.Module):
    """A drop-in for `nn.Linear` in fp16 or bf16, and on the CPU in fp32 too.

    Casting it changes the dtype of its input, output and bias, and never its packed weight.
    """

    codebooks: Tensor
    indices: Tensor
    scales: Tensor
    row_scales: Tensor
    signs: Tensor
    bias: nn.Parameter | None
    _like: Tensor

    def __init__(self, weight: PackedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        self.out_features, self.in_features = shapes.check_packed(*weight)
        self.bits = len(weight.codebooks) * BITS_PER_STAGE
        for name, tensor in weight._replace(codebooks=shared(weight.codebooks))._asdict().items():
            self.register_buffer(name, tensor)
        # Empty, and cast along with the module: it carries the layer's dtype.
        self.register_buffer("_like", weight.scales.new_empty(0, dtype=dtype), persistent=False)
        shapes.check_layer_dtype("the layer", self._like)
        self.register_parameter("bias", None)
        if bias is not None:
            checks.check_shape("bias", bias, (self.out_features,))
            self.bias = nn.Parameter(bias.detach().to(self._like, copy=True), requires_grad=False)

    @classmethod
    def from_linear(cls, linear: nn.Linear, bits: int, **options: Any) -> Self:
        """Encodes `linear`, which stays as it is. The options are those of `encode`."""
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        shapes.check_layer_dtype("linear.weight", linear.weight)
        weight = encode(linear.weight, bits, **options)
        return cls(weight, linear.bias, linear.weight.dtype).train(linear.training)

    @property
    def packed(self) -> PackedWeight:
        return PackedWeight(self.codebooks, self.indices, self.scales, self.row_scales, self.signs)

    @property
    def weight(self) -> Tensor:
        """`dequantize()`, for code that reads a linear layer's weight. Each use builds it anew."""
        return self.dequantize()

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weight `(out_features, in_features)` in its original basis, saturated to `dtype`."""
        like = self._like if dtype is None else self._like.to(dtype)
        call = DEQUANTIZE.traced if is_dynamo_compiling() else DEQUANTIZE.eager
        return call(None, *self.packed, like)

    def forward(self, x: Tensor) -> Tensor:
        # Through `self.name`, each of these would cost half a microsecond.
        held: Any = self._buffers
        bias: Any = self._parameters["bias"]
        is_ready = isinstance(x, Tensor) and x.dtype == held["_like"].dtype
        if not is_ready or torch._C._is_any_autocast_enabled():
            x, bias = self._cast(x, bias)
        if x.numel() > MAX_TOKENS * self.in_features:
            checks.check_device("x", x, held["_like"].device)
            shapes.check_layer_dtype("x", x)
            shapes.check_width(x, self.in_features)
            return F.linear(x, self.dequantize(x.dtype), bias)
        call = PACKED_LINEAR.traced if is_dynamo_compiling() else PACKED_LINEAR.eager
        stored = held["codebooks"], held["indices"], held["scales"]
        return call(None, x, *stored, held["row_scales"], held["signs"], bias)

    def _cast(self, x: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """Follows autocast as `nn.Linear` does. Without it, a wrong dtype is an error."""
        checks.check_is_tensor("x", x)
        if x.dtype in checks.FLOATS and autocast.is_enabled(x.device):
            dtype = torch.get_autocast_dtype(x.device.type)
            return x.to(dtype), None if bias is None else bias.to(dtype)
        checks.check_dtype("x", x, [self._like.dtype])
        return x, bias

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, bits={self.bits}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        packed = self.packed._asdict()
        self._buffers.update(dict.fromkeys(packed))
        try:
            super()._apply(fn, recurse)
            for name, tensor in packed.items():
                # As bytes they follow every move and escape every cast.
                moved = fn(tensor.view(torch.uint8))
                if moved.dtype == torch.uint8:
                    packed[name] = moved.view(tensor.dtype)
                else:
                    packed[name] = tensor.to(moved.device)
            packed["codebooks"] = shared(packed["codebooks"])
        finally:
            self._buffers.update(packed)
        return self

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        # Loading copies in place, which must not reach the other layers' codebooks.
        self.codebooks = self.codebooks.clone()
        super()._load_from_state_dict(*arguments, **options)
        self.codebooks = shared(self.codebooks)
