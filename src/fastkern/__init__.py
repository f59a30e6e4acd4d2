"""Fast kernels for PyTorch. Importing it registers `torch.ops.fastkern`."""

from fastkern import activation, codec, layout, mamba3, pruning
from fastkern.runtime.warmup import warmup

__all__ = ["activation", "codec", "layout", "mamba3", "pruning", "warmup"]
