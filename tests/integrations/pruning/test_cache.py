"""What `generate` and its users do to a cache, done to a pruned one."""

import copy

import pytest
import torch

from tests.integrations.pruning.support import (
    CACHE,
    KEEP,
    KINDS,
    MIXED,
    ONE_IMAGE,
    TWO_IMAGES,
    assert_close,
    cache_of,
    generate,
    make_inputs,
    make_model,
    noise,
    transformers,
    words,
)

enable_token_pruning = pytest.importorskip(
    "fastkern.integrations.transformers"
).enable_token_pruning


def converse(model, *turns, cache=None):
    """Feeds each batch of prompts after the last. Returns the last logits, cache and mask."""
    mask = torch.zeros(len(turns[0]), 0, dtype=torch.long)
    for prompts in turns:
        inputs = make_inputs(model, prompts)
        mask = torch.cat([mask, inputs["attention_mask"]], dim=1)
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -inputs["input_ids"].shape[1] :]
        output = model(**inputs | {"attention_mask": mask, "position_ids": positions, CACHE: cache})
        cache = cache_of(output)
    return output.logits[:, -1], cache, mask


def next_logits(model, cache, mask):
    token, positions = torch.full((len(mask), 1), 9), mask.sum(1, keepdim=True)
    mask = torch.cat([mask, torch.ones_like(token)], dim=1)
    return model(token, attention_mask=mask, position_ids=positions, **{CACHE: cache}).logits[:, 0]


@pytest.fixture
def model():
    model = make_model("llava")
    enable_token_pruning(model, KEEP, attention_weight=0.5)
    return model


def test_later_layers_hold_fewer_tokens(model):
    cache = cache_of(generate(model, make_inputs(model, [ONE_IMAGE]), 3))
    assert [layer.keys.shape[2] for layer in cache.layers] == [29, 23, 23, 18]


@pytest.mark.parametrize("kind", KINDS)
def test_beams_in_a_batch_score_what_each_sequence_scores_alone(kind, device):
    model = make_model(kind, device=device)
    enable_token_pruning(model, KEEP)
    options = {"num_beams": 3, "num_return_sequences": 2, "output_scores": True}
    # One image each: transformers 5.17 deals several images of a LLaVA prompt to the wrong beams.
    prompts = [ONE_IMAGE, [noise(32, 32), words(4)]]
    batch = generate(model, make_inputs(model, prompts), **options)
    for item, prompt in enumerate(prompts):
        inputs, row = make_inputs(model, [prompt]), 2 * item + 1
        tokens, start = batch.sequences[row, -4:], inputs["input_ids"].shape[1]
        forced = generate(model, inputs, prefix_allowed_tokens_fn=force(tokens, start))
        scores = torch.cat(forced.logits).log_softmax(1).gather(1, tokens[:, None])
        assert_close(batch.sequences_scores[row], scores.mean())


def force(tokens, start):
    return lambda _, ids: [int(tokens[len(ids) - start])]


@pytest.mark.parametrize(
    ("method", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([2, 0, 1]), [2, 0, 1]),
        ("batch_select_indices", torch.tensor([2, 0]), [2, 0]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1, 2, 2]),
    ],
)
def test_the_mask_follows_the_rows(model, method, argument, rows):
    _, cache, mask = converse(model, MIXED)
    expected = next_logits(model, copy.deepcopy(cache), mask)
    getattr(cache, method)(argument)
    assert_close(next_logits(model, cache, mask[rows]), expected[rows])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_turn_of_a_padded_conversation_equals_the_item_alone(attention):
    model = make_model("llava", attention)
    enable_token_pruning(model, KEEP)
    turns = [
        [[words(3)], [words(5)]],
        [ONE_IMAGE, TWO_IMAGES],
        [[words(2)], [words(4)]],
        [[noise(20, 20), words(3)], [words(2, 1)]],
    ]
    logits, cache, mask = converse(model, *turns)
    following = next_logits(model, cache, mask)
    for item in range(2):
        alone, cache, mask = converse(model, *([turn[item]] for turn in turns))
        assert_close(logits[item], alone[0])
        assert_close(following[item], next_logits(model, cache, mask)[0])


def test_a_cached_system_prompt_changes_nothing(model):
    whole, whole_cache, mask = converse(model, [[words(6), *ONE_IMAGE]])
    logits, cache, _ = converse(model, [[words(6)]], [ONE_IMAGE])
    assert_close(logits, whole)
    assert_close(next_logits(model, cache, mask), next_logits(model, whole_cache, mask))


def test_generate_continues_its_cache(model):
    inputs = make_inputs(model, MIXED)
    whole, first = generate(model, inputs, 5), generate(model, inputs, 2)
    inputs = {"input_ids": first.sequences, "attention_mask": (first.sequences != 0).long()}
    rest = generate(model, inputs, 3, **{CACHE: cache_of(first)})
    assert_close(torch.stack(rest.logits), torch.stack(whole.logits[2:]))


def test_a_cache_without_a_config(model):
    _, cache, mask = converse(model, MIXED, cache=transformers.DynamicCache())
    assert_close(next_logits(model, cache, mask), next_logits(model, *converse(model, MIXED)[1:]))


def test_an_emptied_cache_serves_another_prompt(model):
    _, cache, _ = converse(model, MIXED)
    cache.crop(-1000)
    _, cache, mask = converse(model, [[words(4)]] * 3, cache=cache)
    expected = next_logits(model, *converse(model, [[words(4)]] * 3)[1:])
    assert_close(next_logits(model, cache, mask), expected)


def test_cropping_reaches_back_to_the_image_and_no_further(model):
    logits, cache, mask = converse(model, [[*ONE_IMAGE, [9]], [*TWO_IMAGES, [9]]])
    cache.crop(-1)
    assert_close(next_logits(model, cache, mask[:, :-1]), logits)
    cache.crop(-6)
    assert next_logits(model, cache, mask[:, :-6]).isfinite().all()
    cache.crop(-2)
    with pytest.raises(ValueError, match=r"cropped to 36 tokens, but .* its first 37"):
        next_logits(model, cache, mask[:, :-7])


def test_a_cache_of_another_schedule_is_refused(model):
    _, cache, mask = converse(model, MIXED)
    enable_token_pruning(model, {1: 0.5})
    with pytest.raises(ValueError, match=r"pruned after layers \[0, 2\], but .* after \[1\]"):
        next_logits(model, cache, mask)
    assert cache.get_seq_length() == mask.shape[1]


def test_a_cache_rebuilt_from_its_tensors_is_refused(model):
    _, cache, mask = converse(model, MIXED)
    with pytest.raises(ValueError, match="layer 1 must hold 42 tokens, got 29"):
        next_logits(model, transformers.DynamicCache([*cache]), mask)


def test_other_caches_are_refused(model):
    inputs = make_inputs(model, [ONE_IMAGE])
    with pytest.raises(TypeError, match="needs a DynamicCache, got StaticCache"):
        generate(model, inputs, cache_implementation="static")
    sliding = transformers.DynamicCache(config=transformers.MistralConfig(sliding_window=8))
    with pytest.raises(TypeError, match="got DynamicSlidingWindowLayer"):
        model(**inputs, **{CACHE: sliding})
    offloaded = transformers.DynamicCache()
    offloaded.offloading = True
    with pytest.raises(ValueError, match="got an offloaded one"):
        model(**inputs, **{CACHE: offloaded})


def test_llavas_prompt_and_depth_leave_less_than_half_the_cache():
    model = make_model("llava", num_hidden_layers=32)
    inputs = make_inputs(model, [[*[noise(16, 16)] * 36, words(28)]])
    assert inputs["input_ids"].shape == (1, 576 + 64)
    enable_token_pruning(model, {2: 0.5, 6: 0.35, 15: 0.2})
    lengths = [layer.keys.shape[2] for layer in cache_of(model(**inputs)).layers]
    assert lengths == [640] * 3 + [352] * 4 + [266] * 9 + [179] * 16
