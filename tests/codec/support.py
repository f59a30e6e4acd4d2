import torch
from torch import nn

from benchmarks.cases import codec_truth
from benchmarks.harness import errors
from fastkern.codec import PackedWeight, QuantizedLinear, ops
from fastkern.runtime.op import Op

DEFINITIONS = {op.name: op for op in vars(ops).values() if isinstance(op, Op)}
HALVES = [torch.float16, torch.bfloat16]
TOKENS = torch.tensor([3, 7])


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 40)
        self.body = nn.Sequential(nn.Linear(40, 70), nn.LayerNorm(70), nn.Linear(70, 40))
        self.gate = nn.Linear(40, 40, bias=False)
        self.head = nn.Linear(40, 11, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        x = self.embedding(tokens)
        return self.head(x + self.body(x) * self.gate(x))


def call(op, *inputs, out=None):
    return DEFINITIONS[op].eager(out, *inputs)


def packed(rows, columns, stages, device, seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    return PackedWeight(*codec_truth.random_packed(rows, columns, stages, generator))


def packed_on_grid(rows, columns, stages, device, seed=0):
    return PackedWeight(*codec_truth.on_grid(packed(rows, columns, stages, device, seed)))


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
