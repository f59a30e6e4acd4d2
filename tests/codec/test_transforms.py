"""The ops and the layer under compilers, `vmap` and DTensors."""

import contextlib

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

from benchmarks.cases import codec_truth
from fastkern.codec import decode, fwht
from fastkern.codec.ops import MAX_TOKENS, PACKED_LINEAR
from tests.codec.support import assert_product, packed, random_layer, relative_error
from tests.distributed import fake_mesh

pytestmark = pytest.mark.unsanitized
grad_modes = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])


def check(layer, x, found):
    assert_product(found, x, codec_truth.weight(*layer.packed), layer.bias)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("example", [8, 200])
def test_export_with_a_length_that_crosses_the_switch(device, strict, example):
    model = nn.Sequential(random_layer(24, 32, device))
    x = torch.randn(2, 300, 32, device=device).half()
    sizes = ({0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)},)
    program = torch.export.export(
        model, (x[:, :example].clone(),), dynamic_shapes=sizes, strict=strict
    )
    for part in (x[:1, :2], x[:, : MAX_TOKENS // 2], x[:1, : MAX_TOKENS + 1], x):
        assert torch.equal(program.module()(part.contiguous()), model(part.contiguous()))


def test_one_compiled_graph_serves_both_sides_of_the_switch(device):
    torch.compiler.reset()
    layer = random_layer(24, 32, device).requires_grad_()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (5, MAX_TOKENS, MAX_TOKENS + 1, 200):
        x = torch.randn(tokens, 32, device=device).half().requires_grad_()
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            found = compiled(x)
        check(layer, x.detach(), found.detach())
        gradients = (torch.autograd.grad(y.sum(), (x, layer.bias)) for y in (found, layer(x)))
        torch.testing.assert_close(*gradients)


def test_the_dense_side_of_the_op_checks_and_fills_out(device):
    layer, x = random_layer(8, 8, device), torch.randn(200, 8, device=device).half()
    out = torch.zeros_like(x)
    with torch.autocast(device, torch.bfloat16):
        assert PACKED_LINEAR.eager(out, x, *layer.packed, layer.bias) is out
    check(layer, x, out)
    with pytest.raises(ValueError, match="out must not overlap x"):
        PACKED_LINEAR.eager(x, x, *layer.packed, None)
    with pytest.raises(ValueError, match="out must have shape"):
        PACKED_LINEAR.eager(out[1:], x, *layer.packed, None)


def test_gradients_reach_the_packed_scales_too(device):
    layer, x = (
        random_layer(8, 32, device).requires_grad_(),
        torch.randn(3, 32, device=device).half(),
    )
    row_scales = layer.row_scales.requires_grad_()
    layer(x).sum().backward()
    unscaled = codec_truth.weight(*layer.packed._replace(row_scales=torch.ones_like(row_scales)))
    assert relative_error(row_scales.grad, (x.double() @ unscaled.T).sum(0)) < 1e-6
    assert layer.bias.grad.tolist() == [3] * 8


def test_a_scale_never_recompiles(device):
    torch.compiler.reset()
    compiled = torch.compile(fwht, fullgraph=True, backend="aot_eager")
    x, upstream = (torch.randn(3, 16, device=device, requires_grad=n) for n in (True, False))
    for count in range(1, 11):
        # PyTorch takes a number as constant until it has changed once.
        with torch.compiler.set_stance("fail_on_recompile" if count > 2 else "default"):
            found = compiled(x, scale=count / 7)
        assert torch.equal(found, fwht(x=x, scale=count / 7))
        assert torch.equal(torch.autograd.grad(found, x, upstream)[0], fwht(upstream, count / 7))
    with pytest.raises(ValueError, match="scale must be finite in fp32"):
        compiled(x, scale=1e39)


def test_export_of_decode_and_fwht(device):
    class RotatedRows(nn.Module):
        def forward(self, codebooks, indices, scales):
            return fwht(decode(codebooks, indices, scales).view(-1, 512))

    short, long = (packed(rows, 2048, 2, device)[:3] for rows in (3, 5))
    groups = torch.export.Dim("groups")
    sizes = None, {1: 256 * groups}, {0: groups}
    exported = torch.export.export(RotatedRows(), short, dynamic_shapes=sizes).module()
    assert torch.equal(exported(*long), RotatedRows()(*long))


@grad_modes
@pytest.mark.parametrize("shape", [(3,), (3, 5), (3, 40), (2, 200)])
def test_layer_under_vmap(device, mode, shape):
    layer, x = random_layer(24, 32, device), torch.randn(*shape, 32, device=device).half()
    with mode():
        check(layer, x, torch.vmap(layer)(x))


@grad_modes
def test_ops_under_vmap(device, mode):
    x = torch.randn(16, 3, device=device, requires_grad=True)
    codebooks, indices, scales = packed(2, 2048, 2, device)[:3]
    with mode():
        assert torch.equal(torch.vmap(fwht, 1)(x), fwht(x.T.contiguous()))
        mapped = torch.vmap(decode, (None, None, 0))
        found = mapped(codebooks, indices, torch.stack([scales, -scales]))
    wanted = decode(codebooks, indices, scales)
    assert torch.equal(found, torch.stack([wanted, -wanted]))


@pytest.mark.parametrize("tokens", [4, 200])
def test_dtensors_stay_sharded_by_rows(device, tokens):
    layer, local = random_layer(24, 32, device), torch.randn(tokens, 32, device=device).half()
    with fake_mesh(device) as mesh:
        for function in (fwht, layer):
            found = function(DTensor.from_local(local, mesh, [Shard(0)]))
            assert (found.placements, len(found)) == ((Shard(0),), 2 * tokens)
            assert torch.equal(found.to_local(), function(local))
