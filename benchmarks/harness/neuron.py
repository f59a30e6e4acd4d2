"""Keeps work that is meant for a Neuron device on it."""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def without_fallback(device_type: str) -> Iterator[None]:
    """On Neuron, raises if torch-neuronx ran any op of the block on the CPU, as it may."""
    if device_type != "neuron":
        yield
        return
    sdk = importlib.import_module("torch_neuronx")
    sdk.clear_op_tracking()
    yield
    # Ops run asynchronously, and one that fails on the device may fall back too.
    torch.neuron.synchronize()
    if names := sorted(set(sdk.get_fallback_ops())):
        raise RuntimeError(f"these ops fell back from Neuron to the CPU: {', '.join(names)}")
