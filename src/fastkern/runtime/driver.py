"""The few CUDA driver calls that loading and launching a cubin need."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_MAX_DYNAMIC_SHARED_BYTES = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6


class _LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", ctypes.c_int), ("value", ctypes.c_uint64 * 8))


class _LaunchConfig(ctypes.Structure):
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint),
    )


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def address_of(name: str) -> int:
    return ctypes.cast(getattr(library(), name), ctypes.c_void_p).value or 0


def check(name: str, status: int) -> None:
    if status != 0:
        text = ctypes.c_char_p()
        library().cuGetErrorString(status, ctypes.byref(text))
        reason = (text.value or b"unknown error").decode()
        raise RuntimeError(f"CUDA error {status} in {name}: {reason}")


def _call(name: str, *arguments: Any) -> None:
    check(name, getattr(library(), name)(*arguments))


@functools.cache
def primary_context(device_index: int) -> int:
    """The context that PyTorch uses on this device."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), device_index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context.value or 0


@contextmanager
def inside(context: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", ctypes.c_void_p(context))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def load_function(context: int, cubin: bytes, name: str, shared_bytes: int) -> int:
    """Loads a kernel for good: captured CUDA graphs may refer to it at any later time."""
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with inside(context):
        _call("cuModuleLoadData", ctypes.byref(module), cubin)
        _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        if shared_bytes:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
    return function.value or 0


def resident_blocks(
    context: int, function: int, threads: int, shared_bytes: int, cluster: int, multiprocessors: int
) -> int:
    """How many of a kernel's blocks the GPU holds at once. Clusters may leave parts of it idle."""
    count, kernel = ctypes.c_int(), ctypes.c_void_p(function)
    with inside(context):
        if cluster == 1:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            _call(query, ctypes.byref(count), kernel, threads, ctypes.c_size_t(shared_bytes))
            return count.value * multiprocessors
        shape = _LaunchAttribute(_CLUSTER_DIMENSION, (cluster | 1 << 32, 1))
        config = _LaunchConfig(
            (cluster, 1, 1), (threads, 1, 1), shared_bytes, None, ctypes.pointer(shape), 1
        )
        _call("cuOccupancyMaxActiveClusters", ctypes.byref(count), kernel, ctypes.byref(config))
        return count.value * cluster


def bind_launch(
    function: int,
    grid: tuple[int, int, int],
    threads: int,
    shared_bytes: int,
    start_early: bool,
    stream: int,
    values: Sequence[int],
) -> Callable[[], int]:
    """A call that launches the kernel and returns the driver's status."""
    attribute = _LaunchAttribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,))
    config = _LaunchConfig(
        grid, (threads, 1, 1), shared_bytes, stream, ctypes.pointer(attribute), int(start_early)
    )
    # Side by side, so that a kernel may take them all as one struct.
    block = (ctypes.c_int64 * len(values))(*values)
    words = [ctypes.pointer(ctypes.c_int64.from_buffer(block, 8 * i)) for i in range(len(values))]
    parameters = (ctypes.POINTER(ctypes.c_int64) * len(words))(*words)
    return functools.partial(
        library().cuLaunchKernelEx,
        ctypes.byref(config),
        ctypes.c_void_p(function),
        parameters,
        None,
    )
