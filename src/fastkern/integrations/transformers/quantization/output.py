"""The command's output folder, which appears whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from pathlib import Path


class Output:
    """Checks the destination at once. Writes nothing until `start`.

    Attributes:
        path: The destination.
        work: A folder beside it, which keeps what an interrupted run has done.
        draft: Where the model is saved before `publish`.
    """

    def __init__(self, path: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
        self.path, self._overwrite = path.resolve(), overwrite
        self.work = self.path.parent / f".{self.path.name}.fastkern-partial"
        self.draft = self.work / "draft"
        for each in (*inputs, Path.cwd()):
            if each.exists() and each.resolve().is_relative_to(self.path):
                raise ValueError(f"--output must not be or hold {each}, got {path}")
        self._check()

    def _check(self) -> None:
        if self.path.is_file():
            raise NotADirectoryError(f"--output must name a folder, got the file {self.path}")
        if not self.path.exists() or not any(self.path.iterdir()):
            return
        if not ((self.path / "config.json").is_file() and any(self.path.glob("*.safetensors"))):
            raise FileExistsError(f"{self.path} holds files but no model; choose another --output")
        if not self._overwrite:
            raise FileExistsError(f"{self.path} exists; pass --overwrite to replace all it holds")

    def start(self) -> None:
        self.work.mkdir(parents=True, exist_ok=True)
        if self.draft.exists():
            shutil.rmtree(self.draft)
        self.draft.mkdir()

    def publish(self) -> None:
        self._check()
        for path in (each for each in self.draft.rglob("*") if each.is_file()):
            # safetensors makes its files private; these should be like any other.
            shutil.copymode(self.draft / "config.json", path)
            with path.open("rb") as file:
                os.fsync(file.fileno())
        previous = self.work / "previous"
        if self.path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            self.path.rename(previous)
        try:
            self.draft.rename(self.path)
        finally:
            if previous.exists() and not self.path.exists():
                previous.rename(self.path)
        shutil.rmtree(self.work)
