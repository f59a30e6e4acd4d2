import json
import subprocess
import sys

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from transformers.quantizers import auto

from fastkern import codec
from fastkern.integrations.transformers import FastkernConfig
from tests.codec.support import relative_error
from tests.integrations.quantization.support import (
    MODELS,
    assert_same,
    bits,
    build,
    dense_folder,
    load_quantized,
    logits,
)

QUICK = {"beam": 1, "progress": False}


@pytest.mark.parametrize("kind", MODELS)
def test_both_routes_give_one_model_and_it_round_trips(kind, tmp_path, device, monkeypatch):
    model = load_quantized(kind, tmp_path / "dense", device)
    other = type(model).from_pretrained(tmp_path / "dense", device_map=device)
    dense = logits(other)
    report = codec.quantize_model(other, 4, ["wo" if kind == "t5" else "lm_head"], **QUICK)
    assert list(bits(model)) == report.quantized
    assert not any(parameter.ndim == 3 for parameter in model.parameters())
    assert_same(model.state_dict(), other.state_dict())
    assert 0 < relative_error(logits(model), dense) < 0.1

    for name, source, shard in [("a", model, "1GB"), ("b", other, "40KB")]:
        source.save_pretrained(tmp_path / name, max_shard_size=shard)
        loaded, info = type(model).from_pretrained(
            tmp_path / name, device_map="auto" if device == "cpu" else 0, output_loading_info=True
        )
        assert not any(info.values())
        assert_same(logits(loaded), logits(model))

    monkeypatch.delitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fastkern")
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path / "a")


@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gpt2", "t5"])
def test_the_codec_fills_a_model_on_meta(kind, tmp_path):
    model = build(kind)
    codec.quantize_model(model, 2, **QUICK)
    codec.save(model, tmp_path / "file")
    with torch.device("meta"):
        loaded = build(kind)
    codec.load(loaded, tmp_path / "file")
    assert_same(logits(loaded), logits(model))
    loaded.save_pretrained(tmp_path / "folder")
    assert bits(type(model).from_pretrained(tmp_path / "folder")) == bits(model)


def test_bits_skip_and_the_head(tmp_path):
    widths = {"*": 2, "mlp": 3, "lm_head": 4}
    options = {"bits": widths, "skip": ["down_proj", "self_attn.[qkv]_proj"], "quantize_head": True}
    model = load_quantized("llama", tmp_path / "dense", "cpu", **options)
    model.save_pretrained(tmp_path / "saved")
    found = bits(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "saved"))
    assert {name.split(".")[-1]: width for name, width in found.items()} == {
        "o_proj": 2,
        "gate_proj": 3,
        "up_proj": 3,
        "lm_head": 4,
    }


def test_a_tied_head_stays_tied(tmp_path):
    model = load_quantized("tied", tmp_path, "cpu", quantize_head=True)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_callers_config_is_not_changed(tmp_path):
    config = FastkernConfig(bits=2, beam=1)
    dense_folder("llama", tmp_path).from_pretrained(tmp_path, quantization_config=config)
    assert config.to_dict() == FastkernConfig(bits=2, beam=1).to_dict()


def test_other_heads_load_the_same_folder(tmp_path):
    model = build("llama")
    codec.quantize_model(model, 2, **QUICK)
    model.save_pretrained(tmp_path)
    base = hf.AutoModel.from_pretrained(tmp_path)
    assert_same(base.state_dict(), model.model.state_dict())
    classifier = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    assert_same(classifier.model.state_dict(), model.model.state_dict())


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.self_attn"])
def test_a_model_saves_when_only_a_part_was_quantised(tmp_path, part, monkeypatch):
    model, other = build("mixtral"), build("mixtral")
    codec.quantize_model(model.get_submodule(part), 2, **QUICK)
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert not hasattr(other, "hf_quantizer")
    monkeypatch.delitem(hf.quantizers.auto.AUTO_QUANTIZER_MAPPING, "fastkern")
    monkeypatch.delitem(hf.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "fastkern")
    with pytest.raises(RuntimeError, match="mismatched"):
        type(model).from_pretrained(tmp_path)


def test_a_model_saves_with_a_layer_that_was_put_in_by_hand(tmp_path):
    model = build("llama")
    model.lm_head = codec.QuantizedLinear.from_linear(model.lm_head, 2, **QUICK)
    assert not codec.quantize_model(model, 4, skip="*").quantized
    model.save_pretrained(tmp_path)
    assert_same(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_a_released_state_with_a_quantised_fp32_layer_loads():
    released, model = build("t5", torch.float16), build("t5", torch.float16)
    name = "encoder.block.0.layer.1.DenseReluDense.wo"
    layer = codec.QuantizedLinear.from_linear(released.get_submodule(name).float(), 2, **QUICK)
    released.set_submodule(name, layer)
    model.get_submodule(name).float()
    codec.quantize_model(released, 2, **QUICK)
    assert name in codec.quantize_model(model, 2, **QUICK).left
    model.load_state_dict(released.state_dict())
    assert_same(model.get_submodule(name).weight.data, layer.dequantize())


def test_layers_kept_in_fp32_stay_dense(tmp_path, device):
    model = load_quantized("t5", tmp_path / "dense", device, torch.float16)
    other = type(model).from_pretrained(tmp_path / "dense", device_map=device)
    left = codec.quantize_model(other, 4, **QUICK).left
    assert left["encoder.block.0.layer.1.DenseReluDense.wo"] == "the model keeps it in fp32"
    model.save_pretrained(tmp_path / "saved")
    loaded = type(model).from_pretrained(tmp_path / "saved", device_map=device)
    assert loaded.encoder.block[0].layer[1].DenseReluDense.wo.weight.dtype == torch.float32
    assert_same(logits(loaded), logits(other))


def test_another_dtype_leaves_the_packed_weights_alone(tmp_path):
    model = build("t5", torch.float32)
    codec.quantize_model(model, 4, **QUICK)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    for name in bits(model):
        assert_same(loaded.get_submodule(name).packed, model.get_submodule(name).packed)
    assert relative_error(logits(loaded), logits(model)) < 1e-4


@pytest.mark.gpu
def test_an_fp32_checkpoint_gets_16_bits_on_a_gpu(tmp_path):
    with pytest.warns(UserWarning, match="loaded in torch.bfloat16"):
        model = load_quantized("gpt2", tmp_path, "cuda", torch.float32)
    assert logits(model).dtype == torch.bfloat16


@pytest.mark.parametrize("kind", ["gpt2", "gpt_oss"])
def test_dequantize_gives_a_stock_model(kind, tmp_path):
    model = load_quantized(kind, tmp_path / "dense", "cpu", torch.float32)
    wanted = logits(model)
    model.dequantize().save_pretrained(tmp_path / "saved")
    assert "quantization_config" not in (tmp_path / "saved/config.json").read_text()
    for dense in (model, type(model).from_pretrained(tmp_path / "saved")):
        assert not bits(dense)
        assert relative_error(logits(dense), wanted) < 1e-9


@pytest.fixture
def folder(tmp_path):
    model = build("llama")
    codec.quantize_model(model, 2, ["self_attn", "lm_head"], **QUICK)
    model.save_pretrained(tmp_path)
    return tmp_path


def test_a_missing_tensor_is_an_error(folder):
    tensors = load_file(folder / "model.safetensors", backend="pread")
    del tensors["model.layers.0.mlp.up_proj.scales"]
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"lacks model\.layers\.0\.mlp\.up_proj\.scales"):
        hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "needs a newer fastkern"),
        ({"bits": 2}, "must list its layers"),
        ({"bits": {"blocks.0": 2}}, "has none of the checkpoint's quantised layers"),
        ({"bits": {"model.norm": 2}}, "but the model has LlamaRMSNorm"),
        ({"bits": {"model.layers.0.mlp.up_proj": 2}}, "mismatched|must have shape"),
    ],
)
def test_a_config_that_does_not_fit_is_an_error(folder, change, message):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= change
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises((ValueError, RuntimeError), match=message):
        hf.AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 8}, "bits must be 2, 3 or 4, got 8"),
        ({"bits": {"mlp": 2.5}}, r"bits\['mlp'\] must be 2, 3 or 4, got 2.5"),
        ({"bits": {"mlp": 2}}, "bits must cover every layer"),
        ({"skip": ["dwn_proj"]}, r"skip must name modules of the model, got \['dwn_proj'\]"),
        ({"beam": 0}, "beam must be"),
    ],
)
def test_bad_settings(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        load_quantized("llama", tmp_path, "cpu", **options)


@pytest.mark.slow
def test_a_process_without_fastkern_cannot_load_it(folder):
    code = "import sys, transformers as hf; hf.AutoModelForCausalLM.from_pretrained(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert done.returncode == 1
    assert "fastkern" in done.stderr
    assert "MISMATCH" in done.stderr
