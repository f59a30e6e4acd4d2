"""A quantised layer's `.weight`: restored when its values are read, encoded again when written."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from fastkern.codec.encoder import PackedWeight, encode
from fastkern.codec.format import BITS_PER_STAGE
from fastkern.runtime.torch_compat import (
    CopiedAsParameter,
    has_storage,
    map_instances,
    never_compiled,
    version_of,
    without_subclass_functions,
)

if TYPE_CHECKING:
    from fastkern.codec.modules import QuantizedLinear

# What the stand-in on the meta device answers as the dense weight would.
_ATTRIBUTES = "dtype", "shape", "ndim", "layout", "is_sparse", "is_nested", "itemsize", "nbytes"
_METHODS = "size", "dim", "numel", "element_size", "is_floating_point", "is_complex", "__len__"
_METADATA = [
    *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES),
    *(getattr(Tensor, name) for name in _METHODS),
]
_unread: weakref.WeakSet[_Source] = weakref.WeakSet()


def restore_unread_weights(layer: QuantizedLinear) -> None:
    """Call it before the layer is loaded or moved: a weight taken earlier keeps its values."""
    for source in list(_unread):
        if source.layer is layer and not layer.indices.is_meta:
            source.dense()


class Weight(CopiedAsParameter):
    """A layer's dense weight, or a view of it. What is written to either reaches the layer.

    The whole weight starts as a tensor on the meta device, so that code which goes around
    `__torch_function__`, such as `other.data = weight`, raises instead of reading no memory.
    """

    # transformers initialises every weight that lacks this mark, after it has loaded a model.
    _is_hf_initialized = True

    _source: _Source
    _view: Tensor | None

    @classmethod
    def of(cls, layer: QuantizedLinear, like: Tensor) -> Self:
        shape = layer.out_features, layer.in_features
        with torch.inference_mode(False):
            weight = torch.empty(shape, dtype=like.dtype, device="meta").as_subclass(cls)
        weight._source, weight._view = _Source(layer, like), None
        return weight

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._source.like.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self._source.like.is_cuda

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self._source.like.is_cpu

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return self._source.like.is_meta

    @property
    def requires_grad(self) -> bool:
        return self._view is not None and self._view.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value != self.requires_grad:
            self.requires_grad_(value)

    # Compiled by torch 2.11, it would give a `Weight` without a source.
    @property
    @never_compiled
    def data(self) -> Tensor:
        # A tensor's own `data` counts its writes apart, which would hide them.
        return self.detach()

    @data.setter
    @never_compiled
    def data(self, value: Tensor) -> None:
        wanted, found = ((tuple(t.shape), t.dtype, str(t.device)) for t in (self, value))
        if found != wanted:
            raise ValueError(
                f"a quantised weight keeps its shape, dtype and device, {wanted}, got {found}"
            )
        self.detach().copy_(value.detach())

    def _unwrapped(self) -> Tensor:
        if self._view is None:
            self._view = self._source.dense().detach()
        return self._view

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func in _METADATA and args[0]._view is None:
            return super().__torch_function__(func, (cls,), args, kwargs)
        return cls._on_values(func, args, kwargs)

    @staticmethod
    @never_compiled
    def _on_values(
        func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> Any:
        """Compiled, it would miss the writes."""
        sources: list[_Source] = []

        def unwrap(weight: Weight) -> Tensor:
            sources.append(weight._source)
            return weight._unwrapped()

        args, options = map_instances(Weight, unwrap, (args, kwargs or {}))
        result = func(*args, **options)
        for source in sources:
            source.keep_writes()
            result = map_instances(Tensor, source.adopt, result)
            if isinstance(result, np.ndarray) and source.holds(result):
                result.flags.writeable = False
        return result

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        """Serves the few readers that only the dispatcher sees, such as `torch.tensor`."""
        if func.__name__.startswith("_has_compatible_shallow_copy_type"):
            # In inference mode, `other.data = weight` asks here, and would take the stand-in.
            with without_subclass_functions():
                if any(Tensor.is_meta.__get__(each) for each in args):  # type: ignore[attr-defined]
                    return False
        args, options = map_instances(Weight, Weight._unwrapped, (args, kwargs or {}))
        return func(*args, **options)


class _Source:
    """The dense tensor behind one use of `.weight` and its views."""

    def __init__(self, layer: QuantizedLinear, like: Tensor) -> None:
        self.layer, self.like = layer, like
        self._dense: Tensor | None = None
        _unread.add(self)

    def dense(self) -> Tensor:
        if self._dense is None:
            # An inference tensor would not count writes.
            with torch.inference_mode(False):
                self._dense = self._restored()
            _unread.discard(self)
            self._version, self._indices = version_of(self._dense), self.layer.indices.clone()
        return self._dense

    def _restored(self) -> Tensor:
        return self.layer.dequantize(self.like.dtype).to(self.like.device)

    def adopt(self, tensor: Tensor) -> Tensor:
        """Makes a view of the dense tensor a `Weight`, and returns any other tensor as it is."""
        is_plain = type(tensor) is Tensor and has_storage(tensor)
        if not is_plain or tensor.untyped_storage() is not self.dense().untyped_storage():
            return tensor
        view = tensor.as_subclass(Weight)
        view._source, view._view = self, tensor
        return view

    def holds(self, array: np.ndarray[Any, Any]) -> bool:
        memory = self.dense().untyped_storage()
        return 0 <= array.ctypes.data - memory.data_ptr() < memory.nbytes()

    def keep_writes(self) -> None:
        dense = self.dense()
        if version_of(dense) == self._version:
            return
        try:
            if not torch.equal(self._indices, self.layer.indices):
                raise RuntimeError("the layer has changed since this weight was read; read it anew")
            if not torch.equal(dense, self._restored()):
                _encode_into(self.layer.packed, dense.detach())
                self.layer._choose_product()
        finally:
            dense.detach().copy_(self._restored())
            self._version, self._indices = version_of(dense), self.layer.indices.clone()


@torch.no_grad()
def _encode_into(packed: PackedWeight, weight: Tensor) -> None:
    """Keeps the layer's signs, and its tensors' storage."""
    bits = len(packed.codebooks) * BITS_PER_STAGE
    seeded = encode(torch.zeros_like(weight[:1]), bits, beam=1, progress=False).signs
    # The old weight is a sum of entries, so rounding to those would undo any small change. With
    # their coordinates in another order, the sums are unrelated and as good.
    codebooks = packed.codebooks.roll(1, -1)
    new = encode(weight * (seeded * packed.signs), bits, codebooks=codebooks, progress=False)
    warnings.warn(
        "writing to a quantised weight encodes it again without calibration, which adds to its "
        "error; to merge an adapter exactly, dequantise the model first",
        stacklevel=1,
    )
    packed.codebooks.copy_(codebooks)
    packed.indices.copy_(new.indices)
    packed.scales.copy_(new.scales)
    packed.row_scales.copy_(new.row_scales)
