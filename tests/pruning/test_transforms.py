"""The public functions under compilers, `vmap`, DTensors and autocast."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import fastkern
from fastkern import pruning
from fastkern.pruning import (
    estimate_prune_counts,
    prune_visual_tokens,
    rater_attention,
    select_raters,
    sketch_rank,
    sparse_vision_attn,
)
from tests.distributed import fake_mesh
from tests.machine_code import GPUS, variants

pytestmark = pytest.mark.unsanitized


def attend(visual, text, kept):
    query, key = (tokens.unflatten(2, (2, -1)).transpose(1, 2) for tokens in (text, visual))
    return rater_attention(query, key, text[..., 0] > 0, visual_positions=kept, causal=False)


FUNCTIONS = {
    "sketch_rank": lambda visual, text, kept: sketch_rank(visual),
    "estimate_prune_counts": lambda visual, text, kept: estimate_prune_counts(text, 30),
    "sparse_vision_attn": sparse_vision_attn,
    "portable scores": lambda *inputs: sparse_vision_attn(*inputs, use_triton=False),
    "select_raters": lambda visual, text, kept: select_raters(visual, text),
    "rater_attention": attend,
}
every_function = pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)


def make(device, batch=2, tokens=12, texts=5, width=8):
    visual, text = (torch.randn(batch, n, width, device=device) for n in (tokens, texts))
    return visual, text, torch.randint(tokens, (batch, 4), device=device)


def prune(visual, text, kept, **options):
    attention = (text @ visual.mT / 4).softmax(2)
    return tuple(prune_visual_tokens(visual, attention, select_raters(visual, text), **options))


def compiled(function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("function", [sketch_rank, estimate_prune_counts, prune])
def test_options_never_recompile(device, function):
    fast, inputs = compiled(function), make(device)
    for count in range(2, 12):
        options = {"rtol": count / 16}
        if function is prune:
            fractions = {"prune": count / 12, "recycle": 1 - count / 20, "center": count / 13}
            options |= {f"{name}_fraction": value for name, value in fractions.items()}
            arguments, options["neighbors"] = inputs, count
        else:
            arguments = inputs[:1] if function is sketch_rank else (inputs[0], 10 * count)
        # PyTorch takes a number as constant until it has changed once.
        with torch.compiler.set_stance("fail_on_recompile" if count > 3 else "default"):
            assert_close(fast(*arguments, **options), function(*arguments, **options))


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 5, [7, 0]], ids=str)
def test_masks_and_budgets_compile(device, keep):
    def masked(visual, text, kept):
        return prune(visual, text, kept, visual_mask=visual[..., 0] > -1, keep=keep, merge="mean")

    inputs = make(device)
    inputs[0].requires_grad_()
    found, wanted = compiled(masked)(*inputs), masked(*inputs)
    assert_close(found, wanted)
    assert_close(*(torch.autograd.grad(each[0].sum(), inputs[0]) for each in (found, wanted)))


@pytest.mark.slow
@pytest.mark.parametrize("per_item", [False, True])
def test_a_budget_never_recompiles(device, per_item):
    fast, inputs = compiled(prune), make(device)
    for count in range(2, 9):
        keep = [count, 11 - count] if per_item else count
        with torch.compiler.set_stance("fail_on_recompile" if count > 3 else "default"):
            assert_close(fast(*inputs, keep=keep), prune(*inputs, keep=keep))


def test_a_changing_option_is_still_checked():
    torch.compiler.reset()
    fast, A = torch.compile(sketch_rank, backend="aot_eager"), torch.eye(3)
    assert fast(A, rtol=0.1) == fast(A, rtol=0.2) == 3
    for rtol in (0.0, 1.5):
        with pytest.raises(ValueError, match=f"rtol must be at least .* got {rtol}"):
            fast(A, rtol=rtol)


EXPORTED = FUNCTIONS | {
    "prune": prune,
    "masked": lambda *inputs: prune(*inputs, visual_mask=inputs[0][..., 0] > -1, merge="mean"),
    "budget": lambda *inputs: prune(*inputs, keep=2),
}


@pytest.mark.parametrize("function", EXPORTED.values(), ids=EXPORTED)
def test_export_with_dynamic_lengths(device, function):
    class Model(nn.Module):
        def forward(self, visual, text, kept):
            return function(visual, text, kept)

    batch, tokens, texts = torch.export.dims("batch", "tokens", "texts", min=2, max=512)
    sizes = {0: batch, 1: tokens}, {0: batch, 1: texts}, {0: batch}
    exported = torch.export.export(Model(), make(device), dynamic_shapes=sizes).module()
    for inputs in (make(device, 7, 3, 9), make(device, 3, 40, 2)):
        assert_close(exported(*inputs), function(*inputs))


@every_function
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_vmap(device, function, mode):
    visual, text, kept = make(device, batch=6)
    inputs = visual.requires_grad_(), text, kept
    with mode():
        found = torch.vmap(function)(*(tensor.unflatten(0, (3, 2)) for tensor in inputs))
        assert_close(found.flatten(0, 1), function(*inputs))


@every_function
def test_dtensors_stay_sharded_by_items(device, function):
    inputs = make(device)
    with fake_mesh(device) as mesh:
        found = function(*(DTensor.from_local(tensor, mesh, [Shard(0)]) for tensor in inputs))
        assert (found.placements, len(found)) == ((Shard(0),), 4)
        assert_close(found.to_local(), function(*inputs))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_dtypes_work_under_autocast_alone(device, dtype):
    visual, text, kept = make(device)
    text = text.to(dtype)
    scores, raters = (
        sparse_vision_attn(visual.to(dtype), text, kept),
        select_raters(visual, text.float()),
    )
    attention = torch.rand(2, 3, 5, 12, device=device).to(dtype)
    pruned = prune_visual_tokens(visual, attention, raters)
    with torch.autocast(device, dtype):
        for use_triton in (False, True):
            assert_close(sparse_vision_attn(visual, text, kept, use_triton), scores)
        assert torch.equal(select_raters(visual, text), raters)
        assert_close(prune_visual_tokens(visual, attention, raters), pruned)
    with pytest.raises(TypeError, match="text must have dtype"):
        select_raters(visual, text)


def test_the_keywords_of_sparsevlm():
    visual, text, kept = make("cpu")
    assert sketch_rank(A=text, n_iter=1, oversample=2).tolist() == [5, 5]
    assert estimate_prune_counts(P=text, n_vis_tokens=9).tolist() == [2, 2]
    named = {"patch_tokens": visual, "text_embeds": text, "kept_indices": kept}
    assert sparse_vision_attn(**named, use_triton=True).shape == (2, 4, 5)
    packed, offsets = pruning.pack_varlen_batch(token_list=list(text))
    named = {"packed": packed, "cu_seqlens": offsets}
    assert torch.equal(pruning.unpack_varlen_batch(**named, pad_to_max=True), text)
    assert torch.equal(pruning.packed_to_padded(**named)[0], text)


@pytest.mark.parametrize("gpu", GPUS.values(), ids=lambda gpu: f"sm_{gpu.arch}")
def test_no_count_compiles_after_one_warmup(gpu):
    with variants(gpu) as seen:
        for function in (sketch_rank, sparse_vision_attn, prune_visual_tokens):
            fastkern.warmup(function, dtype=torch.float32, device="cpu")
        warmed = set(seen)
        seen.clear()
        for sizes in [(1, 1, 1), (5, 33, 7), (2, 150, 131), (16, 64, 300), (1, 6000, 140)]:
            inputs = make("cpu", *sizes, width=32)
            sketch_rank(inputs[0]), sparse_vision_attn(*inputs), prune(*inputs, neighbors=2)
    assert seen == warmed


@pytest.mark.parametrize("budget", [False, True])
def test_no_count_compiles_after_one_warmup_with_masks(budget):
    options = {"masked": True, "budget": budget, "mean": True}
    with variants() as seen:
        fastkern.warmup(prune_visual_tokens, dtype=torch.float32, device="cpu", **options)
        fastkern.warmup(rater_attention, dtype=torch.float32, device="cpu")
        warmed = set(seen)
        for batch, tokens, texts in [(1, 1, 1), (5, 33, 7), (1, 6000, 140)]:
            sizes = {"batch": batch, "tokens": tokens, "texts": texts}
            for function, own in ((prune_visual_tokens, options), (rater_attention, {})):
                fastkern.warmup(function, dtype=torch.float32, device="cpu", **sizes, **own)
    assert seen == warmed
