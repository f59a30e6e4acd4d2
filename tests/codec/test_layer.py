import copy

import pytest
import torch
from torch import nn

from benchmarks.cases import codec_truth
from benchmarks.harness import memory
from fastkern.codec import QuantizedLinear, quantize_model
from fastkern.codec.ops import MAX_TOKENS
from tests.codec.support import HALVES, TOKENS, Tiny, assert_product, random_layer, relative_error


def check(layer, x, call=None):
    assert_product(
        (layer if call is None else call)(x), x, codec_truth.weight(*layer.packed), layer.bias
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("bias", [False, True])
def test_stands_in_for_its_linear(device, dtype, bias):
    linear = nn.Linear(100, 37, bias, device, dtype)
    before = copy.deepcopy(linear)
    layer = QuantizedLinear.from_linear(linear, 4)
    assert (layer.in_features, layer.out_features, layer.bits) == (100, 37, 4)
    assert torch.equal(linear.weight, before.weight)
    assert relative_error(layer.dequantize(), linear.weight) < 0.008
    for shape in [(), (1,), (2, 3, 4), (MAX_TOKENS + 1,), (0,), (2, 0)]:
        x = torch.randn(*shape, 100, device=device, dtype=dtype)
        found, wanted = layer(x), linear(x)
        assert (found.shape, found.dtype) == (wanted.shape, dtype)
        assert not x.numel() or relative_error(found, wanted) < 0.015


@pytest.mark.parametrize("tokens", [3, 200])
def test_fp32_on_the_cpu(tokens):
    layer, x = random_layer(20, 70, "cpu", torch.float32), torch.randn(tokens, 70)
    exact, _ = codec_truth.product(x, codec_truth.weight(*layer.packed), layer.bias)
    assert relative_error(layer(x), exact) < 1e-12


def test_memory_is_its_bits_and_little_more():
    tensors = random_layer(2048, 2048, "cpu").state_dict().values()
    assert sum(tensor.nbytes for tensor in tensors) <= 1.05 * 2048 * 2048 * 2 / 8


def test_follows_autocast(device):
    layer, x = random_layer(20, 64, device), torch.randn(3, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        found = layer(x)
    assert_product(found, x.bfloat16(), codec_truth.weight(*layer.packed), layer.bias.bfloat16())


@pytest.mark.parametrize("tokens", [2, 200])
@pytest.mark.parametrize("dtype", HALVES)
def test_an_fp32_model_runs_under_autocast(device, dtype, tokens):
    model, ids = Tiny().to(device), TOKENS.repeat(tokens // 2).to(device)
    with torch.autocast(device, dtype):
        wanted = model(ids)
        quantize_model(model, 4, beam=4)
        found = model(ids)
    assert found.dtype == wanted.dtype == dtype
    assert 0 < relative_error(found, wanted) < 0.02
    found.float().sum().backward()
    assert model.embedding.weight.grad.isfinite().all()


def test_takes_the_keyword_of_nn_linear():
    layer, x = random_layer(8, 16, "cpu"), torch.randn(3, 16).half()
    assert torch.equal(layer(input=x), layer(x=x))
    with pytest.raises(TypeError, match="give x or input, got both"):
        layer(x, input=x)


@pytest.mark.parametrize("tokens", [1, 5, 200])
def test_gradients_reach_the_input_and_bias(device, tokens):
    layer = random_layer(20, 70, device).requires_grad_()
    x = torch.randn(tokens, 70, device=device).half().requires_grad_()
    layer(x).sum().backward()
    assert relative_error(x.grad, codec_truth.weight(*layer.packed).sum(0).expand_as(x)) < 1e-6
    assert layer.bias.grad.tolist() == [tokens] * 20


@pytest.mark.slow
@pytest.mark.unsanitized
def test_compiles(device):
    torch.compiler.reset()
    layer = random_layer(24, 96, device)
    compiled = torch.compile(layer, fullgraph=True)
    for tokens in (1, 5, 7, 200):
        check(layer, torch.randn(tokens, 96, device=device).half(), compiled)


@pytest.mark.parametrize("tokens", [1, 200])
def test_bad_input(device, tokens):
    layer, x = random_layer(8, 16, device), torch.ones(tokens, 16, device=device).half()
    with pytest.raises(ValueError, match=r"x must have shape \(\.\.\., 16\), got \(\d+, 15\)"):
        layer(x[:, 1:])
    with pytest.raises(TypeError, match=r"x must have dtype torch\.float16, got torch\.float32"):
        layer(x.float())
    with pytest.raises(ValueError, match=f"x must be on device {device}"):
        layer(x.to("meta"))
    with pytest.raises(TypeError, match="x must be a tensor, got list"):
        layer([1.0])
    with pytest.raises(TypeError, match=r"linear must be an nn\.Linear, got ReLU"):
        QuantizedLinear.from_linear(nn.ReLU(), 2)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 200])
def test_fp32_needs_autocast_on_a_gpu(tokens):
    layer = QuantizedLinear.from_linear(nn.Linear(8, 8, device="cuda"), 2)
    with pytest.raises(TypeError, match=r"x must have dtype .* got torch\.float32; .*autocast"):
        layer(torch.ones(tokens, 8, device="cuda"))


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 32, 200])
def test_graphs_and_memory(tokens):
    layer, x = random_layer(2048, 2048, "cuda"), torch.randn(tokens, 2048, device="cuda").half()
    layer(x)
    assert (memory.peak_bytes(lambda: layer(x)) < 2**19) == (tokens <= MAX_TOKENS)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = layer(layer(x) / 64)
    x.normal_()
    graph.replay()
    check(layer, layer(x) / 64, lambda _: result)


@pytest.mark.parametrize("tokens", [2, 300])
def test_training_keeps_no_dense_weight_for_the_backward_pass(device, tokens):
    layer, saved = random_layer(512, 64, device), []
    x = torch.randn(tokens, 64, device=device, dtype=torch.float16, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        y = layer(x)
    assert saved
    assert max(tensor.numel() for tensor in saved) < 512 * 64
    y[:, 7].sum().backward()
    torch.testing.assert_close(x.grad, layer.dequantize()[7].expand_as(x))
