import random
import warnings

import pytest
import torch

from benchmarks.cases import pruning_truth
from fastkern.pruning import prune_visual_tokens, select_raters


def make(device, batch=2, tokens=60, texts=9, width=20):
    visual, text = (torch.randn(batch, n, width, device=device) for n in (tokens, texts))
    attention = torch.randn(batch, texts, tokens, device=device).softmax(2)
    return visual, attention, select_raters(visual, text)


def check(visual, attention, raters, **options):
    found = prune_visual_tokens(visual, attention, raters, **options)
    if attention.ndim == 4:
        attention = attention.double().mean(1)
    items = zip(visual, attention, raters, strict=True)
    wanted = [pruning_truth.prune(*item, **options) for item in items]
    assert (found.cu_seqlens.dtype, found.cu_seqlens[0]) == (torch.int32, 0)
    assert found.cu_seqlens.diff().tolist() == [len(item) for item in wanted]
    assert found.positions.tolist() == [position for item in wanted for position in item]
    tokens = torch.stack([token for item in wanted for token in item.values()])
    torch.testing.assert_close(found.tokens, tokens.to(visual))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"prune_fraction": 1, "recycle_fraction": 1, "center_fraction": 0.1, "neighbors": 1},
        {"prune_fraction": 0.3, "recycle_fraction": 0.2, "center_fraction": 0.01, "neighbors": 99},
        {"recycle_fraction": 0.05},
        pytest.param({"prune_fraction": 0}, marks=pytest.mark.slow),
        pytest.param({"recycle_fraction": 0}, marks=pytest.mark.slow),
        pytest.param({"center_fraction": 0}, marks=pytest.mark.slow),
        pytest.param({"center_fraction": 1}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_matches_the_literal_version(backend_device, options):
    check(*make(backend_device), **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_random_options(backend_device, seed):
    draw = random.Random(seed)
    options = {f"{name}_fraction": draw.random() for name in ("prune", "recycle", "center")}
    sizes = (draw.randint(1, limit) for limit in (2, 60, 20, 50))
    check(*make(backend_device, *sizes), **options, neighbors=draw.randint(1, 8))


@pytest.mark.slow
@pytest.mark.parametrize("size", [0.01, 100], ids=["distance decides", "density underflows"])
def test_tokens_of_any_size(backend_device, size):
    visual, *others = make(backend_device, batch=1, tokens=150)
    check(visual * size, *others, recycle_fraction=0.9)


def test_heads_halves_and_strides(backend_device):
    visual, _, raters = make(backend_device, tokens=30, width=1100)
    attention = torch.randn(2, 3, 9, 40, device=backend_device).softmax(3)[..., 5:35]
    check(visual.bfloat16().mT.contiguous().mT, attention.half(), raters.T.contiguous().T)


def test_ties_go_to_the_lower_position(backend_device):
    visual, attention, raters = make(backend_device, batch=1)
    visual = visual[:, torch.arange(60) % 7]
    visual[:, 33] = 0
    check(visual, attention.fill_(1 / 60), raters, neighbors=2, center_fraction=0.6)


def test_the_threshold_counts_raters_and_not_text(backend_device):
    attention = torch.zeros(1, 200, 4, device=backend_device)
    attention[0, 0, 0], attention[0, 1, 1], attention[0, 2] = 1, 2e-6, torch.nan
    raters = torch.arange(200, device=backend_device)[None] < 2
    check(make(backend_device, 1, 4)[0], attention, raters, prune_fraction=1, recycle_fraction=0)


def test_items_that_cannot_be_judged_stay_whole(backend_device):
    visual, attention, raters = make(backend_device, batch=4, tokens=20)
    attention[0, :, 3], raters[1], visual[2] = torch.nan, False, torch.inf
    tokens, offsets, _ = prune_visual_tokens(visual, attention, raters)
    assert offsets[:4].tolist() == [0, 20, 40, 60]
    assert torch.equal(tokens[:60], visual[:3].flatten(0, 1))
    assert offsets[4] == 60 + len(pruning_truth.prune(visual[3], attention[3], raters[3])) < 80


@pytest.mark.parametrize(("batch", "tokens"), [(0, 5), (2, 0), (2, 1)])
def test_nothing_to_prune(device, batch, tokens):
    found = prune_visual_tokens(*make(device, batch, tokens))
    assert found.tokens.shape == (batch * tokens, 20)
    assert found.cu_seqlens.diff().tolist() == [tokens] * batch


def test_gradients_reach_kept_and_recycled_tokens(device):
    visual, *others = make(device)
    found = prune_visual_tokens(visual.requires_grad_(), *others)
    found.tokens.sum().backward()
    torch.testing.assert_close((visual * visual.grad).sum((0, 1)), found.tokens.sum(0))
    assert visual.grad.unique().tolist() == [0, 1]


def test_raters(device):
    visual, text = (torch.randn(3, n, 64, device=device).bfloat16() for n in (50, 11))
    assert torch.equal(select_raters(visual, text), pruning_truth.raters(visual, text))
    text[0], text[1, 2, 3] = text[0, 0].clone(), torch.nan
    assert select_raters(visual, text)[:2].all()


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("size", [(8, 576, 77, 1024), (1, 2880, 300, 256)])
def test_real_sizes_wait_once(size):
    inputs = make("cuda", *size)
    check(*inputs)
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        prune_visual_tokens(*inputs)
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 1


def test_bad_input(device):
    good = dict(zip(("visual", "attention", "raters"), make(device), strict=True))
    for name, value, error in [
        ("visual", good["visual"][0], ValueError),
        ("attention", good["attention"][..., 1:], ValueError),
        ("attention", good["attention"].to("meta"), ValueError),
        ("raters", good["raters"].long(), TypeError),
        ("raters", good["raters"][:, 1:], ValueError),
        ("prune_fraction", 1.5, ValueError),
        ("recycle_fraction", torch.nan, ValueError),
        ("center_fraction", "half", TypeError),
        ("neighbors", 0, ValueError),
        ("visual_mask", good["raters"], ValueError),
        ("visual_mask", good["visual"][..., 0], TypeError),
        ("visual_mask", [True] * 60, TypeError),
        ("keep", 61, ValueError),
        ("keep", -1, ValueError),
        ("keep", 0.5, TypeError),
        ("keep", torch.tensor([3, 4]), TypeError),
        ("keep", [3], ValueError),
        ("merge", "max", ValueError),
    ]:
        with pytest.raises(error, match=f"^{name} must"):
            prune_visual_tokens(**good | {name: value})
    with pytest.raises(ValueError, match="text must have at least one token"):
        select_raters(good["visual"], good["visual"][:, :0])
    with pytest.raises(ValueError, match=r"keep\[1\] must be at most 60, got 61"):
        prune_visual_tokens(**good, keep=[3, 61])
    for name in ("visual_mask", "text_mask"):
        with pytest.raises(ValueError, match=rf"{name} must have shape \(batch=2, tokens=60\)"):
            select_raters(good["visual"], good["visual"], **{name: good["raters"]})
