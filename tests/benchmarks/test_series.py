"""What keys and what produces users' stored history."""

import hashlib
import json
from pathlib import Path

import pytest

from benchmarks.harness import suite

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"

OPS = ["silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_quick", "silu_and_mul_quant"]
DTYPES = ["fp16", "bf16", "fp32"]
TRACKS = ["track_error", "track_within_tolerance"]
CPU_TRACKS = [*TRACKS, "track_damped_wall_ratio"]
GPU_TRACKS = [*TRACKS, "track_gpu_time", "track_peak_memory"]
GPU_TRACKS += ["track_wall_ratio", "track_wall_ratio_with_out"]
LAYOUT_CASES = json.loads(Path(__file__).with_name("layout_cases.json").read_text())
# Add to this, but never rename or remove: stored results would no longer show.
RELEASED = {
    "activation.Gpu": (GPU_TRACKS, [OPS, DTYPES, ["1x4096", "256x3420", "256x8192", "1024x16384"]]),
    "activation.GpuLoop": (["time_100_calls"], [OPS[:2], ["bf16"], ["1024x16384"]]),
    "activation.PortableCpu": (CPU_TRACKS, [OPS, DTYPES, ["1x4096", "4x1026"]]),
    "layout.Gpu": (GPU_TRACKS, [LAYOUT_CASES["Gpu"], ["bf16"]]),
    "layout.GpuLoop": (["time_100_calls"], [LAYOUT_CASES["GpuLoop"], ["bf16"]]),
    "layout.PortableCpu": (CPU_TRACKS, [LAYOUT_CASES["PortableCpu"], ["bf16"]]),
}
NAMED_CASES = json.loads(Path(__file__).with_name("named_cases.json").read_text())
RELEASED |= {name: (each["tracks"], [each["cases"]]) for name, each in NAMED_CASES.items()}

MEASURING = [f"{family}.py" for family in ("activation", "layout", "codec", "pruning", "mamba3")]
MEASURING += [f"{family}_truth.py" for family in ("codec", "pruning", "mamba3")]
MEASURING += [f"harness/{name}.py" for name in ("errors", "memory", "recording", "suite", "timers")]
REVIEWED = ("1", "a845e9f599dc")


def test_released_series_keep_their_names():
    discovery = pytest.importorskip("asv_runner.discovery")
    found = {each.name: each for each in discovery.disc_benchmarks(str(BENCHMARKS))}
    for prefix, (methods, axes) in RELEASED.items():
        for method in methods:
            benchmark = found.pop(f"{prefix}.{method}")
            assert benchmark.version == suite.VERSION
            for released, offered in zip(axes, benchmark.params, strict=True):
                assert {repr(value) for value in released} <= set(offered)
    assert not found, "list new benchmarks in RELEASED"


def test_changes_to_the_method_are_reviewed():
    lines = [
        line.strip() for name in MEASURING for line in (BENCHMARKS / name).read_text().splitlines()
    ]
    code = "\n".join(line for line in lines if line and not line.startswith("#"))
    assert (suite.VERSION, hashlib.sha256(code.encode()).hexdigest()[:12]) == REVIEWED, (
        "asv cannot see edits to this code. If old and new values are no longer comparable, "
        "raise suite.VERSION. Either way, update REVIEWED."
    )
