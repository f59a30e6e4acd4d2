"""The import path of `Mamba3Mixer` that version 0.1.0 wrote into pickles."""

from fastkern.mamba3.modules import Mamba3Mixer

__all__ = ["Mamba3Mixer"]
