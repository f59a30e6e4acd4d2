"""Without a command, runs each op once, and shows the path that it took and its error."""

from __future__ import annotations

import argparse
import copy
import os
import platform
import sys
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm.auto import tqdm

from fastkern.codec.bits import OFFERED
from fastkern.codec.calibration.tuning import DEFAULT_EPOCHS
from fastkern.codec.format import ENTRIES
from fastkern.codec.search import DEFAULT_BEAM
from fastkern.runtime import native, registry

_MAX_ERROR = 0.01


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _in_float64(value: Any) -> Any:
    """A copy on the CPU."""
    if isinstance(value, list):
        return [_in_float64(item) for item in value]
    if not isinstance(value, Tensor | torch.nn.Module):
        return value
    value = copy.deepcopy(value).cpu()
    return value if isinstance(value, Tensor) and not value.is_floating_point() else value.double()


def _first(result: Any) -> Tensor:
    first: Tensor = result[0] if isinstance(result, tuple) else result
    return first


def _outcome(entry: registry.Entry, device: str) -> tuple[str, float]:
    """The path that the op took, and its error."""
    arguments = entry.arguments(registry.TensorFactory(entry.dtypes[0], device))
    wanted = _first(entry.reference(*map(_in_float64, arguments))).double()
    found = _first(entry.function(*arguments))
    path = "portable"
    if found.is_cuda:
        path = f"CUDA kernel, {'C++' if native.module() else 'Python'} launcher"
    return path, float((found.cpu().double() - wanted).norm() / wanted.norm())


@torch.no_grad()
def _check_ops() -> int:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    versions = (f"{name} {_version(name)}" for name in ("fastkern", "torch", "triton"))
    print(*versions, f"Python {platform.python_version()}", sep=", ")
    print("Device:", torch.cuda.get_device_name() if device == "cuda" else platform.machine())
    print("Errors are relative L2, of 16-bit input against the reference in float64.\n", flush=True)
    rows = []
    for entry in tqdm(registry.entries(), unit="op", leave=False, disable=None):
        try:
            path, error = _outcome(entry, device)
            verdict = f"{error:.1e}" if error <= _MAX_ERROR else f"{error:.1e} FAILED"
        except Exception as fault:
            path, verdict = "none", f"{type(fault).__name__}: {fault} FAILED"
        rows.append((entry.name, path, verdict))
    print(tabulate(rows, tablefmt="plain", disable_numparse=True))
    return int(any(verdict.endswith("FAILED") for _, _, verdict in rows))


def _number(kind: type[float], low: int, high: int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"expected {low} to {high}, got {text}")
        return kind(text)

    return number


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fastkern", description=__doc__)
    summary = "Quantise a causal language model of transformers. The same command resumes a run."
    commands = parser.add_subparsers(dest="command")
    quantize = commands.add_parser("quantize", help=summary, description=summary)
    add, source = quantize.add_argument, quantize.add_mutually_exclusive_group().add_argument
    add("model", metavar="MODEL", type=os.path.expanduser, help="a folder, or a name on the Hub")
    add("--output", metavar="FOLDER", type=_path, required=True, help="gets model and tokenizer")
    add("--overwrite", action="store_true", help="replace the model's folder at --output")
    bits = _number(float, OFFERED[0], OFFERED[-1])
    add("--bits", type=bits, default=4, help="per weight: 2, 3, 4 or a mean between (default: 4)")
    add("--skip", metavar="NAME", nargs="+", action="extend", default=[], help="modules to leave")
    add("--quantize-head", action="store_true", help="quantise the output head too, unless tied")
    source("--calibration", metavar="FILE", type=_path, help="UTF-8 text, or JSON Lines (.jsonl)")
    source("--no-calibration", action="store_true", help="quicker, and much less accurate")
    add("--evaluation", metavar="FILE", type=_path, help="text to measure on, in the same forms")
    add("--field", default="text", help="the key of the text in JSON Lines (default: text)")
    add("--tokens", type=_number(int, 16, 2**24), help="how many to calibrate on")
    add("--epochs", type=_number(int, 0, 1000), default=DEFAULT_EPOCHS, help="of tuning the scales")
    add("--beam", type=_number(int, 1, ENTRIES), default=DEFAULT_BEAM, help="paths kept per vector")
    add("--seed", type=_number(int, 0, 2**32), default=0, help="of the text and the rotation")
    add("--device", help="where the work is done (default: the GPU, if there is one)")
    dtypes = "auto", "bfloat16", "float16", "float32"
    add("--dtype", choices=dtypes, default="auto", help="of the layers that stay dense")
    return parser


def _quantize(options: argparse.Namespace) -> int:
    try:
        from fastkern.integrations.transformers.quantization import command

        command.run(options)
    except (ModuleNotFoundError, OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes the run.", file=sys.stderr)
        return 130
    return 0


def main(arguments: Sequence[str] = ()) -> int:
    options = _parser().parse_args(arguments)
    return _quantize(options) if options.command else _check_ops()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
