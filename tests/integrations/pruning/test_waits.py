"""Pruning must leave the GPU's queue full, and the model its fastest attention."""

import warnings
from unittest import mock

import pytest
import torch

from tests.backends import ops_interpreted
from tests.integrations.pruning.support import (
    KEEP,
    MIXED,
    ONE_IMAGE,
    assert_close,
    generate,
    make_inputs,
    make_model,
)

enable_token_pruning = pytest.importorskip(
    "fastkern.integrations.transformers"
).enable_token_pruning


def test_sdpa_gets_no_mask_unless_there_is_padding():
    model = make_model("qwen2_5_vl")
    inputs = make_inputs(model, [ONE_IMAGE, ONE_IMAGE])
    enable_token_pruning(model, KEEP)
    functional, name = torch.nn.functional, "scaled_dot_product_attention"
    with mock.patch.object(functional, name, wraps=getattr(functional, name)) as sdpa:
        generate(model, inputs, 2)
    seen = [(call.kwargs["attn_mask"], call.kwargs["is_causal"]) for call in sdpa.call_args_list]
    assert seen == [(None, True)] * 4 + [(None, False)] * 4


@pytest.mark.slow
def test_the_simulated_kernels_keep_the_same_tokens():
    model = make_model("qwen2_5_vl")
    inputs = make_inputs(model, MIXED)
    enable_token_pruning(model, KEEP, attention_weight=0.5, recycle_fraction=0.5)
    expected = model(**inputs).logits
    with ops_interpreted(True):
        assert_close(model(**inputs).logits, expected)


def count_waits(run):
    run()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llava", "qwen2_5_vl"])
@pytest.mark.parametrize("prompts", [MIXED, [ONE_IMAGE]])
@pytest.mark.parametrize("options", [{}, {"attention_weight": 1, "recycle_fraction": 0.5}])
def test_generation_waits_once_more_than_stock(kind, prompts, options):
    model = make_model(kind, device="cuda")
    inputs = make_inputs(model, prompts)
    stock = count_waits(lambda: generate(model, inputs))
    enable_token_pruning(model, KEEP, **options)
    assert count_waits(lambda: generate(model, inputs)) == stock + 1
