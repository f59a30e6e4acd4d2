"""A pruned model against the stock one, and against pruning written out plainly."""

import copy
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

from tests.integrations.pruning.plain import plain_pruning
from tests.integrations.pruning.support import (
    IMAGE,
    KEEP,
    KINDS,
    MIXED,
    NO_IMAGE,
    ONE_IMAGE,
    PAD,
    TWO_IMAGES,
    VIDEO,
    VISION_START,
    assert_close,
    generate,
    make_inputs,
    make_model,
    words,
)

integration = pytest.importorskip("fastkern.integrations.transformers")
enable_token_pruning = integration.enable_token_pruning

TOP_K = {"attention_weight": 1, "recycle_fraction": 0}
CLUSTERS = {
    "attention_weight": 0.3,
    "recycle_fraction": 0.5,
    "center_fraction": 0.5,
    "merge": "mean",
}


def indices(pruning, item):
    kept = {layer: masks[item] for layer, masks in pruning.kept.items() if len(masks[item])}
    return {layer: mask.nonzero()[:, 0].tolist() for layer, mask in kept.items()}


def check_prefill(model, prompts, keep, options, side="left", **arguments):
    expected = [plain_pruning(model, make_inputs(model, [p]), keep, **options) for p in prompts]
    inputs = make_inputs(model, prompts, side)
    with enable_token_pruning(model, keep, **options) as pruning:
        logits = model(**inputs, **arguments).logits
    for item, (ids, (text_logits, kept)) in enumerate(
        zip(inputs["input_ids"], expected, strict=True)
    ):
        assert indices(pruning, item) == kept
        assert_close(logits[item, (ids != IMAGE) & (ids != PAD)], text_logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_generation_of_a_mixed_batch_equals_each_item_pruned_plainly(kind, attention, device):
    model = make_model(kind, attention, device)
    with enable_token_pruning(model, KEEP, **CLUSTERS) as pruning:
        output = generate(model, make_inputs(model, MIXED))
    for item, prompt in enumerate(MIXED):
        inputs = make_inputs(model, [[*prompt, output.sequences[item, -4:-1].tolist()]])
        length = inputs["input_ids"].shape[1] - 3
        logits, kept = plain_pruning(model, inputs, KEEP, length, **CLUSTERS)
        assert indices(pruning, item) == kept
        assert_close(torch.stack(output.logits)[:, item], logits[-4:])


@pytest.mark.parametrize("kind", KINDS)
def test_an_unpadded_prompt_equals_top_k_of_the_full_attention(kind, device):
    check_prefill(make_model(kind, device=device), [TWO_IMAGES], KEEP, TOP_K)


@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_without_a_cache(kind, side, device):
    check_prefill(make_model(kind, device=device), MIXED, KEEP, TOP_K, side, use_cache=False)


@pytest.mark.parametrize("keep", [{0: "rank", 1: "rank"}, {0: 0.8, 2: "rank"}, {1: 0.0}])
def test_rank_based_counts_and_dropping_all(keep, device):
    options = CLUSTERS | {"merge": "sum", "prune_fraction": 0.4}
    check_prefill(make_model("llava_next", device=device), MIXED, keep, options)


@pytest.mark.parametrize("keep", [KEEP, {1: "rank"}])
def test_scores_without_attention(keep, device):
    check_prefill(make_model("llava", device=device), MIXED, keep, TOP_K | {"attention_weight": 0})


@pytest.mark.parametrize("layers", [2, 3, 28, 32, 80])
@pytest.mark.parametrize("average", [0.5, 0.9, 1])
def test_a_single_share_is_the_average_over_the_layers(layers, average):
    keep = integration.pruning.schedule.as_schedule(average, layers)
    shares = [min([1, *(keep[step] for step in keep if step < i)]) for i in range(layers)]
    assert sum(shares) / layers == pytest.approx(average)
    assert integration.pruning.schedule.as_schedule(keep, layers) == keep


def test_a_llava_on_qwen2():
    check_prefill(make_model("llava", model_type="qwen2"), MIXED, KEEP, TOP_K)


def test_video():
    model = make_model("qwen2_5_vl")
    ids = torch.tensor([[*words(2), VISION_START, *[VIDEO] * 18, *words(6)]])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": 2 * (ids == VIDEO).int(),
        "pixel_values_videos": torch.randn(72, 96),
        "video_grid_thw": torch.tensor([[3, 4, 6]]),
    }
    logits, kept = plain_pruning(model, inputs, KEEP, **TOP_K)
    pruning = enable_token_pruning(model, KEEP, **TOP_K)
    assert_close(model(**inputs).logits[ids != VIDEO], logits)
    assert indices(pruning, 0) == kept


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", KINDS)
def test_keeping_everything_equals_stock(kind, attention, device):
    model = make_model(kind, attention, device)
    inputs = make_inputs(model, MIXED)
    stock = generate(model, inputs, 3).logits
    pruning = enable_token_pruning(model, {0: 1.0, 2: 1})
    assert all(map(torch.equal, generate(model, inputs, 3).logits, stock))
    assert all(mask.all() for mask in pruning.kept[2])


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_without_an_image_equals_stock(kind):
    model = make_model(kind)
    inputs = make_inputs(model, [NO_IMAGE, [words(4)]])
    stock = generate(model, inputs, 2).logits
    pruning = enable_token_pruning(model)
    model(**make_inputs(model, [ONE_IMAGE]))
    assert pruning.kept
    assert all(map(torch.equal, generate(model, inputs, 2).logits, stock))
    assert pruning.kept == {}


def test_undoing_restores_stock_and_a_copy_is_independent():
    model = make_model("llava")
    inputs, names = make_inputs(model, MIXED), [*model.state_dict()]
    stock = model(**inputs).logits
    first = enable_token_pruning(model, {1: 0.1})
    enable_token_pruning(model, KEEP)
    first.disable()
    pruned, twin = model(**inputs).logits, copy.deepcopy(model)
    assert [*model.state_dict()] == names
    for _ in range(2):
        integration.disable_token_pruning(model)
    assert torch.equal(model(**inputs).logits, stock)
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert torch.equal(twin(**inputs).logits, pruned)
    assert not torch.equal(pruned, stock)
    integration.disable_token_pruning(twin)
    assert torch.equal(twin(**inputs).logits, stock)


def test_outputs_keep_their_shape_and_layers_show_their_own():
    model = make_model("llava")
    inputs = make_inputs(model, [ONE_IMAGE])
    model(**inputs, output_hidden_states=True)
    pruning = enable_token_pruning(model, KEEP)
    output = model(**inputs, output_hidden_states=True)
    assert [len(hidden[0]) for hidden in output.hidden_states] == [27, 21, 21, 16, 16]
    assert torch.equal(output.logits[inputs["input_ids"] == IMAGE].any(-1), pruning.kept[2][0])


def test_gradients_reach_the_image():
    model = make_model("llava")
    inputs = make_inputs(model, [ONE_IMAGE])
    pixels = inputs["pixel_values"].requires_grad_()
    with torch.enable_grad():
        logits, _ = plain_pruning(model, inputs, KEEP, **CLUSTERS)
        (expected,) = torch.autograd.grad(logits[-1, 5], pixels)
        enable_token_pruning(model, KEEP, **CLUSTERS)
        (actual,) = torch.autograd.grad(model(**inputs).logits[0, -1, 5], pixels)
    assert expected.abs().max() > 0.01
    assert_close(actual, expected)


def test_embeddings_and_positional_arguments():
    model = make_model("llava")
    inputs = make_inputs(model, [ONE_IMAGE])
    enable_token_pruning(model, KEEP)
    ids, pixels, expected = inputs["input_ids"], inputs["pixel_values"], model(**inputs).logits
    embeds = model.get_input_embeddings()(ids)
    assert torch.equal(model(inputs_embeds=embeds, pixel_values=pixels).logits, expected)
    assert torch.equal(model.lm_head(model.model(ids, pixels).last_hidden_state), expected)
    with pytest.warns(UserWarning, match="nothing is pruned"):
        model(inputs_embeds=embeds)


@pytest.mark.parametrize("autocast", [False, True])
def test_bf16(autocast, device):
    model = make_model("qwen2_5_vl", device=device).to(
        torch.float32 if autocast else torch.bfloat16
    )
    inputs = make_inputs(model, MIXED)
    pruning = enable_token_pruning(model, KEEP, **CLUSTERS)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        assert torch.stack(generate(model, inputs, 2).logits).isfinite().all()
    assert [(len(mask), int(mask.sum())) for mask in pruning.kept[2]] == [(15, 4), (34, 10), (0, 0)]


def test_threads_share_a_model():
    model = make_model("llava")
    batches = [make_inputs(model, [prompt]) for prompt in (ONE_IMAGE, TWO_IMAGES)]
    enable_token_pruning(model, KEEP)
    expected = [model(**inputs).logits for inputs in batches]
    both = Barrier(2, timeout=60)

    def wait_for_the_other(*_):
        both.wait()

    model.get_decoder().layers[1].register_forward_hook(wait_for_the_other)
    with ThreadPoolExecutor(2) as pool:
        assert all(
            map(torch.equal, pool.map(lambda inputs: model(**inputs).logits, batches), expected)
        )


def test_inside_a_peft_model():
    peft = pytest.importorskip("peft")
    model = make_model("llava")
    lora = peft.LoraConfig(target_modules=["q_proj", "k_proj"], init_lora_weights=False)
    wrapped, inputs = peft.get_peft_model(model, lora).eval(), make_inputs(model, [ONE_IMAGE])
    logits, _ = plain_pruning(model, inputs, KEEP, **TOP_K)
    enable_token_pruning(wrapped, KEEP, **TOP_K)
    assert_close(wrapped(**inputs).logits[inputs["input_ids"] != IMAGE], logits)
