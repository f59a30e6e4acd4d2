"""Trains a small Mamba-3 language model on the bytes of a text, saves it, and generates from it.

Needs fastkern's extra [transformers]. The default text is the first three chapters of Lewis
Carroll's "Alice's Adventures in Wonderland" (1865), which is in the public domain.
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

from fastkern.integrations.transformers import Mamba3Config, Mamba3ForCausalLM

WINDOW = 64
PROMPTS = ("Alice was ", "said the ")
PADDING = 0


def windows(text: bytes) -> list[dict[str, torch.Tensor]]:
    rows = torch.tensor(list(text)).unfold(0, WINDOW, WINDOW // 2)
    return [{"input_ids": row, "labels": row} for row in rows]


def train(text: bytes, steps: int, folder: str) -> None:
    config = Mamba3Config(
        d_model=64,
        d_intermediate=128,
        n_layer=2,
        vocab_size=256,
        ssm_cfg={"d_state": 32, "headdim": 32},
        pad_token_id=PADDING,
    )
    arguments = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=1e-2,
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to=[],
    )
    cut = len(text) * 9 // 10
    seen, held_out = windows(text[:cut]), windows(text[cut:])
    trainer = Trainer(Mamba3ForCausalLM(config), arguments, None, seen, held_out)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    print(f"Held-out loss: {before:.2f} before, {trainer.evaluate()['eval_loss']:.2f} after")
    trainer.save_model()


def generate(folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
    width = max(map(len, PROMPTS))
    padded = [list(prompt.encode().rjust(width, bytes([PADDING]))) for prompt in PROMPTS]
    ids = torch.tensor(padded, device=model.device)
    options = {"max_new_tokens": 60, "do_sample": True, "temperature": 0.6}
    for row in model.generate(ids, attention_mask=ids != PADDING, **options):
        print(repr(bytes(row[row != PADDING].tolist()).decode(errors="replace")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, default=Path(__file__).with_name("alice.txt"))
    parser.add_argument("--steps", type=int, default=200, help="batches to train on")
    options = parser.parse_args()
    if not options.text.is_file() or options.text.stat().st_size < 10 * WINDOW:
        parser.error(f"--text must be a file of {10 * WINDOW} bytes or more, got {options.text}")
    if options.steps < 1:
        parser.error(f"--steps must be at least 1, got {options.steps}")
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        train(options.text.read_bytes(), options.steps, folder)
        generate(folder)


if __name__ == "__main__":
    main()
