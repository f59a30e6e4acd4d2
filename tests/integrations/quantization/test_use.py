import copy
import pickle

import pytest
import torch
import transformers as hf
from torch import nn

from fastkern import codec
from tests.codec.support import relative_error
from tests.integrations.quantization.support import (
    FastkernConfig,
    assert_same,
    bits,
    build,
    inputs,
    load_quantized,
    logits,
)

QUICK = {"beam": 1, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore:writing to a quantised", "ignore:fan_in_fan_out")


@pytest.mark.unsanitized
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "gpt2", "t5"])
def test_a_static_cache_generates_the_same(kind, tmp_path, device):
    model = load_quantized(kind, tmp_path, device)
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ids = inputs(model)["input_ids"]
    dynamic = model.generate(ids, **options)
    static = model.generate(ids, cache_implementation="static", **options)
    assert len(static.logits) == 3
    assert relative_error(static.logits[0], dynamic.logits[0]) < 1e-3
    assert model.hf_quantizer.is_compileable


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5"])
def test_compiles_without_a_break(kind, tmp_path, device):
    torch.compiler.reset()
    model = load_quantized(kind, tmp_path / "dense", device)
    codec.quantize_model(model, 4, **QUICK)
    if kind == "t5":
        # transformers copies the config to make T5's cache, which torch 2.11 cannot trace.
        model.decoder.config.use_cache = False
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled), logits(model)) < 1e-4
    compiled.save_pretrained(tmp_path / "saved")
    assert bits(type(model).from_pretrained(tmp_path / "saved")) == bits(model)


def test_t5_does_not_build_the_weight_whose_dtype_it_reads(monkeypatch):
    model = build("t5")
    assert any(name.endswith(".wo") for name in codec.quantize_model(model, 2, **QUICK).quantized)
    wanted = logits(model)
    monkeypatch.delattr(codec.QuantizedLinear, "dequantize")
    assert_same(logits(model), wanted)


@pytest.mark.parametrize(("kind", "targets"), [("llama", "all-linear"), ("gpt2", ["c_attn"])])
def test_lora_trains_saves_and_merges(kind, targets, tmp_path, device):
    peft = pytest.importorskip("peft")
    base = load_quantized(kind, tmp_path / "dense", device, beam=8)
    base.save_pretrained(tmp_path / "base")
    before, widths = logits(base), bits(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules=targets))
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    assert all("lora_" in name for name in trained)
    optimizer, losses = torch.optim.Adam(trained.values(), 0.02), []
    for _ in range(6):
        losses.append(model(**inputs(model)).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] - 0.05
    tuned = logits(model)
    model.save_pretrained(tmp_path / "adapter")

    def reloaded():
        return type(base).from_pretrained(tmp_path / "base", device_map=device)

    assert_same(logits(peft.PeftModel.from_pretrained(reloaded(), tmp_path / "adapter")), tuned)
    merged = model.merge_and_unload(safe_merge=kind == "gpt2")
    assert bits(merged) == widths
    assert relative_error(logits(merged), tuned) < 0.1 * relative_error(before, tuned)
    merged.save_pretrained(tmp_path / "merged")
    again = type(base).from_pretrained(tmp_path / "merged", device_map=device)
    assert_same(logits(again), logits(merged))
    dense = peft.PeftModel.from_pretrained(reloaded().dequantize(), tmp_path / "adapter")
    assert relative_error(logits(dense.merge_and_unload()), tuned) < 1e-3


def test_transformers_own_adapter_methods(tmp_path):
    peft = pytest.importorskip("peft")
    model = load_quantized("mixtral", tmp_path / "dense", "cpu")
    model.save_pretrained(tmp_path / "base")
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.gradient_checkpointing_enable()
    model.train()(**inputs(model)).loss.backward()
    assert all(p.grad.any() for name, p in model.named_parameters() if "lora_" in name)
    model.eval().save_pretrained(tmp_path / "adapter")
    loaded = type(model).from_pretrained(tmp_path / "base")
    loaded.load_adapter(tmp_path / "adapter")
    assert_same(logits(loaded), logits(model))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
@pytest.mark.parametrize(
    ("device", "place"),
    [("cpu", "disk"), *(pytest.param("cuda", to, marks=pytest.mark.gpu) for to in ("cpu", "disk"))],
)
def test_a_device_map_offloads_the_indices(kind, tmp_path, device, place):
    model = load_quantized(kind, tmp_path / "dense", device)
    model.save_pretrained(tmp_path / "saved")
    rest = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"
    device_map = {"model.layers": place} | dict.fromkeys(rest, 0 if device == "cuda" else "cpu")
    for name, config in [("saved", None), ("dense", FastkernConfig(beam=1))]:
        offloaded = type(model).from_pretrained(
            tmp_path / name,
            device_map=device_map,
            offload_folder=tmp_path / f"{name}-",
            quantization_config=config,
        )
        assert_same(logits(offloaded), logits(model))
        indices = [t for key, t in offloaded.state_dict().items() if key.endswith("indices")]
        assert indices
        assert all(tensor.is_meta for tensor in indices)


@pytest.mark.parametrize("kind", ["t5", "mixtral"])
@pytest.mark.parametrize("as_buffers", [False, True])
def test_accelerate_offloads_a_model_from_quantize_model(kind, as_buffers, device):
    accelerate = pytest.importorskip("accelerate")
    model = build(kind)
    codec.quantize_model(model, 2, **QUICK)
    wanted = logits(copy.deepcopy(model).to(device))
    if not as_buffers:
        codec.allow_offloading(model)
    accelerate.cpu_offload(model, torch.device(device), offload_buffers=as_buffers)
    assert_same(logits(model, device), wanted)
    assert all(t.is_meta for key, t in model.state_dict().items() if key.endswith("indices"))


@pytest.mark.parametrize("level", ["leaf_level", "block_level"])
@pytest.mark.parametrize("to_disk", [False, True])
@torch.no_grad()
def test_diffusers_offloads_groups(level, to_disk, tmp_path, device):
    hooks = pytest.importorskip("diffusers.hooks")
    model = nn.Sequential(nn.Sequential(nn.Linear(32, 40), nn.Linear(40, 8))).bfloat16()
    codec.quantize_model(model, 2, **QUICK)
    codec.allow_offloading(model)
    x = torch.randn(3, 32, device=device).bfloat16()
    wanted = copy.deepcopy(model).to(device)(x)
    hooks.apply_group_offloading(
        model,
        torch.device(device),
        offload_type=level,
        num_blocks_per_group=1,
        offload_to_disk_path=str(tmp_path) if to_disk else None,
    )
    for _ in range(2):
        assert_same(model(x), wanted)
        assert model[0][0].indices.is_cpu


def test_a_loaded_model_can_be_copied_and_pickled(tmp_path):
    model = load_quantized("mixtral", tmp_path / "dense", "cpu")
    for copied in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        copied.save_pretrained(tmp_path / "saved")
        assert_same(logits(type(model).from_pretrained(tmp_path / "saved")), logits(model))


@pytest.mark.slow
def test_the_trainer_trains_an_adapter(tmp_path, device):
    peft = pytest.importorskip("peft")
    base = load_quantized("llama", tmp_path / "dense", device)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    before = model(**inputs(model)).loss.item()
    options = {"max_steps": 4, "save_steps": 4, "learning_rate": 0.02, "use_cpu": device == "cpu"}
    data = [{name: ids[0].cpu() for name, ids in inputs(model).items()}] * 2
    hf.Trainer(model, hf.TrainingArguments(tmp_path / "run", **options), train_dataset=data).train()
    assert model(**inputs(model)).loss.item() < before - 0.02
    assert (tmp_path / "run/checkpoint-4/adapter_model.safetensors").is_file()


@pytest.mark.slow
@pytest.mark.unsanitized
def test_generate_with_a_compiled_step(tmp_path, device):
    torch.compiler.reset()
    model = load_quantized("llama", tmp_path, device)
    options = {"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ids = inputs(model)["input_ids"]
    wanted = model.generate(ids, **options)
    if device == "cpu":
        # On a GPU, generate compiles the step by itself.
        model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    found = model.generate(ids, cache_implementation="static", **options)
    assert relative_error(torch.cat(found.logits), torch.cat(wanted.logits)) < 1e-3


def test_initialising_a_model_again_spares_its_quantised_layers():
    model = build("llama")
    codec.quantize_model(model, 2, **QUICK)
    wanted = logits(model)
    model.init_weights()
    assert_same(logits(model), wanted)
