"""The Mamba-3 mixer: SISO and MIMO, prefill and decode."""

from fastkern.mamba3 import samples  # noqa: F401  (It registers the mixer's calls.)
from fastkern.mamba3.cache import Mamba3Cache
from fastkern.mamba3.drop_in import Mamba3
from fastkern.mamba3.modules import Mamba3Mixer
from fastkern.mamba3.neuron.mixer import NeuronMamba3Mixer

__all__ = ["Mamba3", "Mamba3Cache", "Mamba3Mixer", "NeuronMamba3Mixer"]
