"""Mixture-of-experts layers whose weights stay packed."""

from fastkern.codec.experts import samples as samples  # It registers the layer.
from fastkern.codec.experts.modules import QuantizedExperts

__all__ = ["QuantizedExperts"]
