import pytest
import torch

from benchmarks.cases.activation import FORWARD_OPS
from tests.activation.support import QUANT, blank_out, call, every_op, inputs_of, same_bits

GATED = [op for op in FORWARD_OPS if op != "gelu_quick"]


def mutate(op, *inputs, out):
    getattr(torch.ops.fastkern, op)(out, *inputs)


def assert_refused(op, inputs, out, error, message):
    """By the function and by `torch.ops`, again and again, and after a good call of that shape."""
    good = inputs_of(op, torch.randn(4, 16, device=inputs[0].device))
    tensors = [value for value in (*inputs, out) if torch.is_tensor(value)]
    before = [tensor.clone() for tensor in tensors]
    for _ in range(3):
        for route in (call, mutate):
            with pytest.raises(error, match=message):
                route(op, *inputs, out=out)
        call(op, *good, out=blank_out(op, good[0]))
    assert all(map(same_bits, tensors, before))


@pytest.mark.parametrize("op", GATED)
@pytest.mark.parametrize("shape", [(4, 17), ()])
def test_odd_width(device, op, shape):
    inputs = inputs_of(op, torch.randn(shape, device=device))
    out = blank_out(op, torch.empty(4, 16, device=device))
    assert_refused(op, inputs, out, ValueError, r"x must have an even last dimension, got shape \(")


@every_op
@pytest.mark.parametrize("dtype", [torch.int32, torch.float64, torch.bool, torch.complex64])
def test_unsupported_dtype(device, op, dtype):
    inputs = inputs_of(op, torch.ones(4, 16, dtype=dtype, device=device))
    out = blank_out(op, torch.empty(4, 16, device=device))
    assert_refused(op, inputs, out, TypeError, f"x must have dtype torch.float16 .* got {dtype}")


@every_op
def test_bad_out(device, op):
    inputs = inputs_of(op, torch.randn(4, 16, device=device))
    out = blank_out(op, inputs[0])
    for bad, error, message in [
        (out[:3], ValueError, r"out must have shape \(4, \d+\), got \(3, \d+\)"),
        (out.flatten(), ValueError, "out must have shape"),
        (out.half(), TypeError, f"out must have dtype {out.dtype}, got torch.float16"),
        (out[:1].expand_as(out), ValueError, "out must not overlap itself"),
        (out.as_strided(out.shape, (2, 1)), ValueError, "out must not overlap itself"),
    ]:
        assert_refused(op, inputs, bad, error, message)


@every_op
def test_out_on_another_device(device, op):
    inputs = inputs_of(op, torch.randn(4, 16, device=device))
    for other in {"cpu", "meta"} - {device}:
        with pytest.raises(ValueError, match=f"out must be on device {device}.*, got {other}"):
            call(op, *inputs, out=blank_out(op, inputs[0]).to(other))


@every_op
@pytest.mark.parametrize("start", [63, 64, 100, 127])
def test_out_overlapping_x(device, op, start):
    buffer = torch.randn(256, device=device)
    inputs = inputs_of(op, buffer[64:128].view(4, 16))
    like = blank_out(op, inputs[0])
    out = buffer[start:].view(like.dtype)[: like.numel()].view(like.shape)
    assert_refused(op, inputs, out, ValueError, "out must not overlap x")


def test_overlap_after_a_thousand_calls_with_the_same_strides(device):
    buffer = torch.randn(4, 32, device=device)
    x = buffer[:, :16]
    for _ in range(1000):
        call("silu_and_mul", x, out=buffer[:, 16:24])
    assert_refused("silu_and_mul", (x,), buffer[:, 12:20], ValueError, "out must not overlap x")


def test_bad_scale(device):
    x = torch.randn(4, 16, device=device)
    out, one = blank_out(QUANT, x), torch.ones(1, device=device)
    for scale, error, message in [
        (one.half(), TypeError, "scale must have dtype torch.float32, got torch.float16"),
        (one.repeat(2), ValueError, r"scale must have one element, got shape \(2,\)"),
        (one[:0], ValueError, "scale must have one element"),
        (out.view(torch.float32)[1, :1], ValueError, "out must not overlap scale"),
    ]:
        assert_refused(QUANT, (x, scale), out, error, message)
    with pytest.raises(TypeError, match="scale must be a tensor, got float"):
        call(QUANT, x, 0.5)
    with pytest.raises(ValueError, match="scale must be on device"):
        call(QUANT, x, torch.ones(1, device="cpu" if device == "cuda" else "meta"))


@pytest.mark.parametrize(
    ("op", "scalars", "message"),
    [
        ("fatrelu_and_mul", (torch.nan,), "threshold must be a number .* got nan"),
        (
            "fatrelu_and_mul",
            (1e39,),
            r"threshold must be a number in the range of fp32, got 1e\+39",
        ),
        ("swigluoai_and_mul", (torch.nan, 7.0), "alpha must be a number .* got nan"),
        ("swigluoai_and_mul", (torch.inf, 7.0), "alpha must be finite, got inf"),
        ("swigluoai_and_mul", (1.0, torch.nan), "limit must be a number .* got nan"),
        ("swigluoai_and_mul", (1.0, -1.0), r"limit must be at least 0, got -1\.0"),
    ],
)
def test_bad_scalars(device, op, scalars, message):
    x = torch.randn(4, 16, device=device)
    assert_refused(op, (x, *scalars), blank_out(op, x), ValueError, message)
    with pytest.raises(TypeError, match=r"must be of type .*loat, got Tensor"):
        call(op, x, blank_out(op, x))


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_not_a_dense_tensor(device):
    x = torch.randn(4, 16, device=device)
    call("silu_and_mul", x)
    for bad in (None, 2.0, x.tolist(), x.to_sparse(), torch.nested.nested_tensor([x, x])):
        with pytest.raises(TypeError, match=r"x must be a (dense )?tensor, got"):
            call("silu_and_mul", bad)
    with pytest.raises(TypeError, match="out must be a tensor, got int"):
        call("silu_and_mul", x, out=0)


@pytest.mark.parametrize("left", [0, 128])
def test_a_tensor_whose_storage_was_shrunk(device, left):
    x = torch.randn(4, 16, device=device)
    call("silu_and_mul", x)
    x.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=f"x needs a storage of 256 bytes, got {left}"):
        call("silu_and_mul", x)
