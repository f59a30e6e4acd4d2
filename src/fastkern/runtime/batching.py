"""Runs an op under `vmap` and on DTensors, by the leading axes that its `Batch` declares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkern.runtime.contract import Batch, Contract

__all__ = ["Batch", "is_distributed", "on_shards", "vmapped"]


def _batched_positions(op: Contract, inputs: Sequence[Any]) -> list[int]:
    """The given inputs that start with the independent axes, the first named one first."""
    names = list(op.parameters)
    if op.batch is None or (op.batch.unless and inputs[names.index(op.batch.unless)] is not None):
        return []
    return [names.index(name) for name in op.batch.inputs if inputs[names.index(name)] is not None]


def _item(value: Any, dim: Any, index: int) -> Any:
    if isinstance(value, list | tuple):
        return [_item(each, own, index) for each, own in zip(value, dim, strict=True)]
    return value if dim is None else value.select(dim, index)


def _looped(
    op: Contract, call: Callable[..., Any], size: int, dims: Sequence[Any], inputs: Sequence[Any]
) -> list[Tensor]:
    items = ([_item(*pair, i) for pair in zip(inputs, dims, strict=True)] for i in range(size))
    results = [op.as_tuple(call(*item)) for item in items]
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def vmapped(
    op: Contract, call: Callable[..., Any], size: int, dims: Sequence[Any], inputs: Sequence[Any]
) -> Any:
    """The results of `call` for `size` items that lie along `dims`, stacked along axis 0."""
    for name, dim in zip(op.parameters, dims, strict=True):
        if name in op.written and dim is None:
            raise ValueError(f"{name} is updated in place, so vmap must map it too")
    positions = _batched_positions(op, inputs)
    others = [dim for i, dim in enumerate(dims) if i not in positions and dim is not None]
    if op.batch is None or not positions or others or op.written:
        return op.as_result(_looped(op, call, size, dims, inputs))
    joined = list(inputs)
    for i in positions:
        value = inputs[i]
        joined[i] = (
            value.expand(size, *value.shape) if dims[i] is None else value.movedim(dims[i], 0)
        )
    first = joined[positions[0]]
    if first.ndim <= op.batch.core_ndim:
        # An item has too few axes, and the op's own check says so.
        op.check(*(_item(*pair, 0) for pair in zip(inputs, dims, strict=True)))
    has_batch = first.ndim > op.batch.core_ndim + 1
    for i in positions:
        joined[i] = (joined[i].flatten(0, 1) if has_batch else joined[i]).contiguous()
    results = op.as_tuple(call(*joined))
    return op.as_result([r.unflatten(0, first.shape[:2]) if has_batch else r for r in results])


def is_distributed(value: object) -> bool:
    """Whether it is or holds a DTensor. Importing that class would take half a second."""
    if isinstance(value, list | tuple):
        return any(is_distributed(item) for item in value)
    # torch 2.11 cannot always trace `hasattr` of the class `Parameter`.
    is_subclass = isinstance(value, Tensor) and type(value) not in (Tensor, torch.nn.Parameter)
    return is_subclass and hasattr(type(value), "redistribute")


def on_shards(op: Contract, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """Calls it on each rank's rows. Any sharding but that of independent axes is undone first."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    tensors: list[Any] = list(op.tensors(None, inputs).values())
    mesh = next(tensor for tensor in tensors if is_distributed(tensor)).device_mesh
    whole: list[Any] = [Replicate() for _ in range(mesh.ndim)]
    positions, rows = _batched_positions(op, inputs), whole
    leading: tuple[int, ...] = ()
    if op.batch and positions and is_distributed(first := inputs[positions[0]]):
        leading = first.shape[: max(first.ndim - op.batch.core_ndim, 0)]
        rows = [
            p if type(p) is Shard and p.dim < len(leading) else Replicate()
            for p in first.placements
        ]
    # What all rows share gets a part of its gradient from each shard.
    summed = [Partial() if type(p) is Shard else p for p in rows]

    def local(value: Any, is_batched: bool) -> Any:
        if isinstance(value, list | tuple):
            return [local(item, is_batched) for item in value]
        if not isinstance(value, Tensor):
            return value
        spread: Any = value if is_distributed(value) else DTensor.from_local(value, mesh, whole)
        moved = spread.redistribute(mesh, rows if is_batched else whole)
        return moved.to_local(grad_placements=rows if is_batched else summed)

    def joined(shard: Tensor) -> Tensor:
        shape = torch.Size((*leading, *shard.shape[len(leading) :]))
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(shard, mesh, rows, shape=shape, stride=strides)

    shards = [local(value, i in positions) for i, value in enumerate(inputs)]
    results = op.as_tuple(call(*shards))
    for i, name in enumerate(op.parameters):
        if name in op.written:
            own = shards[i]
            new: Any = joined(own) if i in positions else DTensor.from_local(own, mesh, whole)
            inputs[i].copy_(new if is_distributed(inputs[i]) else new.full_tensor())
    return op.as_result([joined(result) for result in results])
