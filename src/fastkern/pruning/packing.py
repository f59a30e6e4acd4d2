"""Packs sequences in one launch. Lengths change with every call, so no plan is kept."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastkern.pruning import checks as shapes
from fastkern.pruning import reference
from fastkern.runtime import checks, direct, routing
from fastkern.runtime.plan import Launch, Pointer

_KERNEL = Path(__file__).with_name("kernels") / "pack.cu"
_WARPS, _UNITS_PER_BLOCK = 8, 512
# The table travels as the kernel's parameters, which hold 32 kB. Short ones launch sooner.
_CAPACITIES = (16, 120, 1000)
_HEAD = struct.Struct("7q")


def blueprint(unit: int, capacity: int) -> Launch:
    """The kernel that copies `unit` bytes at a time, with the parameters that `launches` gives."""
    arguments: dict[str, Any] = {
        "out": Pointer(0, torch.uint8, 0, unit),
        "offsets": Pointer(0, torch.int32, 0, 4),
        **dict.fromkeys(("sequences", "first_row", "end_row", "row_units", "is_first"), 0),
        "table": (0,) * (capacity * direct.ENTRY.size // 8),
    }
    constants = {"UNIT": unit, "PER_BLOCK": _UNITS_PER_BLOCK}
    return Launch(_KERNEL, (1, 1, 1), _WARPS, arguments, constants)


@functools.cache
def _loaded(unit: int, capacity: int, device_index: int) -> direct.Kernel:
    return direct.load(blueprint(unit, capacity), device_index)


def launches(table: direct.Table, packed: Tensor, offsets: Tensor) -> list[tuple[int, int, bytes]]:
    """Each launch's capacity, block count and parameters."""
    _, row_bytes, unit, entries = table
    size, row_units = direct.ENTRY.size, row_bytes // unit
    sequences, first_row, found = len(entries) // size, 0, []
    for first in range(0, sequences, _CAPACITIES[-1]):
        count = min(sequences - first, _CAPACITIES[-1])
        capacity = _CAPACITIES[(count > _CAPACITIES[0]) + (count > _CAPACITIES[1])]
        end_row = direct.ENTRY.unpack_from(entries, (first + count - 1) * size)[-1]
        addresses = packed.data_ptr(), offsets.data_ptr() + 4 * first
        head = _HEAD.pack(*addresses, count, first_row, end_row, row_units, first == 0)
        own = entries[first * size : (first + count) * size].ljust(capacity * size, b"\0")
        blocks = -((first_row - end_row) * row_units // _UNITS_PER_BLOCK)
        found.append((capacity, blocks or 1, head + own))
        first_row = end_row
    return found


def _pack(token_list: Sequence[Tensor], table: direct.Table) -> tuple[Tensor, Tensor]:
    first = token_list[0]
    index, width = first.get_device(), first.shape[1]
    packed = direct.empty((table[0], width), (width, 1), first.dtype, index)
    offsets = direct.empty((len(token_list) + 1,), (1,), torch.int32, index)
    for capacity, blocks, parameters in launches(table, packed, offsets):
        _loaded(table[2], capacity, index)(blocks, parameters)
    return packed, offsets


def _named(token_list: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"token_list[{i}]": tokens for i, tokens in enumerate(token_list)}


def _execute(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    expected = shapes.pack_varlen_batch(token_list)
    checks.check_memory(_named(token_list), None)
    if expected.device.type != "cuda":
        return reference.pack_varlen_batch(token_list)
    resolved = [tokens.resolve_conj().resolve_neg() for tokens in token_list]
    return _pack(resolved, direct.tabulate(resolved))


def _fake(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    first, shape = token_list[0], shapes.pack_varlen_batch(token_list).shape
    return first.new_empty(shape), first.new_empty(len(token_list) + 1, dtype=torch.int32)


def _save_lengths(ctx: Any, inputs: tuple[Sequence[Tensor]], output: Any) -> None:
    ctx.lengths = [tokens.shape[0] for tokens in inputs[0]]


def _backward(ctx: Any, gradient: Tensor, _: Tensor) -> list[Tensor]:
    return list(gradient.split_with_sizes(ctx.lengths))


_REGISTERED = torch.library.custom_op(
    "fastkern::pack_varlen_batch",
    _execute,
    mutates_args=(),
    schema="(Tensor[] token_list) -> (Tensor, Tensor)",
)
_REGISTERED.register_fake(_fake)
_REGISTERED.register_autograd(_backward, setup_context=_save_lengths)


def pack_varlen_batch(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins tensors `(length, width)`. Returns their rows and int32 offsets `(batch + 1,)`.

    The offsets are FlashAttention's `cu_seqlens`. The call never waits for the GPU.
    """
    if not is_dynamo_compiling():
        table = direct.tabulate_if_plain(token_list)
        if table and table[0] <= shapes.MAX_ROWS:
            return _pack(token_list, table)
        shapes.pack_varlen_batch(token_list)
        if not routing.needs_dispatcher(token_list):
            return _execute(token_list)
        checks.check_no_tangent(_named(token_list))
        checks.check_not_lazy(_named(token_list))
    result: tuple[Tensor, Tensor] = _REGISTERED(list(token_list))
    return result
