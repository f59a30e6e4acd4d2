"""`python -m fastkern` runs each op once, and shows the path that it took and its error."""

from __future__ import annotations

import copy
import platform
import sys
from importlib import metadata
from typing import Any

import torch
from tabulate import tabulate
from torch import Tensor
from tqdm.auto import tqdm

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
def main() -> int:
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


if __name__ == "__main__":
    sys.exit(main())
