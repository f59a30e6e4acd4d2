"""A plan made ready for one device: kernels loaded, launches reduced to integers."""

from __future__ import annotations

import functools
import os
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

from fastkern.runtime import compiler, cuda_source, driver, merging, nvrtc, torch_compat
from fastkern.runtime.plan import Double, Gpu, Launch, Operand, Plan, Pointer

NO_SLOT = -1
_OLDEST_ARCH = 80
_MAX_COMPILERS = 8
_compiled: set[tuple[str, Path]] = set()

Allocators = tuple[Callable[[], torch.Tensor], Callable[[], torch.Tensor]]
"""As `torch_compat.allocators` gives them."""


class Program(NamedTuple):
    """`launcher.cpp` reads these fields by position.

    `words` holds native int64s. Each launch is: kernel, grid (3), threads, shared bytes,
    whether it may start early, parameter count; then a (slot, value) pair per parameter. The
    parameter is `value` plus the address of the tensor in `slot`, or `value` alone for `NO_SLOT`.
    """

    context: int
    """The device's primary context, for callers who are in no context of that device."""
    words: bytes
    outputs: tuple[Allocators, ...]
    scratch: Allocators | None = None


class LoadedKernel(NamedTuple):
    handle: int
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
def _load_triton(variant: compiler.Variant, device_index: int) -> LoadedKernel:
    binary = compiler.compile_variant(variant, describe_gpu(device_index).arch)
    handle = driver.load_kernel(device_index, binary.cubin, binary.name, binary.shared_bytes)
    return LoadedKernel(handle, 32 * variant.warps, binary.shared_bytes)


@functools.cache
def _load_cuda_cpp(
    unit: str, path: Path, threads: int, shared_bytes: int, cluster: int, device_index: int
) -> LoadedKernel:
    gpu = describe_gpu(device_index)
    cubin = nvrtc.cubin(unit, path, gpu.arch)
    handle = driver.load_kernel(device_index, cubin, path.stem, shared_bytes)
    sizes = threads, shared_bytes, cluster, gpu.multiprocessors
    resident = driver.resident_blocks(device_index, handle, *sizes)
    return LoadedKernel(handle, threads, shared_bytes, resident)


def load(launch: Launch, device_index: int) -> LoadedKernel:
    if not launch.is_cuda_cpp:
        return _load_triton(compiler.Variant.of(launch), device_index)
    unit = cuda_source.translation_unit(launch, describe_gpu(device_index).arch)
    sizes = 32 * launch.warps, launch.shared_bytes, launch.cluster
    return _load_cuda_cpp(unit, launch.kernel, *sizes, device_index)


def _compile_side_by_side(launches: Sequence[Launch], arch: int) -> None:
    """Fills the cache on disk with those in CUDA C++, as NVRTC does not hold the GIL."""
    in_cuda_cpp = (each for each in launches if each.is_cuda_cpp)
    units = {(cuda_source.translation_unit(each, arch), each.kernel) for each in in_cuda_cpp}
    if len(new := units - _compiled) > 1:
        with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_COMPILERS)) as pool:
            list(pool.map(lambda unit: nvrtc.cubin(unit[0], unit[1], arch), new))
    _compiled.update(new)


def encode_parameter(value: Pointer | int | float) -> tuple[int, int]:
    if isinstance(value, Pointer):
        return value.slot, value.byte_offset
    if isinstance(value, Double):
        return NO_SLOT, struct.unpack("q", struct.pack("d", value))[0]
    if isinstance(value, float):
        return NO_SLOT, struct.unpack("I", struct.pack("f", value))[0]
    return NO_SLOT, value


def _encode_launch(launch: Launch, device_index: int) -> bytes:
    handle, threads, shared_bytes, resident_blocks = load(launch, device_index)
    if launch.parts:
        launch = merging.cut_to(launch, resident_blocks)
    x, y, z = launch.grid
    if launch.min_blocks:
        x = max(min(x, resident_blocks), launch.min_blocks)
    start_early = describe_gpu(device_index).overlaps_launches
    parameters = compiler.parameters(launch)
    words = [handle, x, y, z, threads, shared_bytes, start_early, len(parameters)]
    for parameter in parameters:
        words += (NO_SLOT, parameter) if type(parameter) is int else encode_parameter(parameter)
    return struct.pack(f"{len(words)}q", *words)


def build(plan: Plan, outputs: Sequence[Operand], device: torch.device) -> Program:
    if plan.alternatives:
        _compile_side_by_side(plan.alternatives, describe_gpu(device.index).arch)
    for launch in plan.alternatives:
        load(launch, device.index)
    scratch = torch_compat.allocators((plan.scratch_bytes,), (1,), torch.uint8, device)
    return Program(
        driver.primary_context(device.index),
        b"".join(_encode_launch(launch, device.index) for launch in plan.launches),
        tuple(torch_compat.allocators(o.shape, o.strides, o.dtype, device) for o in outputs),
        scratch if plan.scratch_bytes else None,
    )
