import pytest
import torch

from tests.integrations.pruning.support import (
    KEEP,
    ONE_IMAGE,
    make_inputs,
    make_model,
    transformers,
)

enable_token_pruning = pytest.importorskip(
    "fastkern.integrations.transformers"
).enable_token_pruning


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"keep": [0.5]}, TypeError, r"keep must be a share or a dict .* got \[0.5\]"),
        ({"keep": 0.2}, ValueError, r"keep must lie in \[1/4, 1\].* got 0.2"),
        ({"keep": 50}, ValueError, r"keep must lie in \[1/4, 1\].* got 50"),
        ({"attention_weight": -1}, ValueError, "attention_weight must be between 0 and 1"),
        ({"keep": {}}, ValueError, "at least one layer"),
        ({"keep": {"2": 0.5}}, TypeError, "layers must be integers, got '2'"),
        ({"keep": {3: 0.5}}, ValueError, r"lie in \[0, 2\].* got 3"),
        ({"keep": {-1: 0.5}}, ValueError, r"lie in \[0, 2\].* got -1"),
        ({"keep": {1: 288}}, ValueError, r"keep\[1\] must lie in \[0, 1\], got 288"),
        ({"keep": {1: float("nan")}}, ValueError, "got nan"),
        ({"keep": {2: 0.6, 1: 0.5}}, ValueError, r"keep\[2\] must lie in \[0, 0.5\], got 0.6"),
        ({"keep": {1: "half"}}, TypeError, "a number or 'rank', got 'half'"),
        ({"merge": "max"}, ValueError, "merge must be 'mean' or 'sum', got 'max'"),
        ({"recycle_fraction": 2}, ValueError, "recycle_fraction must be between 0 and 1"),
    ],
)
def test_a_refused_call_leaves_the_earlier_pruning(arguments, error, message):
    model = make_model("llava")
    pruning = enable_token_pruning(model, KEEP)
    with pytest.raises(error, match=message):
        enable_token_pruning(model, **arguments)
    model(**make_inputs(model, [ONE_IMAGE]))
    assert [*pruning.kept] == [*KEEP]


def test_models_that_cannot_be_served():
    with pytest.raises(TypeError, match=r"must be a torch.nn.Module, got str"):
        enable_token_pruning("llava-hf/llava-1.5-7b-hf")
    with pytest.raises(TypeError, match=r"LLaVA-NeXT, Qwen2.5-VL or SmolVLM, got LlamaModel"):
        enable_token_pruning(make_model("llava").get_decoder())
    with pytest.raises(TypeError, match="Llama, Mistral or Qwen2, got Qwen3Model"):
        enable_token_pruning(make_model("llava", model_type="qwen3"))
    with pytest.raises(ValueError, match="got a sliding window of 8"):
        enable_token_pruning(make_model("llava_next", sliding_window=8))
    with pytest.raises(ValueError, match="at least 2 layers, got 1"):
        enable_token_pruning(make_model("llava", num_hidden_layers=1))


def test_what_changes_after_enabling_is_checked():
    model = make_model("llava")
    inputs = make_inputs(model, [ONE_IMAGE])
    enable_token_pruning(model)
    model.train().gradient_checkpointing_enable()
    with pytest.raises(ValueError, match="gradient checkpointing"):
        model(**inputs)
    transformers.AttentionInterface.register("another", print)
    model.eval().set_attn_implementation({"text_config": "another"})
    with pytest.raises(ValueError, match="'sdpa' or 'eager' attention, got 'another'"):
        model(**inputs)


def test_prompts_that_cannot_be_served():
    model = make_model("llava")
    inputs = make_inputs(model, [ONE_IMAGE])
    enable_token_pruning(model)
    with pytest.raises(ValueError, match="item 1 ends in a visual token"):
        model(**make_inputs(model, [ONE_IMAGE, ONE_IMAGE[:2]], side="right"))
    with pytest.raises(ValueError, match=r"shape \(1, 27\), got \(1, 1, 27, 27\)"):
        model(**inputs | {"attention_mask": torch.zeros(1, 1, 27, 27)})
    packed = {"attention_mask": None, "position_ids": torch.arange(27)[None] % 24}
    with pytest.raises(ValueError, match="position_ids that pack several"):
        model(**inputs | packed, use_cache=False)
