"""A layer's tensors are its own, and stay where they are. CUDA graphs hold their addresses."""

import copy
import pickle

import pytest
import torch
from torch import nn

from fastkern import codec
from tests.codec.support import packed, random_layer


def quantized(device):
    model = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 8)).to(device, torch.float16)
    codec.quantize_model(model, 3, beam=1)
    return model


def places(module):
    """Holding the tensors keeps their ids and addresses from being used again."""
    tensors = module.state_dict(keep_vars=True).values()
    return list(tensors), [(id(tensor), tensor.data_ptr()) for tensor in tensors]


def assert_same_state(module, state):
    torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("copied", [False, True], ids=["built", "deep-copied"])
@pytest.mark.parametrize(
    "change",
    [
        lambda model, device: model.to(device),
        lambda model, device: model.half(),
        lambda model, device: model.load_state_dict(model.state_dict()),
        lambda model, device: model.load_state_dict(quantized("cpu").state_dict()),
        lambda model, device: model[0].load_state_dict(
            random_layer(64, 64, device, stages=3).state_dict()
        ),
    ],
    ids=["to", "half", "own state", "other state", "other codebooks"],
)
def test_storage_stays_put(device, copied, change):
    model = copy.deepcopy(quantized(device)) if copied else quantized(device)
    _held, before = places(model)
    change(model, device)
    assert places(model)[1] == before


@pytest.mark.parametrize(
    "cast", [nn.Module.bfloat16, nn.Module.double, lambda layer: layer.type(torch.float32)]
)
def test_a_cast_leaves_the_packed_weight_where_and_as_it_was(device, cast):
    layer = random_layer(8, 16, device)
    tensors, values = layer.packed, copy.deepcopy(layer.packed)
    assert cast(layer).bias.dtype != torch.float16
    assert all(now is before for now, before in zip(layer.packed, tensors, strict=True))
    torch.testing.assert_close(layer.packed, values, rtol=0, atol=0)


def test_a_cast_and_a_move_keep_the_weight(device):
    layer = codec.QuantizedLinear.from_linear(nn.Linear(16, 8), 3)
    wanted = [tensor.to(device, copy=True) for tensor in layer.packed]
    layer.to(device, torch.bfloat16)
    torch.testing.assert_close(list(layer.packed), wanted, rtol=0, atol=0)
    assert layer(torch.ones(16, device=device).bfloat16()).dtype == torch.bfloat16


def from_one_weight():
    weight = packed(64, 64, 3, "cpu")
    return nn.Sequential(*(codec.QuantizedLinear(weight, torch.ones(64), torch.half) for _ in "ab"))


def from_a_pickle_with_shared_codebooks():
    model = quantized("cpu")
    model[1].codebooks = model[0].codebooks
    for layer in model:
        del layer._owns_codebooks
    return pickle.loads(pickle.dumps(model))


def assigned_a_state_with_shared_codebooks():
    state, model = quantized("cpu").state_dict(), quantized("cpu").to("meta")
    model.load_state_dict(state | {"1.codebooks": state["0.codebooks"]}, assign=True)
    return model


@pytest.mark.parametrize(
    "build",
    [
        lambda: quantized("cpu"),
        from_one_weight,
        from_a_pickle_with_shared_codebooks,
        assigned_a_state_with_shared_codebooks,
    ],
)
def test_loading_or_moving_a_layer_leaves_the_others_alone(build):
    layer, other = build()
    source, x = random_layer(64, 64, "cpu", stages=3), torch.randn(64).half()
    source.codebooks.neg_()
    (_held, before), state = places(other), copy.deepcopy(other.state_dict())
    layer.load_state_dict(source.state_dict())
    assert torch.equal(layer(x), source(x))
    layer.share_memory().to("meta")
    assert places(other)[1] == before
    assert_same_state(other, state)


@pytest.mark.gpu
@pytest.mark.unsanitized
@pytest.mark.parametrize("tokens", [1, 5, 200])
@torch.no_grad()
def test_a_captured_graph_survives_to_and_load_state_dict(tokens):
    original, other = quantized("cuda"), quantized("cuda")
    other[0].codebooks.neg_()
    model, x = copy.deepcopy(original), torch.randn(tokens, 64, device="cuda").half()
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(x)
    for change, source in [
        (lambda: model.to("cuda"), original),
        (lambda: model.load_state_dict(original.state_dict()), original),
        (lambda: model.load_state_dict(other.state_dict()), other),
    ]:
        change()
        # These would take the place of any freed codebooks.
        _fillers = [torch.full_like(model[0].codebooks, torch.nan) for _ in range(256)]
        graph.replay()
        torch.testing.assert_close(result, source(x), rtol=0, atol=0 if tokens < 200 else 4e-3)
