"""golden.npz holds three tiny models with random weights, and their logits.

mamba-ssm's `MambaLMHeadModel` at e9594ce made them in fp32, with its own torch references in place
of its GPU kernels. Each `config` is the `config.json` that it saved.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

pytest.importorskip("transformers")

from fastkern.integrations.transformers import Mamba3Config, Mamba3ForCausalLM

CASES = ["siso", "mimo", "plain"]


def golden(case):
    """The text of its config.json, its state_dict, and its ids and logits."""
    with np.load(Path(__file__).with_name("golden.npz")) as file:
        own = {key.removeprefix(f"{case}/"): file[key] for key in file if key.startswith(case)}
    tensors = {key: torch.from_numpy(value) for key, value in own.items() if value.ndim}
    weights = {key[6:]: value for key, value in tensors.items() if key.startswith("param/")}
    return str(own["config"]), weights, tensors["ids"], tensors["logits"]


def golden_model(case, device="cpu"):
    """The model, and its ids and logits."""
    config, weights, ids, logits = golden(case)
    model = Mamba3ForCausalLM(Mamba3Config(**json.loads(config), pad_token_id=31))
    model.load_state_dict(weights)
    return model.to(device).eval(), ids.to(device), logits.to(device)


def cache_of(outputs):
    return outputs["cache"] if "cache" in outputs else outputs["past_key_values"]
