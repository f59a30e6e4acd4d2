"""The kernels as machine code. None of this needs a GPU."""

import itertools
import re

import pytest
import torch

from fastkern.mamba3 import Mamba3Mixer, ops
from fastkern.mamba3.layer import Layer
from fastkern.mamba3.planning.arguments import Config
from fastkern.mamba3.planning.backward import tiling
from tests.machine_code import GPUS, check_plan, checked_ptx, planned, require_compilers
from tests.mamba3.support import slow

KINDS = {
    "bf16 SISO": (torch.bfloat16, False),
    "bf16 MIMO": (torch.bfloat16, True),
    "fp16 MIMO": (torch.float16, True),
    "fp32 SISO": (torch.float32, False),
}


def prefill_inputs(mixer):
    projected = mixer.B_norm.weight.new_empty(1, 1, mixer.sizes.width)
    return *mixer._layer(), projected, None, *[None] * 4


def scans(mixer, gpu):
    launches = planned(ops.PREFILL, gpu, *prefill_inputs(mixer))
    found = [launch for launch in launches if "STAGES" in launch.constants]
    assert len(found) == 2
    return found


@pytest.mark.parametrize(
    ("arch", "kind"),
    [
        *(slow(arch, "bf16 SISO") for arch in (80, 86, 90, 100)),
        slow(120, "bf16 MIMO"),
        *(slow(arch, "fp16 MIMO") for arch in (80, 89, 90)),
        *(slow(arch, "fp32 SISO") for arch in (80, 90, 100)),
    ],
)
def test_the_usual_sizes(arch, kind):
    dtype, is_mimo = KINDS[kind]
    # With 12 heads, Hopper takes the general kernels too. test_hopper.py has its own.
    width = 384 if (arch, dtype) == (90, torch.bfloat16) else 256
    mixer, gpu = Mamba3Mixer(width, is_mimo=is_mimo, dtype=dtype), GPUS[arch]
    layer, (one, many) = mixer._layer(), (mixer.empty_cache(rows) for rows in (1, 128))
    projected = torch.empty(128, 1, mixer.sizes.width, dtype=dtype)
    weights = mixer.in_proj.weight, mixer.out_proj.weight
    check_plan(ops.PREFILL, gpu, *prefill_inputs(mixer))
    check_plan(ops.STEP, gpu, *layer, projected[:1, 0, :width], *weights, *one)
    check_plan(ops.STEP, gpu, *layer, projected, None, None, *many)


def backward_launches(mixer, gpu):
    inputs = prefill_inputs(mixer)
    upstream = [torch.empty(each.shape, dtype=each.dtype) for each in ops.PREFILL.expected(inputs)]
    return planned(ops.BACKWARD, gpu, *upstream, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "kind"), [(90, "bf16 SISO"), (86, "bf16 SISO"), (120, "bf16 MIMO")]
)
def test_the_backward_pass_at_the_usual_sizes(arch, kind):
    require_compilers()
    dtype, is_mimo = KINDS[kind]
    for launch in backward_launches(Mamba3Mixer(896, is_mimo=is_mimo, dtype=dtype), GPUS[arch]):
        assert not re.search(r"\s(atom|red)\.", checked_ptx(launch, GPUS[arch]))


@pytest.mark.parametrize("arch", [100, 103, 110, 120, 121])
def test_no_scan_is_pipelined_on_blackwell(arch):
    pytest.importorskip("triton")
    gpu = GPUS[100 if arch < 120 else 120]._replace(arch=arch)
    for headdim, d_state, rank, dtype in itertools.product(
        (1, 24, 64, 128),
        (4, 64, 128, 200, 256),
        (1, 4, 16),
        (torch.bfloat16, torch.float16, torch.float32),
    ):
        mixer = Mamba3Mixer(1, d_state, headdim, headdim, is_mimo=rank > 1, mimo_rank=rank)
        assert {scan.constants["STAGES"] for scan in scans(mixer.to(dtype), gpu)} == {1}
        tiles = tiling(gpu, Config.of(Layer(*mixer._layer())), dtype)
        assert {tiles.stages, tiles.scan_stages, tiles.part_stages} == {1}


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "is_pipelined"), [(90, True), (100, False)])
def test_one_stage_keeps_triton_from_pipelining(arch, is_pipelined):
    pytest.importorskip("triton")
    for scan in scans(Mamba3Mixer(384, dtype=torch.bfloat16), GPUS[arch]):
        assert ("cp.async" in checked_ptx(scan, GPUS[arch])) == is_pipelined
