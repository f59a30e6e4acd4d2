"""A plan made ready for one device: kernels loaded, launches reduced to integers."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.runtime import compiler, cuda_source, driver, nvrtc
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan, Pointer

NO_SLOT = -1
_OLDEST_ARCH = 80


class Program(NamedTuple):
    """`launcher.cpp` reads these fields by position.

    `words` holds native int64s. Each launch is: function, grid (3), threads, shared bytes,
    whether it may start early, parameter count; then a (slot, value) pair per parameter. The
    parameter is `value` plus the address of the tensor in `slot`, or `value` alone for `NO_SLOT`.
    """

    context: int
    words: bytes
    allocate_on_current: Callable[[], torch.Tensor]
    """The quickest allocator. It is right only while the call's device is the current one."""
    allocate: Callable[[], torch.Tensor]
    scratch: tuple[Callable[[], torch.Tensor], ...] = ()
    """The same two allocators for `SCRATCH_SLOT`, if the plan uses it."""


class _Kernel(NamedTuple):
    function: int
    threads: int
    shared_bytes: int
    resident_blocks: int = 0


@functools.cache
def describe_gpu(device_index: int) -> Gpu:
    if torch.version.hip is not None:
        raise NotImplementedError("fastkern's kernels need an NVIDIA GPU, got a ROCm device")
    properties: Any = torch.cuda.get_device_properties(device_index)
    arch = 10 * properties.major + properties.minor
    if arch < _OLDEST_ARCH:
        raise NotImplementedError(
            f"fastkern's kernels need compute capability {_OLDEST_ARCH / 10} or newer, "
            f"got {arch / 10} ({properties.name})"
        )
    sizes = properties.L2_cache_size, properties.shared_memory_per_block_optin
    return Gpu(arch, properties.multi_processor_count, *sizes)


@functools.cache
def _load_triton(variant: compiler.Variant, device_index: int) -> _Kernel:
    compiled = compiler.compile_variant(variant, describe_gpu(device_index).arch)
    shared_bytes = compiled.metadata.shared
    context = driver.primary_context(device_index)
    function = driver.load_function(context, compiled.asm["cubin"], compiled.name, shared_bytes)
    return _Kernel(function, 32 * compiled.metadata.num_warps, shared_bytes)


@functools.cache
def _load_cuda_cpp(
    unit: str, path: Path, threads: int, shared_bytes: int, cluster: int, device_index: int
) -> _Kernel:
    gpu, context = describe_gpu(device_index), driver.primary_context(device_index)
    cubin = nvrtc.cubin(unit, path, gpu.arch)
    function = driver.load_function(context, cubin, path.stem, shared_bytes)
    sizes = threads, shared_bytes, cluster, gpu.multiprocessors
    resident = driver.resident_blocks(context, function, *sizes)
    return _Kernel(function, threads, shared_bytes, resident)


def load(launch: Launch, device_index: int) -> _Kernel:
    if not launch.is_cuda_cpp:
        return _load_triton(compiler.Variant.of(launch), device_index)
    unit = cuda_source.translation_unit(launch, describe_gpu(device_index).arch)
    sizes = 32 * launch.warps, launch.shared_bytes, launch.cluster
    return _load_cuda_cpp(unit, launch.kernel, *sizes, device_index)


def encode_parameter(value: Pointer | int | float) -> tuple[int, int]:
    if isinstance(value, Pointer):
        return value.slot, value.byte_offset
    if isinstance(value, Double):
        return NO_SLOT, struct.unpack("q", struct.pack("d", value))[0]
    if isinstance(value, float):
        return NO_SLOT, struct.unpack("I", struct.pack("f", value))[0]
    return NO_SLOT, value


def _encode_launch(launch: Launch, device_index: int) -> bytes:
    function, threads, shared_bytes, resident_blocks = load(launch, device_index)
    x, y, z = launch.grid
    if launch.min_blocks:
        x = max(min(x, resident_blocks), launch.min_blocks)
    start_early = describe_gpu(device_index).overlaps_launches
    parameters = compiler.parameters(launch)
    words = [function, x, y, z, threads, shared_bytes, start_early, len(parameters)]
    for parameter in parameters:
        words += encode_parameter(parameter)
    return struct.pack(f"{len(words)}q", *words)


def allocators(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]:
    guards: Any = torch._C._dynamo.guards
    return (
        functools.partial(guards._empty_strided_cuda, shape, strides, dtype),
        functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device),
    )


def build(plan: Plan, output: Operand, device: torch.device) -> Program:
    for launch in plan.alternatives:
        load(launch, device.index)
    return Program(
        driver.primary_context(device.index),
        b"".join(_encode_launch(launch, device.index) for launch in plan.launches),
        *allocators(output.shape, output.strides, output.dtype, device),
        allocators((plan.scratch_bytes,), (1,), torch.uint8, device) if plan.scratch_bytes else (),
    )
