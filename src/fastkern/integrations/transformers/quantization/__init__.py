"""Quantised models. Importing this registers the method `fastkern` with transformers."""

from fastkern.integrations.transformers.quantization import quantizer  # noqa: F401
from fastkern.integrations.transformers.quantization.config import FastkernConfig
from fastkern.integrations.transformers.quantization.text import Quality, evaluate, sample_text

__all__ = ["FastkernConfig", "Quality", "evaluate", "sample_text"]
