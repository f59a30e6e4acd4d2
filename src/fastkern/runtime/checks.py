"""Argument checks. Each error names the argument, what was expected and what came."""

from __future__ import annotations

import itertools
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from fastkern.runtime import memory, torch_compat

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

_SCALARS = {
    "int": (numbers.Integral, int),
    "float": (numbers.Real, float),
    "bool": (numbers.Integral, bool),
    "SymInt": (numbers.Integral, int),
    "SymFloat": (numbers.Real, float),
}


class Output(NamedTuple):
    """The result that an op's inputs call for."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: torch.Tensor) -> Output:
        return cls(tuple(tensor.shape), tensor.dtype, tensor.device)


def check_is_tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        if not hasattr(type(value), "__torch_function__"):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    elif value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a nested one")
    elif value.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got layout {value.layout}")


def as_scalar(name: str, kind: str, value: Any) -> Any:
    """`value` as the built-in type that the schema names. NumPy's numbers are welcome."""
    accepted, convert = _SCALARS[kind]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if not isinstance(value, accepted):
        raise TypeError(f"{name} must be of type {convert.__name__}, got {type(value).__name__}")
    return convert(value)


def as_count(name: str, value: Any, min: int, max: int = 2**63 - 1) -> int:
    count: int = as_scalar(name, "int", value)
    if not min <= count <= max:
        bound = f"at least {min}" if count < min else f"at most {max}"
        raise ValueError(f"{name} must be {bound}, got {count}")
    return count


def as_device(name: str, value: torch.device | str) -> torch.device:
    try:
        probe = torch.zeros(1, device=value)
        # Reading a value back rules out the meta device.
        probe.item()
    except (AssertionError, RuntimeError) as error:
        raise ValueError(f"{name} must name a device of this machine, got {value!r}") from error
    return probe.device


def check_shape(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    if tuple(tensor.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")


def check_dtype(name: str, tensor: torch.Tensor, allowed: Sequence[torch.dtype]) -> None:
    if tensor.dtype not in allowed:
        expected = " or ".join(str(dtype) for dtype in allowed)
        raise TypeError(f"{name} must have dtype {expected}, got {tensor.dtype}")


def check_device(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{name} must be on device {device}, got {tensor.device}")


def check_matches(name: str, tensor: torch.Tensor, expected: Output) -> None:
    check_dtype(name, tensor, [expected.dtype])
    check_device(name, tensor, expected.device)
    check_shape(name, tensor, expected.shape)


def check_contiguous(name: str, tensor: torch.Tensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def check_offsets(name: str, offsets: torch.Tensor, device: torch.device) -> None:
    check_is_tensor(name, offsets)
    check_dtype(name, offsets, [torch.int32, torch.int64])
    check_device(name, offsets, device)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape (batch + 1,), got {tuple(offsets.shape)}")


def sequence_lengths(
    name: str, offsets: torch.Tensor, total: int, device: torch.device
) -> list[int]:
    """Returns the lengths into which `offsets` cuts `total` rows. It waits for the device."""
    check_offsets(name, offsets, device)
    values = offsets.tolist()
    lengths = [end - start for start, end in itertools.pairwise(values)]
    if values[0] != 0 or values[-1] != total or min(lengths, default=0) < 0:
        raise ValueError(f"{name} must rise from 0 to {total}, got {reprlib.repr(values)}")
    return lengths


def check_no_gradient_needed(tensors: Mapping[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        if torch.is_grad_enabled() and tensor.requires_grad:
            raise RuntimeError(
                f"out= does not support automatic differentiation, but {name} requires grad; "
                "leave out= away or call under torch.no_grad()"
            )


def check_no_tangent(tensors: Mapping[str, torch.Tensor]) -> None:
    if not torch_compat.may_have_tangents():
        return
    for name, tensor in tensors.items():
        if forward_ad.unpack_dual(tensor).tangent is not None:
            raise NotImplementedError(
                f"only reverse-mode differentiation is supported, but {name} has a forward-mode "
                "tangent"
            )


def check_not_lazy(tensors: Mapping[str, torch.Tensor]) -> None:
    """Inside an op, these have no views, and asking for their storage crashes the process."""
    for name, tensor in tensors.items():
        # A torch.fx proxy has no device to compare.
        if isinstance(tensor, torch.Tensor) and tensor.device.type == "lazy":
            raise ValueError(f"{name} must be on a device that runs eagerly, got {tensor.device}")


def check_memory(
    tensors: Mapping[str, torch.Tensor], out_may_be: str | None, written: Sequence[str] = ()
) -> None:
    """Checks real addresses: every tensor lies in its storage, and none shares a written byte.

    The input named `out_may_be` may be the very same view as `out`.
    """
    for name, tensor in tensors.items():
        size = tensor.element_size()
        needed, held = memory.bytes_needed(tensor), tensor.untyped_storage().nbytes()
        if needed > held:
            raise ValueError(f"{name} needs a storage of {needed} bytes, got {held}")
        if tensor.is_cuda and tensor.data_ptr() % size:
            raise ValueError(
                f"{name} must start at a multiple of {size} bytes, got {tensor.data_ptr():#x}"
            )
    for target in ("out", *written):
        if (out := tensors.get(target)) is None:
            continue
        for name, tensor in tensors.items():
            is_allowed = name == target or (name == out_may_be and memory.coincide(out, tensor))
            if not is_allowed and memory.overlap(out, tensor):
                raise ValueError(f"{target} must not overlap {name}, but they share memory")
        if memory.may_overlap_itself(out):
            layout = f"shape {tuple(out.shape)} with strides {out.stride()}"
            raise ValueError(f"{target} must not overlap itself, got {layout}")
