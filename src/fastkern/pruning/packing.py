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

from fastkern.pruning import checks, reference
from fastkern.runtime import direct
from fastkern.runtime.checks import Output
from fastkern.runtime.op import Op
from fastkern.runtime.plan import Launch, Pointer
from fastkern.runtime.registry import TensorFactory, register

_KERNEL = Path(__file__).with_name("kernels") / "pack.cu"
_WARPS, _UNITS_PER_BLOCK = 8, 512
# The table travels as the kernel's parameters, which hold 32 kB. Short ones launch sooner.
_CAPACITIES = (16, 120, 1000)
_HEAD = struct.Struct("7q")


@functools.cache
def kernel(unit: int, capacity: int) -> direct.Kernel:
    """The kernel that copies `unit` bytes at a time, with the parameters of `_launches`."""
    arguments: dict[str, Any] = {
        "out": Pointer(0, torch.uint8, 0, unit),
        "offsets": Pointer(0, torch.int32, 0, 4),
        **dict.fromkeys(("sequences", "first_row", "end_row", "row_units", "is_first"), 0),
        "table": (0,) * (capacity * direct.ENTRY.size // 8),
    }
    constants = {"UNIT": unit, "PER_BLOCK": _UNITS_PER_BLOCK}
    return direct.Kernel(Launch(_KERNEL, (1, 1, 1), _WARPS, arguments, constants))


def _launches(table: direct.Table, packed: Tensor, offsets: Tensor) -> list[direct.DirectLaunch]:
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
        found.append((kernel(unit, capacity), blocks or 1, head + own))
        first_row = end_row
    return found


def _pack(token_list: Sequence[Tensor], table: direct.Table) -> tuple[Tensor, Tensor]:
    first = token_list[0]
    index, width = first.get_device(), first.shape[1]
    packed = direct.empty((table[0], width), (width, 1), first.dtype, index)
    offsets = direct.empty((len(token_list) + 1,), (1,), torch.int32, index)
    for chosen, blocks, parameters in _launches(table, packed, offsets):
        chosen.launch(index, blocks, parameters)
    return packed, offsets


def _check(token_list: Sequence[Tensor]) -> tuple[Output, Output]:
    packed = checks.pack_varlen_batch(token_list)
    return packed, Output((len(token_list) + 1,), torch.int32, packed.device)


def _backward(gradient: Tensor, _: Tensor, lengths: list[int]) -> list[Tensor]:
    return list(gradient.split_with_sizes(lengths))


PACK = Op(
    "pack_varlen_batch",
    {"token_list": "Tensor[]"},
    _check,
    reference.pack_varlen_batch,
    plan=None,
    outputs=2,
    backward=_backward,
    save=lambda inputs, _: ([tokens.shape[0] for tokens in inputs[0]],),
    launch=lambda outputs, token_list: _launches(direct.tabulate(token_list), *outputs),
)


def _sample(
    make: TensorFactory, *, batch: int = 3, length: int = 5, width: int = 64
) -> tuple[list[Tensor]]:
    """The lengths vary up to `length`, and may be zero."""
    return ([make.normal((length + 7 * i) % (length + 1), width) for i in range(batch)],)


@register(
    _sample,
    reference.pack_varlen_batch,
    exact=True,
    max_sizes={"batch": 20, "length": 20, "width": 100},
)
def pack_varlen_batch(token_list: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Joins sequences of different lengths into one tensor, without waiting for the GPU.

    Args:
        token_list: One or more tensors `(length, width)` of one width, dtype and device.

    Returns:
        Their rows `(total, width)`, and the int32 offsets `(batch + 1,)` at which each sequence
        starts and the last ends. The offsets are FlashAttention's `cu_seqlens`.

    Raises:
        TypeError: If `token_list` is no list or tuple of dense tensors of one dtype.
        ValueError: If it is empty, if shapes or devices differ, or for 2**31 rows or more.
    """
    if not is_dynamo_compiling():
        table = direct.tabulate_if_plain(token_list)
        if table and table[0] <= checks.MAX_ROWS:
            return _pack(token_list, table)
        checks.pack_varlen_batch(token_list)
    result: tuple[Tensor, Tensor] = PACK(list(token_list))
    return result
