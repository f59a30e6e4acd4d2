"""The kernels that take over where an item has thousands of visual or text tokens."""

import pytest
import torch

from benchmarks.cases import pruning_truth
from benchmarks.simulators import machine_code
from fastkern.pruning import ops, prune_visual_tokens, step, step_reference
from fastkern.runtime import program
from tests.backends import interpreter
from tests.pruning.test_step import make

EVERYTHING_RECYCLED = {"prune_fraction": 1, "recycle_fraction": 1, "center_fraction": 0.2}


def assert_equals_the_portable_path(found, inputs, **options):
    wanted = prune_visual_tokens(*(each.cpu() for each in inputs), **options)
    assert torch.equal(found.positions.cpu(), wanted.positions)
    torch.testing.assert_close(found.tokens.cpu(), wanted.tokens, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, [40, 90, 25]], ids=str)
@pytest.mark.parametrize("backend", ["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_ties_padding_and_inf_over_many_blocks(backend, keep):
    visual, attention, raters = make("cuda" if backend == "cuda" else "cpu", 3, 300, width=37)
    visual[0], visual[2, :200] = visual[0, torch.arange(300) % 100], torch.inf
    mask = torch.ones_like(visual[..., 0], dtype=torch.bool)
    mask[1, ::2] = False
    inputs = visual.bfloat16().mT.contiguous().mT, attention, raters, mask
    options = {"keep": keep, "merge": "mean", **EVERYTHING_RECYCLED}
    if backend == "cuda":
        found = prune_visual_tokens(*inputs, **options)
    else:
        with interpreter().every_op() as launched:
            found = prune_visual_tokens(*inputs, **options)
        assert {"tiled_gram.cu", "cluster_phase.cu"} <= {launch.name for launch in launched}
    assert_equals_the_portable_path(found, inputs, **options)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(150, 140), (140, 150)])
def test_the_rank_of_any_number_of_raters(backend_device, shape):
    counts = [0, 25, 129, shape[0] - 5]
    A = pruning_truth.matrices("geometric", 4, *shape).to(backend_device)
    raters = torch.stack([torch.randperm(shape[0], device=A.device) < n for n in counts])
    found = ops.matrix_rank(A * raters[..., None], None, raters)
    assert found.tolist() == [-1, *(pruning_truth.rank(A[i, raters[i]]) for i in (1, 2, 3))]


@pytest.mark.slow
def test_sums_of_many_tokens(backend_device):
    visual = torch.randn(1, 1030, 6, device=backend_device)
    targets = torch.randint(-1, 90, (1, 1030), device=backend_device) * 11
    targets = targets.clamp(min=-1)
    wanted = step_reference.merge_tokens(visual.cpu(), targets.cpu())
    assert torch.equal(step.MERGE_TOKENS(visual, targets).cpu(), wanted)


def launched(batch, tokens, texts):
    pytest.importorskip("triton")
    names = []
    with machine_code.launches.intercept(lambda call: plan_only(call, names)):
        attention = torch.empty(batch, texts, tokens)
        prune_visual_tokens(torch.empty(batch, tokens, 8), attention, attention[..., 0] == 0)
    return names


def plan_only(call, names):
    names += [launch.name for launch in call.plan(machine_code.H100).launches]
    call.fresh[0].zero_()


def test_small_images_and_large_batches_stay_in_one_block_and_videos_take_few_launches():
    assert "cluster_phase.cu" in launched(8, 576, 77)
    assert (
        launched(64, 576, 77)
        == launched(8, 196, 77)
        == [
            *("gram.cu", "rank.cu", "sum_kernel", "order_kernel"),
            *("recycled_gram.cu", "cluster.cu", "merge_kernel"),
        ]
    )
    video = launched(1, 6000, 130)
    assert video == launched(1, 8000, 1000)
    assert {"listed_reflect.cu", "tiled_gram.cu", "cluster_phase.cu", "group.cu"} <= set(video)


@pytest.mark.parametrize("keep", [None, 40])
def test_the_truth_for_many_tokens_is_the_literal_one(keep):
    visual, attention, raters = (each[0] for each in make("cpu", tokens=120))
    wanted = pruning_truth.prune(visual, attention, raters, keep=keep)
    tokens, positions = pruning_truth.prune_many(visual, attention[raters], keep)
    assert positions.tolist() == list(wanted)
    torch.testing.assert_close(tokens, torch.stack(list(wanted.values())))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize(("count", "keep"), [(25, None), (700, None), (25, 8000)])
def test_a_video(count, keep):
    visual = torch.randn(1, 16000, 4096, device="cuda").bfloat16()
    attention = torch.randn(1, 2000, 16000, device="cuda").softmax(2)
    raters = torch.randperm(2000, device="cuda")[None] < count
    tokens, positions = pruning_truth.prune_many(visual[0], attention[raters], keep)
    for _ in range(3):
        found = prune_visual_tokens(visual, attention, raters, keep=keep)
        assert torch.equal(found.positions, positions)
        torch.testing.assert_close(found.tokens, tokens.bfloat16(), rtol=2**-7, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("shape", [(1, 1030, 1100), (5, 576, 300), (300, 140, 150)])
def test_blocks_that_wait_for_each_other_find_the_rank_of_separate_launches(shape):
    A = pruning_truth.matrices("geometric", *shape).cuda()
    wanted, raters = ops.matrix_rank(A, None), torch.ones_like(A[..., 0], dtype=torch.bool)
    assert all(torch.equal(ops.matrix_rank(A, None, raters), wanted) for _ in range(20))


@pytest.mark.gpu
@pytest.mark.parametrize(("multiprocessors", "batch"), [(1, 2), (10**6, 40)])
def test_the_rank_needs_no_more_than_one_running_block(monkeypatch, multiprocessors, batch):
    """With one block for each item, and with many times more than the GPU holds at once."""
    gpu = program.describe_gpu(0)._replace(multiprocessors=multiprocessors)
    monkeypatch.setattr(program, "describe_gpu", lambda index: gpu)
    A = pruning_truth.matrices("low-rank", batch, 171, 173).cuda()
    raters = torch.ones_like(A[..., 0], dtype=torch.bool)
    assert torch.equal(ops.matrix_rank(A, None, raters), pruning_truth.rank(A))
