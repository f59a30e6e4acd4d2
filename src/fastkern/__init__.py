"""Fast inference kernels for PyTorch. Importing it registers `torch.ops.fastkern`."""

from fastkern import activation, codec, layout

__all__ = ["activation", "codec", "layout"]
