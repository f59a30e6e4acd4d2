"""The codec's planners: from operands and a `Gpu` to launches."""

from fastkern.codec.planning.decoding import decode, dequantize
from fastkern.codec.planning.grid_products import grid_linear, sibling_linear
from fastkern.codec.planning.hadamard import fwht
from fastkern.codec.planning.products import packed_linear

__all__ = ["decode", "dequantize", "fwht", "grid_linear", "packed_linear", "sibling_linear"]
