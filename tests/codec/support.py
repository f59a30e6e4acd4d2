import torch

from benchmarks import codec_truth
from benchmarks.harness import errors
from fastkern.codec import PackedWeight, QuantizedLinear, ops

DEFINITIONS = {op.name: op for op in vars(ops).values() if isinstance(op, ops.Op)}
HALVES = [torch.float16, torch.bfloat16]


def call(op, *inputs, out=None):
    return DEFINITIONS[op].eager(out, *inputs)


def packed(rows, columns, stages, device, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return PackedWeight(*codec_truth.random_packed(rows, columns, stages, generator))


def random_layer(rows, columns, device, dtype=torch.float16, stages=2):
    return QuantizedLinear(packed(rows, columns, stages, device), torch.randn(rows), dtype)


def assert_product(found, x, weight, bias=None):
    exact, size = codec_truth.product(x, weight, bias)
    assert_close(found, exact, x.dtype, codec_truth.PRODUCT_NOISE, size)


def assert_close(found, exact, dtype, noise=2e-6, size=None):
    """Within half an ULP plus `noise` times `size`, by default the root mean square of the row."""
    assert (found.shape, found.dtype) == (exact.shape, dtype)
    size = exact.square().mean(-1, keepdim=True).sqrt() if size is None else size
    allowed = 0.5 * errors.ulp(exact, dtype) + noise * size
    excess = ((found.double() - exact).abs() / allowed).nan_to_num(torch.inf)
    assert excess.max() <= 1, f"{excess.max():.3g} times the allowed error"


def relative_error(found, exact):
    return ((found.double() - exact.double()).square().sum() / exact.double().square().sum()).item()
