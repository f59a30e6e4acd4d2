"""Weights at 2, 3 or 4 bits by residual vector quantisation, and the Hadamard transform."""

from fastkern.codec.codebooks import default_codebooks
from fastkern.codec.encoder import PackedWeight, encode
from fastkern.codec.experts import QuantizedExperts
from fastkern.codec.format import BITS_PER_STAGE, CB_BITS, D_SUB
from fastkern.codec.model import quantize_model
from fastkern.codec.modules import QuantizedLinear
from fastkern.codec.offloading import allow_offloading
from fastkern.codec.ops import decode, fwht
from fastkern.codec.report import Report
from fastkern.codec.storage import load, save
from fastkern.codec.training import train_codebooks

__all__ = [
    "BITS_PER_STAGE",
    "CB_BITS",
    "D_SUB",
    "PackedWeight",
    "QuantizedExperts",
    "QuantizedLinear",
    "Report",
    "allow_offloading",
    "decode",
    "default_codebooks",
    "encode",
    "fwht",
    "load",
    "quantize_model",
    "save",
    "train_codebooks",
]
