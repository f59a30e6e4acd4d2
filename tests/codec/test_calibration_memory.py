"""What calibration keeps on its device, with copies on the CPU standing in for a GPU's."""

from contextlib import contextmanager

import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

from fastkern import codec
from fastkern.codec.calibration import blocks


def test_a_block_is_freed_before_the_next_one_comes(monkeypatch):
    move, copies, held_at_once = blocks._moved, [], []

    @contextmanager
    def copy(tensors, device):
        tensors = list(tensors)
        with move(tensors, device):
            for tensor in (each for each in tensors if each.shape == (7, 7)):
                tensor.data = tensor.data.clone()
                copies.append(StorageWeakRef(tensor.untyped_storage()))
                held_at_once.append(sum(not each.expired() for each in copies))
            yield

    monkeypatch.setattr(blocks, "_moved", copy)
    layers = [nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)) for _ in range(2)]
    for layer in layers:
        layer.register_buffer("ballast", torch.zeros(7, 7))
    batches = list(torch.randn(2, 64, 32))
    codec.quantize_model(nn.Sequential(*layers), 3.5, calibration=batches, epochs=0, beam=1)
    assert max(held_at_once) == 1
