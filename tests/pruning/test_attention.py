import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.cases import pruning_truth
from fastkern.pruning import rater_attention


def make(device, batch=2, heads=4, key_heads=2, texts=7, keys=40, width=16, dtype=torch.float32):
    query = torch.randn(batch, texts, heads, width, device=device, dtype=dtype).transpose(1, 2)
    key = torch.randn(batch, keys, key_heads, width, device=device, dtype=dtype).transpose(1, 2)
    return query, key, torch.rand(batch, texts, device=device) < 0.7


def mingled(query, key):
    """Text and visual tokens in any order, with some of the keys padding."""
    (batch, _, keys, _), texts = key.shape, query.shape[2]
    order = torch.rand(batch, keys, device=key.device).argsort()
    return order[:, :texts], order[:, texts:], torch.rand(batch, keys, device=key.device) < 0.8


def check(query, key, raters, causal=True, scale=None):
    query_positions, visual_positions, key_mask = where = mingled(query, key)
    found = rater_attention(query, key, raters, *where, causal=causal, scale=scale)
    is_later = torch.arange(key.shape[2], device=key.device) > query_positions[..., None]
    is_seen = key_mask[:, None] & ~(is_later & causal) & raters[..., None]
    wanted = pruning_truth.text_attention(query, key, is_seen, scale)
    assert found.dtype == torch.float32
    wanted = wanted.take_along_dim(visual_positions[:, None], 2)
    assert_close(found.double(), wanted, rtol=5e-5, atol=0)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({}, {}),
        ({"key_heads": 1, "width": 72, "dtype": torch.bfloat16}, {"causal": False}),
        ({"key_heads": 4, "width": 3, "dtype": torch.float16}, {"scale": -2.0}),
        ({"batch": 1, "heads": 2, "texts": 80, "keys": 150, "width": 40}, {}),
        ({"batch": 1, "heads": 1, "key_heads": 1, "keys": 1400}, {}),
        ({"batch": 1, "heads": 4, "texts": 130, "keys": 400, "dtype": torch.float16}, {}),
    ],
    ids=["plain", "one key head", "narrow", "tiles of raters", "split keys", "tiles in turn"],
)
def test_matches_the_whole_matrix(backend_device, sizes, options):
    check(*make(backend_device, **sizes), **options)


@pytest.mark.slow
def test_more_keys_than_the_shortest_splits_hold(backend_device):
    check(*make(backend_device, batch=1, heads=1, key_heads=1, keys=8300))


def test_the_defaults_are_those_of_a_causal_layer(backend_device):
    query, key, raters = make(backend_device, texts=16, keys=16)
    values = torch.eye(16, device=backend_device).expand_as(key).contiguous()
    layer = F.scaled_dot_product_attention(query, key, values, is_causal=True, enable_gqa=True)
    found = rater_attention(query[:, :, -5:], key, raters[:, -5:])
    assert_close(found, (layer.mean(1) * raters[..., None])[:, -5:])


def test_padding_changes_no_bit(backend_device):
    query, key, raters = make(backend_device, batch=1, heads=2, keys=150, dtype=torch.bfloat16)
    index = torch.arange(150, device=backend_device)[None]
    alone = rater_attention(query, key, raters, visual_positions=index[:, :140])
    padded = (F.pad(each, (0, 0, 37, 0), value=torch.nan) for each in (query, key))
    found = rater_attention(
        *padded,
        F.pad(raters, (37, 0)),
        # On the right, because the interpreter's product rounds differently in each column.
        visual_positions=F.pad(index[:, :140] + 37, (0, 3), value=-1),
        key_mask=F.pad(index >= 0, (37, 0)),
    )
    assert torch.equal(found, F.pad(alone, (0, 3, 37, 0)))


def test_large_logits_nan_and_raters_that_see_nothing(backend_device):
    query, key, raters = make(backend_device, batch=3, texts=2)
    key_mask = torch.ones(3, 40, dtype=torch.bool, device=backend_device)
    query[0], query[1, 0, 0, 0], key_mask[2] = 50 * query[0], torch.nan, False
    found = rater_attention(query, key, raters | True, key_mask=key_mask, causal=False)
    assert_close(found[0].sum(1), found.new_ones(2), rtol=1e-4, atol=0)
    assert found[1].isnan().sum(1).tolist() == [40, 0]
    assert not found[2].any()


def test_a_position_past_the_keys(backend_device, request):
    query, key, raters = make(backend_device, batch=1)
    positions = torch.tensor([[3, 2**32 + 3]], device=backend_device)
    if "portable" in request.node.name:
        with pytest.raises(IndexError, match="visual_positions must be below 40, got 4294967299"):
            rater_attention(query, key, raters, visual_positions=positions)
    else:
        found = rater_attention(query, key, raters, visual_positions=positions)
        assert torch.equal(found.isnan(), raters[..., None] & (positions > 3))


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"texts": 0}, {"keys": 0}], ids=str)
def test_empty_input(device, sizes):
    query, key, raters = make(device, **sizes)
    assert rater_attention(query, key, raters, causal=False).shape == (*raters.shape, key.shape[2])


def test_gradients(device):
    query, key, raters = make(device)
    inputs, weights = (query.requires_grad_(), key.requires_grad_()), torch.randn(2, 7, 40)
    found = rater_attention(query, key, raters, causal=False)
    wanted = pruning_truth.text_attention(query, key, raters[..., None])
    assert_close(*(torch.autograd.grad(y, inputs, weights.to(y)) for y in (found, wanted)))


def test_autocast_joins_two_dtypes(device):
    query, key, raters = make(device)
    wanted = rater_attention(query.bfloat16(), key.bfloat16(), raters)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(rater_attention(query, key.bfloat16(), raters), wanted)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("sizes", [(8, 32, 32, 64, 640, 128), (1, 28, 4, 200, 16200, 128)], ids=str)
def test_real_sizes_store_no_head(sizes, dtype):
    query, key, raters = make("cuda", *sizes, dtype)
    check(query, key, raters)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = rater_attention(query, key, raters)
    assert torch.cuda.max_memory_allocated() - before < 2 * found.nbytes


def test_bad_input(device):
    query, key, raters = make(device)
    good = {"query": query, "key": key, "raters": raters}
    for name, value, error in [
        ("query", query[0], ValueError),
        ("query", query.double(), TypeError),
        ("query", query[:, :0], ValueError),
        ("key", None, TypeError),
        ("key", key.half(), TypeError),
        ("key", key[..., 1:], ValueError),
        ("key", key[:, :, :6], ValueError),
        ("key", query[:, :3], ValueError),
        ("key", key.to("meta"), ValueError),
        ("raters", None, TypeError),
        ("raters", raters[:, 1:], ValueError),
        ("query_positions", raters.long()[:, 1:], ValueError),
        ("visual_positions", raters, TypeError),
        ("visual_positions", [1, 2], TypeError),
        ("key_mask", raters, ValueError),
        ("scale", "half", TypeError),
    ]:
        with pytest.raises(error, match=f"^{name} must"):
            rater_attention(**good | {name: value})
