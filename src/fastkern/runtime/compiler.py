"""Turns the launch of a Triton kernel into a cubin, and any launch into its parameters."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from fastkern.runtime import triton_compat
from fastkern.runtime.plan import Launch, Pointer, Wide

_POINTER_TYPES = {
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
    torch.bool: "*u8",
    torch.int32: "*i32",
    torch.int64: "*i64",
    # Triton has no e4m3 type before sm_89, so kernels handle fp8 as bytes.
    torch.float8_e4m3fn: "*u8",
}


class Variant(NamedTuple):
    """The part of a launch that decides its machine code."""

    kernel: Any
    warps: int
    types: tuple[tuple[str, Any], ...]
    alignments: tuple[tuple[str, int], ...]
    constants: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, launch: Launch) -> Variant:
        arguments = [(name, value) for name, value in launch.arguments.items() if value is not None]
        absent = {name: None for name, value in launch.arguments.items() if value is None}
        return cls(
            launch.kernel,
            launch.warps,
            tuple((name, _triton_type(value)) for name, value in arguments),
            tuple((name, p.alignment) for name, p in arguments if isinstance(p, Pointer)),
            tuple((launch.constants | absent).items()),
        )


def map_tuple(like: tuple[Any, ...], items: Iterable[Any]) -> tuple[Any, ...]:
    """The items as a tuple with the field names of `like`, if it has any."""
    made: tuple[Any, ...] = getattr(like, "_make", tuple)(items)
    return made


def _triton_type(value: Any) -> Any:
    if isinstance(value, Pointer):
        return _POINTER_TYPES[value.dtype]
    if isinstance(value, tuple):
        return map_tuple(value, map(_triton_type, value))
    if isinstance(value, float):
        return "fp32"
    if isinstance(value, Wide):
        return "i64"
    if not -(2**31) <= value < 2**31:
        raise OverflowError(f"a kernel's integer arguments must fit 32 bits, got {value}")
    return "i32"


def _flatten(values: Iterable[Any]) -> list[Pointer | int | float]:
    leaves = []
    for value in values:
        if isinstance(value, tuple) and type(value) is not Pointer:
            leaves += _flatten(value)
        elif value is not None:
            leaves.append(value)
    return leaves


def parameters(launch: Launch) -> list[Pointer | int | float]:
    """The cubin's parameters in order."""
    if launch.is_cuda_cpp:
        return _flatten([0 if v is None else v for v in launch.arguments.values()])
    ordered = tuple(map(launch.arguments.get, triton_compat.parameter_names(launch.kernel)))
    return [*_flatten(ordered), *[0] * triton_compat.SCRATCH_POINTERS]


def _declare_constant(value: Any, path: tuple[int, ...], found: dict[tuple[int, ...], Any]) -> Any:
    """Triton takes a constant tuple leaf by leaf. Adds the leaves to `found`; returns the type."""
    if isinstance(value, tuple):
        kinds = (_declare_constant(item, (*path, i), found) for i, item in enumerate(value))
        return map_tuple(value, kinds)
    found[path] = value
    return "constexpr"


@functools.cache
def compile_variant(variant: Variant, arch: int) -> triton_compat.Binary:
    names = triton_compat.parameter_names(variant.kernel)
    types = dict(variant.types)
    constants: dict[tuple[int, ...], Any] = {}
    for name, value in variant.constants:
        types[name] = _declare_constant(value, (names.index(name),), constants)
    signature = {name: types[name] for name in names}
    alignments: dict[tuple[int, ...], int] = {(names.index(n),): a for n, a in variant.alignments}
    return triton_compat.compile_kernel(
        variant.kernel, signature, constants, alignments, variant.warps, arch
    )
