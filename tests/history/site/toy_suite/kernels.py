"""Classes in the form of the harness' own."""

from benchmarks.harness import tracks


class Kernel:
    tolerance = "1 ULP"

    def __init__(self, *key):
        self.key = key


class _Recorded:
    param_names, version, venue, case = ("op", "size"), "1", "anywhere", Kernel


class Gpu(_Recorded):
    params = (("slow", "rough", "crash", "nan", "wrong", "gone", "meant", "fine"), ("1x8", "4x8"))

    track_within_tolerance = tracks.within_tolerance
    track_tolerance_used = tracks.tolerance_used
    track_error = tracks.error
    track_gpu_time = tracks.gpu_time
    track_wall_ratio = tracks.wall_ratio
    track_peak_memory = tracks.peak_memory


class PortableCpu(_Recorded):
    params = (("slow", "fine"), ("1x8",))

    track_tolerance_used = tracks.tolerance_used
    track_damped_wall_ratio = tracks.damped_wall_ratio


class Simulated(_Recorded):
    params = (("fine",), ("1x2",))

    track_tolerance_used = tracks.tolerance_used


class Sm90(_Recorded):
    params = (("slow", "fine"), ("1x8",))

    track_spills = tracks.spills
