"""The few CUDA driver calls that loading and launching a cubin need."""

from __future__ import annotations

import functools
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

# `launcher.cpp` calls its functions by the signatures of this release.
_API_VERSION = 12000


class Configuration(NamedTuple):
    """All of a launch but its stream and its parameters."""

    kernel: int
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    start_early: bool


@functools.cache
def api() -> Any:
    from cuda.bindings import driver

    return driver


def check(name: str, status: int) -> None:
    if status != 0:
        reason = api().cuGetErrorString(api().CUresult(status))[1] or b"unknown error"
        raise RuntimeError(f"CUDA error {int(status)} in {name}: {reason.decode()}")


def _call(name: str, *arguments: Any) -> Any:
    status, *results = getattr(api(), name)(*arguments)
    check(name, status)
    return results[0] if results else None


def address_of(name: str) -> int:
    legacy_stream = api().CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM
    return int(_call("cuGetProcAddress", name.encode(), _API_VERSION, legacy_stream))


@functools.cache
def primary_context(device_index: int) -> int:
    """The context that PyTorch uses on this device, unless the caller has set another."""
    return int(_call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device_index)))


@contextmanager
def on_device(device_index: int, primary: int) -> Iterator[None]:
    """Stays in the caller's context if that is the device's, as PyTorch's own kernels do."""
    if int(_call("cuCtxGetCurrent")) and int(_call("cuCtxGetDevice")) == device_index:
        yield
        return
    _call("cuCtxPushCurrent", primary)
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def load_kernel(device_index: int, cubin: bytes, name: str, shared_bytes: int) -> int:
    """Loads a kernel for every context, and for good: CUDA graphs may refer to it at any time."""
    with on_device(device_index, primary_context(device_index)):
        library = _call("cuLibraryLoadData", cubin, None, None, 0, None, None, 0)
        kernel = _call("cuLibraryGetKernel", library, name.encode())
        if shared_bytes:
            limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            device = _call("cuDeviceGet", device_index)
            _call("cuKernelSetAttribute", limit, shared_bytes, kernel, device)
        # The driver would put the upload off until the first launch.
        _call("cuKernelGetFunction", kernel)
    return int(kernel)


def _config(grid: tuple[int, int, int], threads: int, shared_bytes: int, attributes: Any) -> Any:
    config = api().CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def resident_blocks(
    device_index: int, kernel: int, threads: int, shared_bytes: int, cluster: int, sms: int
) -> int:
    """How many of a kernel's blocks the GPU holds at once. Clusters may leave parts of it idle."""
    # The answer is kept, so it must be of the whole GPU even if the caller has a part.
    _call("cuCtxPushCurrent", primary_context(device_index))
    try:
        function = _call("cuKernelGetFunction", kernel)
        if cluster == 1:
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return int(_call(query, function, threads, shared_bytes)) * sms
        shape = api().CUlaunchAttribute()
        shape.id = api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = shape.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        config = _config((cluster, 1, 1), threads, shared_bytes, [shape])
        return int(_call("cuOccupancyMaxActiveClusters", function, config)) * cluster
    finally:
        _call("cuCtxPopCurrent")


def bind_launch(launch: Configuration, stream: int, values: Sequence[int]) -> Callable[[], int]:
    """A call that launches the kernel and returns the driver's status."""
    early = api().CUlaunchAttribute()
    early.id = api().CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    early.value.programmaticStreamSerializationAllowed = 1
    config = _config(launch.grid, launch.threads, launch.shared_bytes, [early])
    config.hStream, config.numAttrs = stream, int(launch.start_early)
    # Side by side, so that a kernel may take them all as one struct.
    block = array("q", values)
    first = block.buffer_info()[0]
    addresses = array("Q", range(first, first + 8 * len(block), 8))
    start, function = api().cuLaunchKernelEx, api().CUfunction(launch.kernel)

    def call(held: object = (block, addresses), at: int = addresses.buffer_info()[0]) -> int:
        status: int = start(config, function, at, 0)[0]
        return status

    return call
