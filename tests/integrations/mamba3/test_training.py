"""Losses, gradients and `Trainer`."""

import re

import pytest
import torch
import torch.nn.functional as F

from tests.integrations.mamba3.support import Mamba3ForCausalLM, cache_of, golden_model
from tests.mamba3.support import assert_near
from tests.test_examples import run


def gradients(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, [*model.parameters()])])


@pytest.mark.parametrize("batching", ["padded", "flattened"])
def test_sequences_of_two_lengths(device, batching):
    from transformers import DataCollatorWithFlattening

    model, ids, logits = golden_model("siso", device)
    rows = [ids[0], ids[1, :8]]
    if batching == "flattened":
        batch = DataCollatorWithFlattening()([{"input_ids": row.tolist()} for row in rows])
        batch = {name: tensor.to(device) for name, tensor in batch.items()}
    else:
        mask = torch.arange(20, device=device) < torch.tensor([[20], [8]], device=device)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask, -100)}
    loss = model(**batch).loss
    predicted = torch.cat([logits[0, :19], logits[1, :7]])
    assert_near(loss, F.cross_entropy(predicted, torch.cat([row[1:] for row in rows])), 1e-5)
    apart = sum(model(row[None], labels=row[None]).loss * (len(row) - 1) / 26 for row in rows)
    assert_near(gradients(model, loss), gradients(model, apart), 3e-5)


def test_gradients_pass_through_a_cache(device):
    model, ids, _ = golden_model("mimo", device)
    last = model(ids[:, 19:], cache=cache_of(model(ids[:, :19]))).logits
    wanted = gradients(model, model(ids).logits[:, 19:].square().sum())
    assert_near(gradients(model, last.square().sum()), wanted, 3e-5)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(device, use_reentrant):
    model, ids, _ = golden_model("siso", device)
    cache, calls = cache_of(model(ids)), []
    wanted = gradients(model, model(ids, labels=ids).loss)
    model.train().gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.backbone.layers[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    model(ids, labels=ids, use_cache=True).loss.backward()
    assert len(calls) == 2
    assert_near(torch.cat([p.grad.flatten() for p in model.parameters()]), wanted, 3e-5)
    with pytest.raises(ValueError, match="under gradient checkpointing"):
        model(ids, cache=cache)


def test_autocast(device):
    model, ids, logits = golden_model("siso", device)
    with torch.autocast(device, torch.bfloat16), torch.no_grad():
        last = model(ids[:1, 19:], cache=cache_of(model(ids[:1, :19]))).logits
    assert last.dtype == torch.bfloat16
    assert_near(last, logits[:1, 19:], 3e-2)


@pytest.mark.slow
def test_trainer_trains_evaluates_and_saves(tmp_path, device):
    pytest.importorskip("accelerate")
    from transformers import Trainer, TrainingArguments

    model, ids, _ = golden_model("siso")
    rows = [{"input_ids": row, "labels": row} for row in ids]
    arguments = TrainingArguments(
        tmp_path,
        max_steps=10,
        learning_rate=0.02,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        use_cpu=device == "cpu",
        report_to=[],
    )
    trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    after = trainer.evaluate()["eval_loss"]
    assert after < 0.8 * before
    assert trainer.predict(rows).predictions.shape == (2, 20, 32)
    saved = Mamba3ForCausalLM.from_pretrained(tmp_path / "checkpoint-10")
    assert saved(ids, labels=ids).loss.item() == pytest.approx(after, rel=1e-4)


@pytest.mark.slow
def test_lora_reaches_training_and_steps():
    peft = pytest.importorskip("peft")
    model, ids, logits = golden_model("siso")
    targets = ["in_proj", "out_proj", "fc1"]
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=targets, init_lora_weights=False)
    tuned = peft.get_peft_model(model, config)
    outputs = tuned(input_ids=ids, labels=ids)
    outputs.loss.backward()
    assert all(p.grad.any() for name, p in tuned.named_parameters() if "lora" in name)
    assert not torch.allclose(outputs.logits, logits, atol=0.01)
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found = tuned.generate(input_ids=ids[:1], **options)
    assert_near(found.logits[1], tuned(input_ids=found.sequences).logits[:, -2], 1e-5)


@pytest.mark.slow
def test_the_example():
    pytest.importorskip("accelerate")
    output = run("train_mamba3.py", "--steps=30")
    before, after = map(float, re.search(r"loss: (\S+) before, (\S+) after", output).groups())
    # The frequencies of English letters alone give about 3.
    assert after < 2.9 < 5 < before
    assert re.search(r"^.Alice was .{60}", output, re.M)
