"""The asv classes of the weight codec."""

from __future__ import annotations

import torch

from benchmarks.cases import codec as cases
from benchmarks.harness import measuring, suite, tracks


@tracks.in_unit("MSE")
def _reconstruction_error(self: suite.Recorded, *_: object) -> float:
    """The mean squared error of unit Gaussian weights, encoded and restored."""
    return self.metric("MSE")


class Gpu(suite.Recorded):
    """Decoding and the Hadamard transform on a GPU."""

    params = (cases.GPU_KERNELS,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio
    track_wall_ratio_with_out = tracks.wall_ratio_with_out


class GpuProduct(suite.Recorded):
    """A quantised layer on a GPU, with its weights out of L2."""

    params = (cases.GPU_PRODUCTS + cases.TRACKED_GRID_PRODUCTS,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio


class GpuEncoder(suite.Recorded):
    """The encoder on a GPU."""

    params = (cases.GPU_ENCODINGS,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_reconstruction_error = _reconstruction_error
    track_peak_memory = tracks.peak_memory
    track_wall_time = tracks.wall_time


class GpuLoop(suite.GpuTimed):
    """Seconds of wall time, for cases that the GPU bounds."""

    params = (("fwht 4096x8192 bf16",),)

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.named(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()
        torch.cuda.synchronize()


class CpuLoop(suite.CpuTimed):
    """Seconds on one thread, on a machine without a GPU."""

    params = (("decode 32768 4bit",),)

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.named(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()


class PortableCpu(suite.Recorded):
    """The portable path, on a machine without a GPU."""

    params = (cases.CPU_KERNELS,)
    case, venue = staticmethod(cases.named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_damped_wall_ratio = tracks.damped_wall_ratio


class CpuEncoder(suite.Recorded):
    """The encoder, on a machine without a GPU."""

    params = (cases.CPU_ENCODINGS,)
    case, venue = staticmethod(cases.named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_reconstruction_error = _reconstruction_error


class Simulated(suite.Recorded):
    """The kernels themselves, in Triton's interpreter or the CUDA emulator."""

    params = (cases.SIMULATED,)
    case, venue = staticmethod(cases.named), measuring.SIMULATORS

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error


class Sm90(suite.Recorded):
    """The kernels as compiled for an H100, which needs no GPU."""

    params = (cases.COMPILED_CASES,)
    case, venue = staticmethod(cases.named), measuring.SM_90

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_spills = tracks.spills
