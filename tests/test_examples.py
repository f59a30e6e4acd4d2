import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(name, *arguments):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.mark.slow
def test_quantize_llm(tmp_path):
    transformers = pytest.importorskip("transformers")
    try:
        transformers.AutoConfig.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    text = tmp_path / "text"
    text.write_text((EXAMPLES / "alice.txt").read_text()[:1000])
    flags = "--layers=1", "--bits=2", "--tokens=2", "--sample=16"
    output = run("quantize_llm.py", *flags, "--text", text)
    assert "Quantised 7 linear layers\nLeft lm_head: tied to" in output
    assert re.search(r"2 bits: 57\.\d MB, perplexity \d.*\n  'The capital of France is.", output)


@pytest.mark.slow
def test_prune_between_layers():
    output = run("prune_between_layers.py")
    padded, alone = re.findall(r"(?:padded|alone): (.*)", output)
    assert padded == alone
    counts = re.findall(r"after layer \d: \[(\d+), \d+\]", output)
    assert len(counts) == 4
    assert all(0.5 < b / a < 0.75 for a, b in pairwise([196, *map(int, counts)]))
