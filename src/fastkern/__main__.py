"""`python -m fastkern` runs each op once, and shows the path that it took and its error."""

from __future__ import annotations

import copy
import platform
import sys
from collections.abc import Callable
from functools import partial
from importlib import metadata
from typing import Any

import torch
from torch import Tensor

from fastkern._trials import Trial, trials
from fastkern.runtime import native

_MAX_ERROR = 0.01


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _run(call: Callable[..., Any], arguments: tuple[Any, ...], device: str, widen: bool) -> Tensor:
    def prepared(value: Any) -> Any:
        if not isinstance(value, Tensor | torch.nn.Module):
            return value
        value = copy.deepcopy(value).to(device)
        is_real = not isinstance(value, Tensor) or value.is_floating_point()
        return value.double() if widen and is_real else value

    result = call(*map(prepared, arguments))
    first: Tensor = result[0] if isinstance(result, tuple) else result
    return first


def _outcome(trial: Trial, device: str) -> tuple[str, float]:
    """The path that the op took, and its error."""
    found = _run(trial.call, trial.arguments, device, widen=False)
    wanted = _run(trial.reference, trial.arguments, "cpu", widen=True).double()
    path = "portable"
    if found.is_cuda:
        path = f"CUDA kernel, {'C++' if native.module() else 'Python'} launcher"
    return path, float((found.cpu().double() - wanted).norm() / wanted.norm())


@torch.no_grad()
def main() -> int:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    say = partial(print, flush=True)
    versions = (f"{name} {_version(name)}" for name in ("fastkern", "torch", "triton"))
    say(*versions, f"Python {platform.python_version()}", sep=", ")
    say("Device:", torch.cuda.get_device_name() if device == "cuda" else platform.machine())
    say("Errors are relative L2, of fp16 input against the reference in float64.\n")
    failures = 0
    for trial in trials():
        try:
            path, error = _outcome(trial, device)
            verdict = f"{error:.1e}" if error <= _MAX_ERROR else f"{error:.1e} FAILED"
        except Exception as fault:
            path, verdict = "none", f"{type(fault).__name__}: {fault} FAILED"
        failures += verdict.endswith("FAILED")
        say(f"{trial.name:44} {path}  {verdict}")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
