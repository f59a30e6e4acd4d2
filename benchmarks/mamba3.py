"""The asv classes of the Mamba-3 mixer."""

from __future__ import annotations

import torch

from benchmarks.cases import mamba3 as cases
from benchmarks.harness import measuring, suite, tracks


@tracks.in_unit("relative L2")
def _relative_error(self: suite.Recorded, *_: object) -> float:
    """Against a token-by-token recurrence in float64."""
    return self.metric("relative L2")


@tracks.in_unit("relative L2")
def _drift(self: suite.Recorded, *_: object) -> float:
    """Between decoding tokens and prefilling them."""
    return self.metric("drift")


class Gpu(suite.Recorded):
    """Prefill on a GPU."""

    params = (cases.PREFILLS + cases.FP32,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_median_latency = tracks.median_latency
    track_p95_latency = tracks.p95_latency


class GpuDecode(Gpu):
    """Decoding on a GPU."""

    params = (cases.DECODES + cases.SERVING,)
    track_drift = _drift


class GpuTraining(suite.GpuTimeTracks):
    """A forward and a backward pass on a GPU."""

    params = (cases.TRAINING,)
    case = staticmethod(cases.named)

    @tracks.in_unit("relative L2")
    def track_gradient_error(self, *_: object) -> float:
        """The RMS of the errors of the input's gradient and of each parameter's."""
        return self.metric("relative L2")


class GpuLoop(suite.GpuTimed):
    """Seconds of wall time, for cases that the GPU bounds."""

    params = (("prefill 1x4096 SISO",),)

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.named(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()
        torch.cuda.synchronize()


class CpuLoop(suite.CpuTimed):
    """Seconds on one thread, on a machine without a GPU."""

    params = (("prefill 1x64 SISO narrow fp32",),)

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.named(*key))

    def time_10_calls(self, *_: str) -> None:
        for _ in range(10):
            self.call()


class PortableCpu(suite.Recorded):
    """Prefill by the portable path, on a machine without a GPU."""

    params = (cases.CPU_PREFILLS,)
    case, venue = staticmethod(cases.named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error
    track_damped_wall_ratio = tracks.damped_wall_ratio


class CpuDecode(PortableCpu):
    """Decoding by the portable path, on a machine without a GPU."""

    params = (cases.CPU_DECODES,)
    track_drift = _drift


class Neuron(suite.Recorded):
    """Prefill on AWS Neuron."""

    params = (cases.NEURON_PREFILLS,)
    case, venue = staticmethod(cases.named), measuring.NEURON

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error
    track_median_latency = tracks.median_latency
    track_p95_latency = tracks.p95_latency


class NeuronDecode(Neuron):
    """Decoding on AWS Neuron."""

    params = (cases.DECODES[:2],)
    track_drift = _drift


class Simulated(suite.Recorded):
    """The kernels themselves, in Triton's interpreter or the CUDA emulator."""

    params = (cases.SIMULATED,)
    case, venue = staticmethod(cases.named), measuring.SIMULATORS

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error


class Sm90(suite.Recorded):
    """The kernels as compiled for an H100, which needs no GPU."""

    params = (cases.COMPILED_CASES,)
    case, venue = staticmethod(cases.named), measuring.SM_90

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_spills = tracks.spills


class NkiStandInNotHardware(suite.Recorded):
    """The NKI kernel's source under a NumPy stand-in."""

    params = (cases.STAND_INS,)
    case, venue = staticmethod(cases.named), measuring.ANY_CPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_relative_error = _relative_error

    @tracks.in_unit("instructions")
    def track_matmul_count(self, *_: object) -> float:
        return self.metric("matmuls")

    @tracks.in_unit("instructions")
    def track_dma_count(self, *_: object) -> float:
        return self.metric("DMAs")
