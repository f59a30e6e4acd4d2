"""The kernels as machine code. None of this needs a GPU."""

import pytest
import torch

from fastkern.pruning import attention, ops, packing, step
from tests.machine_code import GPUS, check_launch, check_plan, every_gpu


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ops(gpu, dtype):
    tokens, order = torch.empty(2, 40, 768, dtype=dtype), torch.zeros(2, 40, dtype=torch.int64)
    check_plan(ops.MATRIX_RANK, gpu, tokens, 0.0, None)
    check_plan(ops.SPARSE_VISION_ATTN, gpu, tokens, tokens, order)
    check_plan(step.ASSIGN_TOKENS, gpu, tokens, tokens.mT, order[0, :2], 0.5, 0.5, 0.5, 5)
    check_plan(step.MERGE_TOKENS, gpu, tokens, order)


@pytest.mark.slow
@every_gpu
def test_masks_and_budgets(gpu):
    tokens, order = torch.empty(2, 40, 768).bfloat16(), torch.zeros(2, 40, dtype=torch.int64)
    rated, mask, offsets = torch.empty(2, 40, 40), order.bool(), order[0, :3].int()
    check_plan(ops.MASKED_RANK, gpu, rated, 0.0, mask, mask)
    for counts in ((order[0, :2], None, 0), (None, offsets, 9)):
        inputs = tokens, rated, mask, mask, *counts
        check_plan(step.ASSIGN_MASKED_TOKENS, gpu, *inputs, 0.5, 0.5, 0.5, 5)
    check_plan(step.KEPT_POSITIONS, gpu, order, offsets, 18)
    check_plan(step.MERGE_KEPT_TOKENS, gpu, tokens, order, order[0], order[1], True)


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize(
    ("dtype", "width"), [(torch.bfloat16, 128), (torch.float16, 64), (torch.float32, 128)]
)
def test_attention(gpu, dtype, width):
    heads, order = torch.empty(2, 4, 40, width, dtype=dtype), torch.zeros(2, 40, dtype=torch.int64)
    inputs = heads, heads, order.bool(), order, order, order.bool(), True, 0.1
    check_plan(attention.RATER_ATTENTION, gpu, *inputs)


@pytest.mark.slow
@every_gpu
@pytest.mark.parametrize(("unit", "capacity"), [(16, 16), (1, 1000)])
def test_packing(gpu, unit, capacity):
    check_launch(packing.kernel(unit, capacity).blueprint, gpu)


@pytest.mark.slow
@pytest.mark.parametrize("arch", [86, 89, 100, 120])
def test_the_largest_score_tiles_fit_other_gpus(arch):
    tokens, kept = torch.empty(2, 40, 768).bfloat16(), torch.zeros(2, 40, dtype=torch.int64)
    check_plan(ops.SPARSE_VISION_ATTN, GPUS[arch], tokens, tokens, kept)
