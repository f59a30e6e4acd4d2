"""Loading never holds the dense model."""

import subprocess
import sys

import pytest
import torch

from fastkern import codec
from fastkern.codec.targets import find_targets, replace_layers
from tests.codec.support import packed
from tests.integrations.quantization.support import build

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# A first, tiny model makes the libraries import what they load lazily.
MEASURE = """
import gc, re, sys, torch, transformers as hf
import fastkern.integrations.transformers
from fastkern import codec

def kilobytes(field):
    return int(re.search(rf"{field}:\\s+(\\d+)", open("/proc/self/status").read())[1])

def load(folder):
    if sys.argv[1] != "codec":
        return hf.AutoModelForCausalLM.from_pretrained(f"{folder}/{sys.argv[1]}", device_map="cpu")
    config = hf.AutoConfig.from_pretrained(f"{folder}/whole")
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).bfloat16()
    return codec.load(model, f"{folder}/codec/model.safetensors")

load(sys.argv[2])
gc.collect()
before = kilobytes("VmRSS")
for tensor in load(sys.argv[3]).state_dict().values():
    tensor.max()
print(1024 * (kilobytes("VmHWM") - before))
"""


def save_three_ways(folder, **sizes):
    with torch.device("meta"):
        model = build("llama", attention_bias=False, **sizes)
    targets, _ = find_targets(model, ["lm_head"])
    layers = {t.name: t.replacement([packed(*t.weights[0].shape, 4, "cpu")]) for t in targets}
    replace_layers(model, layers)
    for module in model.modules():
        if not isinstance(module, codec.QuantizedLinear):
            module.to_empty(device="cpu", recurse=False)
    model.save_pretrained(folder / "whole")
    model.save_pretrained(folder / "sharded", max_shard_size="20MB")
    (folder / "codec").mkdir()
    codec.save(model, folder / "codec/model.safetensors")
    return folder


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 12}
    tiny = save_three_ways(tmp_path_factory.mktemp("tiny"))
    return tiny, save_three_ways(tmp_path_factory.mktemp("large"), vocab_size=8192, **sizes)


@pytest.mark.parametrize("way", ["whole", "sharded", "codec"])
def test_the_peak_is_little_more_than_the_files(folders, way):
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE, way, *folders]))
    size = sum(file.stat().st_size for file in (folders[1] / way).glob("*.safetensors"))
    print(f"{peak / size:.3f} times {size} bytes")
    assert 0.9 * size < peak < 1.25 * size
