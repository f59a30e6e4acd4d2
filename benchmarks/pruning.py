"""The asv classes of visual-token pruning."""

from __future__ import annotations

import torch

from benchmarks.cases import pruning as cases
from benchmarks.cases import pruning_models
from benchmarks.harness import measuring, suite, tracks


@tracks.in_unit("ratio")
def _share_of_padded_bytes(self: suite.Recorded, *_: object) -> float:
    """The bytes of the packed rows and offsets, over those of a padded batch."""
    return self.metric("of padded bytes")


class Gpu(suite.Recorded):
    """The sparse attention scores on a GPU."""

    params = (cases.SCORES,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio


class GpuRank(suite.Recorded):
    """The rank estimate on a GPU."""

    params = (cases.RANKS,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_gpu_time = tracks.gpu_time


class GpuPacking(Gpu):
    """Packing of variable-length batches on a GPU."""

    params = (cases.PACKINGS,)
    track_share_of_padded_bytes = _share_of_padded_bytes


class GpuStep(suite.Recorded):
    """A whole pruning pass on a GPU."""

    params = (cases.STEPS,)
    case, venue = staticmethod(cases.named), measuring.GPU

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_peak_memory = tracks.peak_memory
    track_wall_time = tracks.wall_time


class GpuVideo(GpuStep):
    """The step by rank on a video's tokens, on a GPU."""

    params = (pruning_models.VIDEOS + pruning_models.NEW_SIZES,)


class GpuBudget(GpuRank):
    """The step with `keep`, which never waits, on a GPU."""

    params = (pruning_models.BUDGETS,)


class GpuAttention(GpuRank):
    """The raters' attention from queries and keys, on a GPU."""

    params = (pruning_models.ATTENTIONS[::2],)


class GpuLoop(suite.GpuTimed):
    """Seconds of wall time, for cases that the GPU bounds."""

    params = (("sketch_rank 8x128x576 uniform",),)

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.named(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()
        torch.cuda.synchronize()


class CpuLoop(suite.CpuTimed):
    """Seconds on one thread, on a machine without a GPU."""

    params = (("sparse_vision_attn 1x196x80x77x768 fp32",),)

    def setup(self, *key: str) -> None:
        self.call = self.prepare(cases.named(*key))

    def time_100_calls(self, *_: str) -> None:
        for _ in range(100):
            self.call()


class PortableCpu(suite.Recorded):
    """The portable path, on a machine without a GPU."""

    params = (cases.RANKS + cases.SCORES[::2],)
    case, venue = staticmethod(cases.named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_damped_wall_ratio = tracks.damped_wall_ratio


class CpuPacking(PortableCpu):
    """Packing, on a machine without a GPU."""

    params = (cases.PACKINGS,)
    track_share_of_padded_bytes = _share_of_padded_bytes


class CpuStep(suite.Recorded):
    """A whole pruning pass, on a machine without a GPU."""

    params = (cases.STEPS,)
    case, venue = staticmethod(cases.named), measuring.PORTABLE

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error


class Simulated(suite.Recorded):
    """The kernels themselves, in Triton's interpreter or the CUDA emulator."""

    params = (cases.SIMULATED + pruning_models.SIMULATED,)
    case, venue = staticmethod(cases.named), measuring.SIMULATORS

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error


class SimulatedPacking(suite.Recorded):
    """The packing kernel in the CUDA emulator."""

    params = (("pack_varlen_batch 48x12x1x30 fp32",),)
    case, venue = cases.Packing, measuring.SIMULATORS

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error


class Sm90(suite.Recorded):
    """The kernels as compiled for an H100, which needs no GPU."""

    params = (
        (
            cases.RANKS[0],
            cases.PACKINGS[0],
            *cases.SCORES[:2],
            *cases.STEPS,
            pruning_models.BUDGETS[0],
            pruning_models.ATTENTIONS[0],
        ),
    )
    case, venue = staticmethod(cases.named), measuring.SM_90

    def setup(self, cache: suite.Cache, *key: str) -> None:
        self.record = self.look_up(cache, key)

    track_spills = tracks.spills
