"""The path under which released pickles name the layer."""

from fastkern.codec.modules import QuantizedLinear

__all__ = ["QuantizedLinear"]
