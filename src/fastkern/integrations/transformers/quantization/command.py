"""`python -m fastkern quantize`: from a causal language model to a quantised folder."""

from __future__ import annotations

import hashlib
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from tabulate import tabulate
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fastkern.codec import quantize_model
from fastkern.codec.bits import is_budget
from fastkern.codec.report import format_bytes
from fastkern.codec.targets import find_targets
from fastkern.integrations.transformers.quantization import corpus, text
from fastkern.integrations.transformers.quantization.encoding import head_names
from fastkern.integrations.transformers.quantization.output import Output
from fastkern.runtime.cache import written_aside
from fastkern.runtime.checks import as_device

_EVALUATION_TOKENS = 4096
_MAX_FILE_EVALUATION_TOKENS = 2**15
_MIN_TOKENS = 16
_HELD_OUT_SHARE = 8


def run(options: Namespace) -> None:
    if options.no_calibration and is_budget(options.bits):
        raise ValueError(f"--bits must be 2, 3 or 4 with --no-calibration, got {options.bits}")
    files = [path for path in (options.calibration, options.evaluation) if path]
    output = Output(options.output, options.overwrite, [Path(options.model), *files])
    default = "cuda" if torch.cuda.is_available() else "cpu"
    device = as_device("--device", options.device or default)
    if options.model.startswith(("/", ".")) and not Path(options.model).is_dir():
        raise FileNotFoundError(f"MODEL must be a folder or a name on the Hub, got {options.model}")
    config = AutoConfig.from_pretrained(options.model)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"MODEL must be dense, but {options.model} is quantised already")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError(f"MODEL must have a tokenizer, but {options.model} has no vocabulary")
    calibration, evaluation = _read_files(options, tokenizer, config.get_text_config())
    model = _load_dense(options, device)
    skip = [*options.skip, *([] if options.quantize_head else head_names(model))]
    if not find_targets(model, skip)[0]:
        raise ValueError("MODEL must have a layer to quantise outside --skip, got none")

    output.start()
    tokens = options.tokens or text.CALIBRATION_TOKENS
    if not calibration and not options.no_calibration:
        calibration = _own_text(model, tokenizer, tokens, options.seed, output.work)
    source = options.evaluation or options.calibration or "the dense model's own text"
    if not evaluation:
        count = min(tokens, _EVALUATION_TOKENS)
        evaluation = _own_text(model, tokenizer, count, options.seed + 1, output.work)
    report = quantize_model(
        model,
        options.bits,
        skip,
        calibration=calibration or None,
        epochs=options.epochs,
        device=device,
        checkpoint=output.work / "layers",
        beam=options.beam,
        seed=options.seed,
    )
    try:
        model.save_pretrained(output.draft)
    except SafetensorError as error:
        raise OSError(f"cannot write {output.path}: {error}") from error
    tokenizer.save_pretrained(output.draft)
    del model
    # What is measured is what was saved, and a folder that does not load is not published.
    saved = AutoModelForCausalLM.from_pretrained(output.draft).to(device)
    output.publish()
    print(f"{report}\n\nSaved {output.path}\n", flush=True)

    quality = text.evaluate(saved, _load_dense(options, device), evaluation)
    size = sum(file.stat().st_size for file in output.path.glob("*.safetensors"))
    rows = [
        ("size", format_bytes(report.bytes_before), format_bytes(size)),
        ("perplexity", f"{quality.dense_perplexity:.2f}", f"{quality.perplexity:.2f}"),
        ("KL, nats a token", "0", f"{quality.kl:.4f}"),
    ]
    print(tabulate(rows, ["", "before", "after"], tablefmt="plain", disable_numparse=True))
    count = sum(batch[:, 1:].numel() for batch in evaluation)
    print(f"Measured on {count} held-out tokens of {source}.")


def _load_dense(options: Namespace, device: torch.device) -> Any:
    """A model that would take over half of the GPU's free memory stays on the CPU."""
    try:
        model, loading = AutoModelForCausalLM.from_pretrained(
            options.model, dtype=options.dtype, output_loading_info=True
        )
    except SafetensorError as error:
        raise ValueError(f"a file of {options.model} is truncated or damaged ({error})") from error
    if missing := sorted(loading["missing_keys"]):
        raise ValueError(
            f"MODEL must hold all its weights, but lacks {len(missing)}, such as {missing[0]}"
        )
    if device.type != "cuda":
        return model
    if model.dtype == torch.float32:
        print("Using bfloat16, as quantised layers need 16 bits on a GPU.", file=sys.stderr)
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    torch.cuda.empty_cache()
    fits = 2 * model.get_memory_footprint() < torch.cuda.mem_get_info(device)[0]
    return model.to(device) if fits else model


def _read_files(
    options: Namespace, tokenizer: Any, config: Any
) -> tuple[list[Tensor], list[Tensor]]:
    """Batches to calibrate and to evaluate on. Those that no file gives are empty."""

    def read(path: Path, limit: int) -> list[int]:
        tokens = corpus.read_tokens(path, tokenizer, limit, options.field)
        if len(tokens) < _MIN_TOKENS:
            raise ValueError(f"{path} must hold {_MIN_TOKENS} tokens or more, got {len(tokens)}")
        return tokens

    wanted, calibration, evaluation = options.tokens or text.CALIBRATION_TOKENS, [], []
    if options.evaluation:
        evaluation = read(options.evaluation, _MAX_FILE_EVALUATION_TOKENS)
    if options.calibration:
        spare = 0 if evaluation else wanted // (_HELD_OUT_SHARE - 1)
        calibration = read(options.calibration, wanted + spare)
        if not evaluation:
            end = len(calibration) - len(calibration) // _HELD_OUT_SHARE
            calibration, evaluation = calibration[:end], calibration[end:]
        print(f"Calibrating on {len(calibration)} tokens.", file=sys.stderr)
    length = getattr(config, "max_position_embeddings", sys.maxsize)
    return (
        corpus.as_batches(calibration, tokenizer, length),
        corpus.as_batches(evaluation, tokenizer, length),
    )


def _own_text(model: Any, tokenizer: Any, tokens: int, seed: int, folder: Path) -> list[Tensor]:
    """Kept in `folder`: finished layers count only for the very same text."""
    key = repr((model.config.to_json_string(), model.name_or_path, tokens, seed))
    path = folder / f"text-{hashlib.sha256(key.encode()).hexdigest()[:16]}.safetensors"
    if not path.exists():
        batches = text.sample_text(model, tokenizer, tokens, seed)
        with written_aside(path) as draft:
            draft.write_bytes(save({str(i): batch.clone() for i, batch in enumerate(batches)}))
    stored = load(path.read_bytes())
    return [stored[str(i)] for i in range(len(stored))]
