import copy
import math

import pytest
import torch

from fastkern import codec
from fastkern.codec.calibration import replay

transformers = pytest.importorskip("transformers")
text = pytest.importorskip("fastkern.integrations.transformers.quantization.text")

SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.15}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))


def mixtral():
    config = transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=4)
    return transformers.MixtralForCausalLM(config)


def gpt2():
    config = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=2, n_head=2)
    return transformers.GPT2LMHeadModel(config)


def t5():
    sizes = {"vocab_size": 300, "d_model": 32, "d_ff": 64, "d_kv": 16}
    config = transformers.T5Config(**sizes, num_layers=2, num_heads=2, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def batch():
    ids = torch.randint(3, 20, (4, 24))
    mask = (torch.arange(24) < torch.tensor([24, 20, 24, 9])[:, None]).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


@pytest.mark.parametrize("build", [llama, mixtral, gpt2, t5])
def test_calibration_brings_the_logits_closer(build):
    dense, other = build().eval(), batch()
    plain, calibrated = copy.deepcopy(dense), copy.deepcopy(dense)
    codec.quantize_model(plain, 3, beam=4)
    batches = [transformers.BatchEncoding(batch()) for _ in range(4)]
    report = codec.quantize_model(calibrated, 2.99, calibration=batches, epochs=1, beam=4)
    assert not report.uncalibrated
    assert calibrated.config.use_cache
    with torch.no_grad():
        expected, *found = (model(**other).logits for model in (dense, plain, calibrated))
    plain_error, error = ((each - expected).square().mean() for each in found)
    assert error < 0.8 * plain_error


def test_the_layers_that_write_the_residual_stream_are_found(monkeypatch):
    find, found = replay.Replay._find_residual_writers, []
    monkeypatch.setattr(
        replay.Replay, "_find_residual_writers", lambda self: found.append(find(self)) or []
    )
    codec.quantize_model(llama(), 2, calibration=[batch()], beam=1)
    names = [[target.name.rpartition(".")[2] for target in writers] for writers in found]
    assert names == [["o_proj", "down_proj"], ["o_proj", "down_proj"], []]


def test_the_values_of_an_attention_sink_are_kept_closer(monkeypatch):
    dense, ids = llama(), torch.randint(1, 300, (2, 256)).index_fill(1, torch.tensor(0), 0)
    embeddings = dense.get_input_embeddings().weight.data
    embeddings[0] *= 100

    @torch.no_grad()
    def error():
        model = copy.deepcopy(dense)
        codec.quantize_model(model, 2, calibration=[ids], beam=4)
        blocks = model.model.layers[0], dense.model.layers[0]
        found, expected = (b.self_attn.v_proj(b.input_layernorm(embeddings[0])) for b in blocks)
        return (found - expected).norm()

    weighted = error()
    monkeypatch.setattr(replay, "_MAX_IMPORTANCE", 1)
    assert weighted < 0.6 * error()


@pytest.fixture
def tokenizer():
    tokenizers = pytest.importorskip("tokenizers")
    words = {word: id for id, word in enumerate(["<u>", "<s>", "</s>", *map(str, range(280))])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<u>"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    special = {"unk_token": "<u>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def test_sampled_text_is_seeded_and_follows_the_model(tokenizer):
    model = llama()
    state = torch.get_rng_state()
    model.generation_config.repetition_penalty = 100.0
    model.lm_head.weight.data *= 4
    first, again, other = (text.sample_text(model, tokenizer, 40, seed)[0] for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert first.shape == (1, 40)
    assert first[0, 0] == 1
    assert 3 <= first[0, 1:].min() <= first.max() < len(tokenizer)
    assert text.evaluate(model, model, [first]).perplexity < 100
    assert model.generation_config.repetition_penalty == 100.0
    assert torch.equal(torch.get_rng_state(), state)


def test_quality():
    dense, model, ids = llama(), llama(), torch.randint(300, (3, 100))
    quality = text.evaluate(model, dense, ids.split(2))
    with torch.no_grad():
        expected, found = (each(ids, labels=ids) for each in (dense, model))
    logs = [each.logits[:, :-1].log_softmax(2) for each in (expected, found)]
    kl = (logs[0].exp() * (logs[0] - logs[1])).sum(2).mean().item()
    assert quality == pytest.approx((math.exp(expected.loss), math.exp(found.loss), kl), 1e-4)
    with pytest.raises(ValueError, match="batches must hold a row of 2 tokens"):
        text.evaluate(model, dense, [ids[:, :1]])
