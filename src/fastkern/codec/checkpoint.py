"""Keeps each finished layer on disk, so that an interrupted quantisation can go on."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save_file
from torch import Tensor

from fastkern.codec.encoder import PackedWeight
from fastkern.runtime.cache import written_aside


class Checkpoint:
    """A folder of packed layers. With no folder, it keeps nothing.

    A file's name is a digest of the layer's name and all that `inputs` holds, so a run never takes
    the layers of one with other weights, data or settings.
    """

    def __init__(self, folder: str | os.PathLike[str] | None, inputs: Iterable[object]) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._digest = hashlib.sha256()
        if self._folder is None:
            return
        self._folder.mkdir(parents=True, exist_ok=True)
        for value in inputs:
            if isinstance(value, Tensor):
                flat = value.detach().to_dense().flatten().contiguous()
                self._digest.update(flat.view(torch.uint8).numpy(force=True).data)
                value = value.dtype, value.shape
            self._digest.update(repr(value).encode())

    def _path(self, folder: Path, name: str) -> Path:
        digest = self._digest.copy()
        digest.update(name.encode())
        return folder / f"{digest.hexdigest()[:32]}.safetensors"

    def read(self, name: str) -> list[PackedWeight] | None:
        """None if the layer is not there, or not whole."""
        if self._folder is None:
            return None
        try:
            tensors = load(self._path(self._folder, name).read_bytes())
        except (FileNotFoundError, SafetensorError):
            return None
        return [
            PackedWeight(*(tensors[f"{number}.{field}"] for field in PackedWeight._fields))
            for number in range(len(tensors) // len(PackedWeight._fields))
        ]

    def write(self, name: str, packed: Sequence[PackedWeight]) -> None:
        if self._folder is None:
            return
        tensors = {
            f"{number}.{field}": tensor.to("cpu", copy=True)
            for number, weight in enumerate(packed)
            for field, tensor in weight._asdict().items()
        }
        with written_aside(self._path(self._folder, name)) as draft:
            save_file(tensors, draft)
