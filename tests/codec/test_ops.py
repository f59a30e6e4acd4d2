"""`decode` and `fwht` as public functions."""

import pytest
import torch

from benchmarks.cases import codec_truth
from fastkern.codec import decode, fwht
from tests.codec.support import assert_close, packed


def test_fwht_is_orthonormal_by_default(device):
    x = torch.randn(2, 3, 128, device=device)
    out = torch.empty_like(x)
    assert fwht(x, out=out) is out
    assert_close(out, codec_truth.hadamard(x), torch.float32)
    torch.testing.assert_close(fwht(out), x)


def test_empty_input(device):
    codebooks, indices, scales = packed(1, 2048, 2, device)[:3]
    assert decode(codebooks, indices[:, :0], scales[:0]).shape == (0,)
    assert fwht(torch.empty(0, 8, device=device)).shape == (0, 8)


def test_gradients(device):
    x = torch.randn(3, 64, device=device, requires_grad=True)
    upstream = torch.randn_like(x)
    torch.testing.assert_close(torch.autograd.grad(fwht(x), x, upstream)[0], fwht(upstream))
    (slope,) = torch.autograd.grad(fwht(x).square().sum(), x, create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(slope, x, upstream)[0], 2 * upstream)
    codebooks, indices, scales = packed(2, 2048, 2, device)[:3]
    decode(codebooks, indices, scales.requires_grad_()).sum().backward()
    wanted = codec_truth.decode(codebooks, indices, torch.ones_like(scales)).view(2, -1)
    assert_close(scales.grad, wanted.sum(1, keepdim=True), torch.float16, noise=1e-4)


@pytest.mark.slow
@pytest.mark.unsanitized
def test_compiles_with_dynamic_shapes(device):
    def rotated_rows(*stored):
        return fwht(decode(*stored).view(-1, 512))

    compiled = torch.compile(rotated_rows, fullgraph=True, dynamic=True)
    for rows in (3, 5):
        stored = packed(rows, 2048, 2, device)[:3]
        assert torch.equal(compiled(*stored), rotated_rows(*stored))


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 576), (65536,)])
def test_fwht_refuses_other_widths(device, shape):
    with pytest.raises(ValueError, match="x must end in an axis whose size is a power of two"):
        fwht(torch.ones(shape, device=device))


def test_bad_input_writes_nothing(device):
    codebooks, indices, scales = packed(2, 2048, 3, device)[:3]
    out = scales.new_ones(4096)
    for call, error, message in [
        (lambda: decode(codebooks.float(), indices, scales, out), TypeError, "codebooks must have"),
        (lambda: decode(codebooks[:1], indices[:1], scales, out), ValueError, "codebooks must"),
        (lambda: decode(codebooks, indices[:2], scales, out), ValueError, "indices must have"),
        (lambda: decode(codebooks, indices[:, 1:], scales, out), ValueError, "indices must have"),
        (lambda: decode(codebooks, indices.int(), scales, out), TypeError, "indices must have"),
        (lambda: decode(codebooks, indices, scales[:1], out), ValueError, "scales must have"),
        (lambda: decode(codebooks, indices, scales, out[1:]), ValueError, "out must have shape"),
        (lambda: fwht(out.double()), TypeError, "x must have dtype"),
        (lambda: fwht(out * 2, torch.nan, out), ValueError, "scale must be finite"),
        (lambda: fwht(out, out=out), ValueError, "out must not overlap x"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert (out == 1).all()
