"""Fast inference kernels for PyTorch. Importing it registers `torch.ops.fastkern`."""

from fastkern import activation, codec, layout, mamba3, pruning

__all__ = ["activation", "codec", "layout", "mamba3", "pruning"]
