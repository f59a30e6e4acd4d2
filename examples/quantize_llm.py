"""Calibrates and quantises a language model, saves it, and tries it in a new process.

Needs `pip install transformers`. The default text is the first three chapters of Lewis Carroll's
"Alice's Adventures in Wonderland" (1865), which is in the public domain.
"""

from __future__ import annotations

import argparse
import copy
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fastkern import codec
from fastkern.integrations.transformers import Quality, evaluate, sample_text

WINDOW = 1024
PROMPT = "The capital of France is"


def runnable(model: nn.Module) -> nn.Module:
    # Few CPUs multiply quickly in bf16.
    return (model.cuda() if torch.cuda.is_available() else model.float()).eval()


def windows(options: argparse.Namespace) -> list[Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    text = options.text.read_text(encoding="utf-8-sig")
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    return list(tokens.split(WINDOW, 1))


@torch.no_grad()
def rounded_to_nearest(model: nn.Module, names: list[str], bits: int) -> nn.Module:
    """A copy in which each row has 2**bits even steps from its least weight to its greatest."""
    model = runnable(copy.deepcopy(model))
    for name in names:
        weight = model.get_submodule(name).weight
        low, high = weight.float().aminmax(dim=1, keepdim=True)
        step = ((high - low) / (2**bits - 1)).clamp(min=1e-30)
        weight.copy_(((weight - low) / step).round() * step + low)
    return model


def load_dense(options: argparse.Namespace) -> nn.Module:
    model = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.bfloat16, **options.overrides
    )
    return model.cuda() if torch.cuda.is_available() else model


def load_and_try(path: Path, options: argparse.Namespace) -> tuple[Quality, str]:
    config = AutoConfig.from_pretrained(options.model, **options.overrides)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = runnable(codec.load(model, path))
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    prompt = tokenizer(PROMPT, return_tensors="pt").to(model.device)
    (tokens,) = model.generate(**prompt, max_new_tokens=options.tokens, do_sample=False)
    return evaluate(model, load_dense(options), windows(options)), tokenizer.decode(tokens)


def report(
    bits: int,
    model: nn.Module,
    calibration: list[Tensor] | None,
    options: argparse.Namespace,
    folder: Path,
) -> None:
    packed, path, baseline = copy.deepcopy(model), folder / f"{bits}.safetensors", ""
    if bits < 16:
        outcome = codec.quantize_model(packed, bits, calibration=calibration)
        print(outcome)
        rounded = rounded_to_nearest(model, outcome.quantized, bits)
        nearest = evaluate(rounded, model, windows(options))
        baseline = f" (round to nearest: {nearest.perplexity:.4g}, KL {nearest.kl:.3g})"
    codec.save(packed, path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        found, text = new_process.submit(load_and_try, path, options).result()
    size = path.stat().st_size / 1e6
    quality = f"perplexity {found.perplexity:.4g}, KL {found.kl:.3g}"
    print(f"{bits} bits: {size:.1f} MB, {quality}{baseline}\n  {text!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--bits", type=int, nargs="+", choices=(16, 4, 3, 2), default=(16, 4, 3, 2))
    add("--layers", type=int, help="keep only the first few layers, for a quick try")
    add("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    add("--tokens", type=int, default=24, help="how many to generate")
    add("--sample", type=int, default=24576, help="tokens of its own to calibrate on; 0 for none")
    add("--keep", type=Path, metavar="FOLDER", help="an existing folder for the saved models")
    options = parser.parse_args()
    options.overrides = {"num_hidden_layers": options.layers} if options.layers else {}

    model, calibration = load_dense(options), None
    if options.sample and min(options.bits) < 16:
        tokenizer = AutoTokenizer.from_pretrained(options.model)
        calibration = sample_text(model, tokenizer, options.sample)
    with tempfile.TemporaryDirectory() as scratch:
        for bits in options.bits:
            report(bits, model, calibration, options, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
