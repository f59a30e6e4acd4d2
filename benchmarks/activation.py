"""The asv classes of the gated activations."""

from __future__ import annotations

import torch

from benchmarks.cases.activation import (
    CORE_OPS,
    FORWARD_OPS,
    VLLM_OPS,
    Activation,
    BackwardKernel,
    Training,
)
from benchmarks.harness import measuring, suite, tracks
from benchmarks.harness.case import DTYPES


class Gpu(suite.Recorded):
    """The kernels on a GPU."""

    # One shape for each bound: latency, the rate of blocks (at an awkward width), L2 and DRAM.
    params = (CORE_OPS, tuple(DTYPES), ("1x4096", "256x3420", "256x8192", "1024x16384"))
    param_names = ("op", "dtype", "shape")
    case, venue = Activation, measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio
    track_wall_ratio_with_out = tracks.wall_ratio_with_out


class GpuVllmOps(Gpu):
    """The ops that only vLLM has. They share the others' kernel, so fewer cases suffice."""

    params = (VLLM_OPS, ("bf16",), ("1x4096", "256x8192", "1024x16384"))


class GpuTraining(suite.Recorded):
    """A forward and a backward pass through autograd, on a GPU."""

    params = (
        ("silu_and_mul_fwd_bwd", "gelu_and_mul_fwd_bwd", "swigluoai_and_mul_fwd_bwd"),
        ("bf16",),
        ("1x4096", "256x8192", "1024x16384"),
    )
    param_names = ("op", "dtype", "shape")
    case, venue = Training, measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio


class GpuLoop(suite.GpuTimed):
    """Seconds of wall time, for cases that the GPU bounds."""

    params = (("silu_and_mul", "gelu_and_mul"), ("bf16",), ("1024x16384",))
    param_names = ("op", "dtype", "shape")

    def setup(self, *key: str) -> None:
        self.call = self.prepare(Activation(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()
        torch.cuda.synchronize()


class CpuLoop(suite.CpuTimed):
    """Seconds on one thread, on a machine without a GPU."""

    params = (("silu_and_mul",), ("bf16",), ("1x4096",))
    param_names = ("op", "dtype", "shape")

    def setup(self, *key: str) -> None:
        self.call = self.prepare(Activation(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()


class PortableCpu(suite.Recorded):
    """The portable path, on a machine without a GPU."""

    params = (CORE_OPS, tuple(DTYPES), ("1x4096", "4x1026"))
    param_names = ("op", "dtype", "shape")
    case, venue = Activation, measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_damped_wall_ratio = tracks.damped_wall_ratio


class Simulated(suite.Recorded):
    """The kernels themselves, in Triton's interpreter or the CUDA emulator."""

    params = (FORWARD_OPS, tuple(DTYPES), ("4x1026",))
    param_names = ("op", "dtype", "shape")
    case, venue = Activation, measuring.SIMULATORS

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error


class Sm90(suite.Recorded):
    """The kernels as compiled for an H100, which needs no GPU."""

    params = (CORE_OPS, tuple(DTYPES), ("1x4096", "1x3420"))
    param_names = ("op", "dtype", "shape")
    case, venue = Activation, measuring.SM_90

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_spills = tracks.spills


class SimulatedTraining(Simulated):
    """The backward kernel too, in Triton's interpreter."""

    params = (GpuTraining.params[0], ("bf16",), ("4x1026",))
    case = BackwardKernel


class Sm90Training(Sm90):
    """The backward kernel too, as compiled for an H100."""

    params = (GpuTraining.params[0], ("bf16",), ("1x4096",))
    case = BackwardKernel
