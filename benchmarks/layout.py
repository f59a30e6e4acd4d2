"""The asv classes of the video-VAE layout ops."""

from __future__ import annotations

import math

import torch

from benchmarks.cases import layout as cases
from benchmarks.cases import layout_peers
from benchmarks.harness import measuring, suite, tracks


class Gpu(suite.Recorded):
    """The kernels on a GPU."""

    params = (cases.GPU_CASES, ("bf16",))
    param_names = ("case", "dtype")
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio

    @tracks.in_unit("ratio", timed=True)
    def track_wall_ratio_with_out(self, cache: suite.Cache, name: str, dtype: str) -> object:
        """Wall time over that of the floor, both writing to a given `out`."""
        # asv shows NaN as n/a, and None as a failure.
        lacks_out = name.startswith((layout_peers.IN_PLACE, *cases.SEVERAL_RESULTS))
        return math.nan if lacks_out else tracks.wall_ratio_with_out(self)


class GpuLoop(suite.GpuTimed):
    """Seconds of wall time, for cases that the GPU bounds."""

    params = (("channel_to_space3d 1x1024x2x88x160 1024,2,2,8,0",), ("bf16",))
    param_names = ("case", "dtype")

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.Layout(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()
        torch.cuda.synchronize()


class CpuLoop(suite.CpuTimed):
    """Seconds on one thread, on a machine without a GPU."""

    params = (("ndhwc_to_ncdhw_bias 1x16x3x8x12",), ("bf16",))
    param_names = ("case", "dtype")

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.Layout(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()


class PortableCpu(suite.Recorded):
    """The portable path, on a machine without a GPU."""

    params = (cases.CPU_CASES, ("bf16",))
    param_names = ("case", "dtype")
    case, venue = staticmethod(cases.named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_damped_wall_ratio = tracks.damped_wall_ratio


class Simulated(suite.Recorded):
    """The kernels themselves, in Triton's interpreter or the CUDA emulator."""

    params = ((*cases.CPU_CASES, cases.ODD_LINES.format(2)), ("bf16",))
    param_names = ("case", "dtype")
    case, venue = staticmethod(cases.named), measuring.SIMULATORS

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error


class Sm90(suite.Recorded):
    """The kernels as compiled for an H100, which needs no GPU."""

    params = ((*cases.GPU_CASES, cases.ODD_LINES.format(320)), ("bf16",))
    param_names = ("case", "dtype")
    case, venue = staticmethod(cases.named), measuring.SM_90

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_spills = tracks.spills
