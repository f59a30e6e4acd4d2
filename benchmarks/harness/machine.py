"""The facts that a measurement depends on."""

from __future__ import annotations

import functools
import importlib.util
import os
import platform
from importlib import metadata
from pathlib import Path

import torch

_NEURON_DEVICE = Path("/dev/neuron0")
_NEURON_NAME = Path("/sys/devices/virtual/neuron_device/neuron0/info/architecture/device_name")


def has_neuron() -> bool:
    """This does not start Neuron's runtime, so the process can still fork."""
    return _NEURON_DEVICE.exists() and importlib.util.find_spec("torch_neuronx") is not None


def seems_accelerated() -> bool:
    """A guess that is safe while asv imports the suite, when nothing may ask CUDA."""
    is_visible = Path("/dev/nvidiactl").exists() and os.environ.get("CUDA_VISIBLE_DEVICES") != ""
    return has_neuron() or (is_visible and torch.version.cuda is not None)


def default_device() -> torch.device:
    if has_neuron():
        importlib.import_module("torch_neuronx")
        return torch.device("neuron")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else ():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def package_version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "none"


@functools.cache
def series_facts() -> dict[str, str]:
    """What two results must share to belong to one series."""
    kind = default_device().type
    facts = {
        "device": torch.cuda.get_device_name() if kind == "cuda" else cpu_model(),
        "torch": str(torch.__version__),
        "triton": package_version("triton"),
    }
    if kind == "neuron":
        facts["device"] = _NEURON_NAME.read_text().strip() if _NEURON_NAME.exists() else "Neuron"
        facts |= {name: package_version(name) for name in ("torch-neuronx", "neuronx-cc")}
    return facts


def asv_facts() -> dict[str, str]:
    """`series_facts` as they stand in asv's results."""
    return {name: fact.replace(" ", "_") for name, fact in series_facts().items()}
