import pytest
import torch

from benchmarks.cases import activation as cases
from benchmarks.cases.activation_peers import EAGER
from benchmarks.harness import errors
from fastkern import activation
from fastkern.activation import ops

QUANT = cases.QUANT
FP8 = torch.float8_e4m3fn
DEFINITIONS = {op.name: op for op in vars(ops).values() if isinstance(op, ops.Op)}
FLOAT_OPS = [op for op in cases.FORWARD_OPS if op != QUANT]

every_op = pytest.mark.parametrize("op", cases.FORWARD_OPS)
every_float_op = pytest.mark.parametrize("op", FLOAT_OPS)
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16, torch.float32], ids=["fp16", "bf16", "fp32"]
)
every_16_bit_dtype = pytest.mark.parametrize(
    "dtype", [torch.float16, torch.bfloat16], ids=["fp16", "bf16"]
)
every_spread = pytest.mark.parametrize(
    ("mean", "deviation"),
    [
        (0, 0.1),
        (0, 4),
        *(pytest.param(mean, 1, marks=pytest.mark.slow) for mean in (0, 3, -3)),
    ],
)

VIEWS = {
    "padded rows": lambda new: new(5, 72)[:, :64],
    "odd row stride": lambda new: new(5, 67)[:, :64],
    "unaligned start": lambda new: new(321)[1:].view(5, 64),
    "half-aligned start": lambda new: new(324)[4:].view(5, 64),
    "every other column": lambda new: new(5, 128)[:, ::2],
    "transposed": lambda new: new(64, 5).T,
    "last token": lambda new: new(3, 7, 64)[:, -1:],
    "permuted batch": lambda new: new(2, 3, 4, 64).permute(2, 0, 1, 3)[::2],
    "broadcast rows": lambda new: new(1, 64).expand(5, 64),
    "broadcast columns": lambda new: new(5, 1).expand(5, 64),
}


def maker(dtype, device):
    return lambda *shape: torch.randn(shape, device=device).to(dtype)


def random_view(chance, shape, device):
    order = chance.sample(range(len(shape)), len(shape))
    cuts = [(chance.choice([0, 0, 1, 8]), chance.choice([1, 1, 1, 2])) for _ in shape]
    sizes = [start + step * size for (start, step), size in zip(cuts, shape, strict=True)]
    whole = torch.empty_permuted(sizes, order, dtype=torch.float16, device=device)
    return whole.normal_()[tuple(slice(start, None, step) for start, step in cuts)]


def every_value(dtype, device):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)


def joined(op, gate, up):
    """The `x` that holds these."""
    if op == "gelu_quick":
        return gate
    x = gate.new_empty(*gate.shape[:-1], 2 * gate.shape[-1])
    for view, values in zip(cases.gate_and_up(op, x), (gate, up), strict=True):
        view.copy_(values)
    return x


def inputs_of(op, x, scale=0.03):
    if op == QUANT:
        return x, torch.tensor([scale], device=x.device)
    return x, *cases.SCALARS.get(op, ())


def blank_out(op, x):
    shape = x.shape if op == "gelu_quick" else (*x.shape[:-1], x.shape[-1] // 2)
    return torch.full(shape, torch.nan, device=x.device).to(FP8 if op == QUANT else x.dtype)


def call(op, *inputs, out=None):
    if op.endswith("_backward"):
        return DEFINITIONS[op].eager(out, *inputs)
    return getattr(activation, op)(*inputs, out=out)


def eager_gradient(op, grad, x, *scalars):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(EAGER[op](x, *scalars), x, grad)[0]


def assert_right(op, result, inputs):
    """Within the documented tolerance, or in fp32 within what holds for a handful of elements."""
    if op.endswith("_backward"):
        truth = cases.gradient_truth(op.removesuffix("_backward"), *inputs)
    else:
        truth = cases.truth(op, *inputs)
    found = errors.measure(result, truth)
    if result.dtype == torch.float32:
        assert found.relative_l2 < 1e-6, found
        assert found.max_ulp < 400, found
    else:
        assert cases.tolerance_used(found, truth, eager=None) <= 1, found


def assert_at_most_twice_eagers_error(ours, eager, truth):
    found, allowed = errors.measure(ours, truth), errors.measure(eager, truth)
    assert found.max_ulp <= 2 * allowed.max_ulp
    assert found.mean_ulp <= 2 * allowed.mean_ulp
    assert found.relative_l2 <= 2 * allowed.relative_l2
    assert (ours - truth.values).abs().max() <= 2 * (eager - truth.values).abs().max()


def same_bits(first, second):
    return torch.equal(*(t.contiguous().flatten().view(torch.uint8) for t in (first, second)))
