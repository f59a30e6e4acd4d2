"""Folders as mamba-ssm and transformers save them, and initial values."""

import json

import pytest
import torch

from tests.integrations.mamba3.support import (
    CASES,
    Mamba3Config,
    Mamba3ForCausalLM,
    golden,
    golden_model,
)
from tests.mamba3.support import assert_near


def published(folder, case, dtype=torch.float32, without=None):
    """Two files, with a tied head under both its names, and fp32 for what is no `weight`."""
    config, weights, ids, logits = golden(case)
    weights = {k: v.to(dtype) if k.endswith("weight") else v for k, v in weights.items()}
    if json.loads(config)["tie_embeddings"]:
        weights["lm_head.weight"] = weights["backbone.embedding.weight"]
    weights.pop(without, None)
    (folder / "config.json").write_text(config)
    torch.save(weights, folder / "pytorch_model.bin")
    return weights, ids, logits


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_a_folder_of_mamba_ssm(tmp_path, device, case):
    _, ids, logits = published(tmp_path, case)
    model, report = Mamba3ForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (case != "plain")
    assert_near(model.to(device)(ids.to(device)).logits, logits, 1e-5)
    spared = {n for n, p in model.named_parameters() if hasattr(p, "_no_weight_decay")}
    assert {name.rpartition(".")[2] for name in spared} == {"dt_bias", "D"}


@pytest.mark.parametrize("saved_in", [torch.bfloat16, torch.float32])
def test_bf16_keeps_the_small_parameters_in_fp32(tmp_path, device, saved_in):
    _, ids, logits = published(tmp_path, "mimo", saved_in)
    options = {} if saved_in == torch.bfloat16 else {"dtype": torch.bfloat16}
    model = Mamba3ForCausalLM.from_pretrained(tmp_path, device_map=device, **options)
    for name, parameter in model.named_parameters():
        assert parameter.dtype == (torch.bfloat16 if name.endswith("weight") else torch.float32)
    assert_near(model(ids.to(device)).logits, logits, 3e-2)


@pytest.mark.parametrize("case", ["siso", "plain"])
def test_save_pretrained_round_trips_after_a_resize(tmp_path, case):
    from transformers import AutoModel, AutoModelForCausalLM

    model, ids, logits = golden_model(case)
    model.resize_token_embeddings(35, mean_resizing=False)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert_near(loaded(ids).logits[..., :32], logits, 1e-5)
    assert torch.equal(AutoModel.from_pretrained(tmp_path)(ids)[0], model.backbone(ids)[0])


def test_a_missing_parameter_is_initialised_alone(tmp_path):
    name = "backbone.layers.0.mixer.D"
    weights, _, _ = published(tmp_path, "siso", without=name)
    found = Mamba3ForCausalLM.from_pretrained(tmp_path).state_dict()
    assert found.pop(name).tolist() == [1, 1]
    assert all(torch.equal(value, weights[key]) for key, value in found.items())


def test_initial_values():
    config = Mamba3Config(d_model=64, d_intermediate=128, n_layer=4, vocab_size=250)
    model = Mamba3ForCausalLM(config)
    block = model.backbone.layers[1]
    assert model.lm_head.weight.shape == (256, 64)
    assert model.lm_head.weight.std().item() == pytest.approx(0.02, rel=0.05)
    for linear, bound in [
        (block.mixer.in_proj, 64**-0.5),
        (block.mlp.fc1, 64**-0.5),
        (block.mixer.out_proj, (128 * 4) ** -0.5),
        (block.mlp.fc2, (128 * 4) ** -0.5),
    ]:
        assert linear.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
    assert (block.mixer.dt_bias < -2).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attn_layer_idx": [1]}, "attn_layer_idx must be empty"),
        ({"ssm_cfg": {"layer": "Mamba2"}}, "must be 'Mamba3', got 'Mamba2'"),
        ({"ssm_cfg": {}}, "must be 'Mamba3', got 'Mamba1'"),
        ({"ssm_cfg": {"layer": "Mamba3", "headdim": 5}}, "headdim must divide"),
        ({"n_layer": 0}, "n_layer must be at least 1"),
    ],
)
def test_other_models_are_refused(tmp_path, changes, message):
    published(tmp_path, "siso")
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | changes))
    with pytest.raises(ValueError, match=message):
        Mamba3ForCausalLM.from_pretrained(tmp_path)


def test_blocks_offloaded_to_disk(tmp_path, device):
    pytest.importorskip("accelerate")
    model, ids, _ = golden_model("mimo", device)
    model.save_pretrained(tmp_path)
    places = dict.fromkeys(["lm_head", "backbone.embedding", "backbone.norm_f"], device)
    places |= {"backbone.layers.0": device, "backbone.layers.1": "disk"}
    loaded = Mamba3ForCausalLM.from_pretrained(
        tmp_path, device_map=places, offload_folder=tmp_path / "offload"
    )
    assert loaded.backbone.layers[1].mixer.D.is_meta
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    found, wanted = (torch.stack(m.generate(ids, **options).logits) for m in (loaded, model))
    assert_near(found, wanted, 1e-5)
