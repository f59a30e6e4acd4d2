"""The kernels as machine code. None of this needs a GPU."""

import pytest
import torch

from fastkern.mamba3 import Mamba3Mixer, ops
from tests.machine_code import check_plan, every_gpu


@every_gpu
@pytest.mark.parametrize(
    ("dtype", "is_mimo"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)]
)
def test_the_usual_sizes(gpu, dtype, is_mimo):
    mixer = Mamba3Mixer(256, is_mimo=is_mimo, dtype=dtype)
    layer, (one, many) = mixer._layer(), (mixer.empty_cache(rows) for rows in (1, 128))
    projected = torch.empty(128, 1, mixer.sizes.width, dtype=dtype)
    weights = mixer.in_proj.weight, mixer.out_proj.weight
    check_plan(ops.PREFILL, gpu, *layer, projected[:1], None, *[None] * 4, *one)
    check_plan(ops.STEP, gpu, *layer, projected[:1, 0, :256], *weights, *one)
    check_plan(ops.STEP, gpu, *layer, projected, None, None, *many)
