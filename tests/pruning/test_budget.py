import itertools

import pytest
import torch

from benchmarks.cases import pruning_truth
from fastkern.pruning import prune_visual_tokens, rater_attention, step_reference
from tests.pruning.test_step import check, make


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 30},
        {"keep": 7, "merge": "mean", "center_fraction": 0.9},
        {"merge": "mean"},
        pytest.param({"keep": 1}, marks=pytest.mark.slow),
        pytest.param({"keep": 59, "recycle_fraction": 1}, marks=pytest.mark.slow),
        pytest.param({"keep": 20, "recycle_fraction": 0}, marks=pytest.mark.slow),
        pytest.param({"keep": 20, "center_fraction": 0}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_matches_the_literal_version(backend_device, options):
    check(*make(backend_device), **options)


def test_a_count_for_each_item(backend_device):
    visual, attention, raters = make(backend_device, batch=4, tokens=30)
    keep = [12, 0, 30, 5]
    found = prune_visual_tokens(visual, attention, raters, keep=keep)
    items = zip(visual, attention, raters, keep, strict=True)
    wanted = [pruning_truth.prune(*item, keep=count) for *item, count in items]
    assert (found.cu_seqlens.tolist(), found.cu_seqlens.dtype) == ([0, 12, 12, 42, 47], torch.int32)
    assert found.positions.tolist() == [position for item in wanted for position in item]
    tokens = torch.stack([token for item in wanted for token in item.values()])
    torch.testing.assert_close(found.tokens, tokens.to(visual))
    assert torch.equal(found.tokens[12:42], visual[2])


def test_a_short_item_ends_with_zeros(backend_device):
    visual, attention, raters = make(backend_device, batch=1, tokens=10)
    mask = torch.arange(10, device=backend_device)[None] >= 7
    visual[~mask] = torch.nan
    found = prune_visual_tokens(visual, attention, raters, mask, keep=5, merge="mean")
    assert found.positions.tolist() == [7, 8, 9, -1, -1]
    assert torch.equal(found.tokens, torch.cat([visual[mask], visual.new_zeros(2, 20)]))


def test_items_that_cannot_be_judged_keep_their_budget(backend_device):
    visual, attention, raters = make(backend_device, batch=3, tokens=20)
    attention[0], raters[1], visual[2] = torch.nan, False, torch.inf
    found = prune_visual_tokens(visual, attention, raters, keep=8).positions.view(3, 8)
    wanted = pruning_truth.prune(visual[0], torch.ones(1, 20), torch.tensor([True]), keep=8)
    assert found[0].tolist() == list(wanted)
    assert found[1, :5].tolist() == [0, 1, 2, 3, 4]
    assert torch.equal(found[2], attention[2, raters[2]].sum(0).topk(8).indices.sort().values)


def test_a_mean_does_not_overflow_where_the_sum_would(backend_device):
    visual, *others = make(backend_device, batch=1, tokens=20)
    visual = torch.full_like(visual, 60000, dtype=torch.float16)
    assert (prune_visual_tokens(visual, *others, keep=4, merge="mean").tokens == 60000).all()


@pytest.mark.parametrize(("batch", "tokens", "keep"), [(0, 5, 2), (0, 5, []), (2, 0, 0), (2, 5, 0)])
def test_nothing_comes_out(device, batch, tokens, keep):
    found = prune_visual_tokens(*make(device, batch, tokens), keep=keep)
    assert (found.tokens.shape, found.cu_seqlens.tolist()) == ((0, 20), [0] * (batch + 1))


def test_the_gradient_of_a_mean(device):
    visual, *others = make(device)
    found = prune_visual_tokens(visual.requires_grad_(), *others, keep=20, merge="mean")
    found.tokens.sum().backward()
    torch.testing.assert_close((visual * visual.grad).sum((0, 1)), found.tokens.sum(0))
    torch.testing.assert_close(visual.grad.sum(1), visual.new_full((2, 20), 20))


def test_no_item_recycles_more_than_the_plan_has_room_for():
    for fractions in itertools.product((0.1, 0.3, 0.5, 1.0), repeat=2):
        for tokens, keep in itertools.product(range(40), range(2, 40)):
            own, longer, with_more_kept = (
                step_reference.budget_counts(*sizes, *fractions)
                for sizes in ((tokens, keep), (tokens + 1, keep), (tokens, keep + 1))
            )
            assert longer.recycled >= own.recycled >= with_more_kept.recycled
            assert own.recycled >= own.centers
            assert tokens - own.dropped + own.centers == min(keep, tokens)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("keep", [288, [288, 0, 100]], ids=str)
def test_nothing_waits_and_a_graph_holds_the_step(keep):
    visual, _, raters = make("cuda", 3, 576, 64, 1024)
    query, key = (torch.randn(3, 8, n, 128, device="cuda").bfloat16() for n in (64, 640))
    positions = torch.arange(576, device="cuda").repeat(3, 1)

    def step():
        attention = rater_attention(query, key, raters, visual_positions=positions)
        return prune_visual_tokens(visual, attention, raters, positions > 9, keep, "mean")

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    visual.normal_(), query.normal_(), raters.logical_not_()
    graph.replay()
    assert all(map(torch.equal, captured, step()))
