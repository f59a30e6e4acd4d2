import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fastkern import codec
from fastkern.codec import QuantizedLinear
from tests.codec.support import relative_error

pytestmark = pytest.mark.filterwarnings("ignore:writing to a quantised weight")


@pytest.fixture
def layer(device):
    return QuantizedLinear.from_linear(nn.Linear(64, 24, device=device), 4, beam=4, seed=5)


def assert_same(found, wanted):
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_metadata_does_not_build_it(layer, monkeypatch):
    monkeypatch.delattr(QuantizedLinear, "dequantize")
    weight = layer.half().weight
    assert isinstance(weight, torch.Tensor)
    assert (weight.dtype, weight.shape, weight.device) == (torch.half, (24, 64), layer.signs.device)
    assert (weight.size(1), weight.ndim, weight.numel(), len(weight)) == (64, 2, 1536, 24)
    assert (weight.is_cuda, weight.is_meta) == (layer.signs.is_cuda, False)
    assert not weight.requires_grad


def through_data(weight):
    other = nn.Parameter(torch.empty(0, device=weight.device))
    other.data = weight.data
    return other


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize(
    "read",
    [
        lambda w: w,
        lambda w: w.T[3:].float().contiguous(),
        lambda w: torch.cat([w, w]),
        lambda w: F.linear(w, weight=w),
        lambda w: w.max(1).values,
        lambda w: w.tolist(),
        lambda w: w.cpu().numpy(),
        lambda w: pickle.loads(pickle.dumps(w)),
        copy.deepcopy,
        lambda w: torch.vmap(lambda row: w @ row)(w.clone()),
        torch.tensor,
        nn.Parameter,
        through_data,
    ],
)
def test_reading_gives_the_values(layer, read):
    assert_same(read(layer.weight), read(layer.dequantize()))


def test_copies_are_plain_and_leave_the_layer_alone(layer):
    before = layer.dequantize()
    parameter, clone = nn.Parameter(layer.weight), layer.weight.clone()
    assert (type(parameter), type(clone)) == (nn.Parameter, torch.Tensor)
    assert parameter.requires_grad
    parameter.data += 1
    clone += 1
    assert_same(layer.dequantize(), before)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data += 0.25",
        "layer.weight += 0.25",
        "layer.weight.data = layer.weight.flip(0)",
        "layer.weight.data.copy_(layer.weight.flip(0))",
        "layer.weight[3] = 1",
        "layer.weight.detach().T[5:].mul_(3)",
        "layer.weight.chunk(2)[1].zero_()",
        "torch.add(layer.weight, 1, out=layer.weight)",
        "nn.init.eye_(layer.weight)",
        "weight = layer.weight; weight.add_(0.25); weight.neg_()",
    ],
)
def test_a_write_takes_effect(layer, write, mode):
    dense = nn.Linear(64, 24, device=layer.weight.device).requires_grad_(False)
    dense.weight.copy_(layer.weight)
    kept = layer.signs.clone(), layer.indices.data_ptr()
    with mode():
        for each in (layer, dense):
            exec(write, {"layer": each, "torch": torch, "nn": nn})
    assert relative_error(layer.dequantize(), dense.weight) < 0.02
    assert_same((layer.signs, layer.indices.data_ptr()), kept)


def test_a_change_below_the_rounding_error_survives(device):
    # Calibration gives the rows' scales both signs.
    packed = codec.encode(torch.randn(128, 128, device=device), 3, hessian=torch.eye(128))
    layer, other = (QuantizedLinear(packed, None, torch.float32) for _ in range(2))
    for _ in range(3):
        before = layer.dequantize()
        change = 0.03 * before.std() * torch.randn_like(before)
        with pytest.warns(UserWarning, match="encodes it again"):
            layer.weight.data += change
        kept = ((layer.dequantize() - before) * change).sum() / change.square().sum()
        assert kept.item() == pytest.approx(1, abs=0.15)
    assert torch.equal(other.codebooks.cpu(), codec.default_codebooks(3))


def test_writing_the_same_values_changes_nothing(layer):
    before = copy.deepcopy(layer.state_dict())
    layer.weight.data += 0
    layer.weight = layer.dequantize()
    assert_same(layer.state_dict(), before)


def test_other_writes_raise(layer):
    before = layer.dequantize()
    with pytest.raises(ValueError, match="weight must be finite"):
        layer.weight[0, 0] = torch.nan
    with pytest.raises(ValueError, match="keeps its shape, dtype and device"):
        layer.weight.data = before.half()
    with pytest.raises(TypeError, match="weight cannot be a parameter"):
        layer.weight = nn.Parameter(before)
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        nn.Parameter(before.clone()).data = layer.weight
    assert_same(layer.dequantize(), before)
    with pytest.raises(ValueError, match="read-only"):
        layer.cpu().weight.numpy()[0] = 1
    stale = layer.weight.data
    layer.weight.neg_()
    with pytest.raises(RuntimeError, match="has changed since this weight was read"):
        stale += 1


def test_a_weight_keeps_its_values_when_the_layer_is_loaded_or_moved(layer):
    wanted, before = layer.dequantize(), layer.weight
    layer.load_state_dict(layer.state_dict() | {"row_scales": 2 * layer.row_scales})
    assert_same(before, wanted)
    before = layer.weight
    layer.to("meta")
    assert_same(before, 2 * wanted)


def test_an_array_that_is_a_copy_can_be_written(layer):
    assert np.asarray(layer.cpu().weight, dtype=np.float64).flags.writeable


def test_a_weight_shows_the_shape_that_it_was_given_in_place(layer):
    weight = layer.weight
    weight.t_()
    assert weight.shape == (64, 24)


@torch.inference_mode()
def test_inference_mode_never_hands_out_the_stand_in(layer):
    other = layer.dequantize().zero_()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        other.data = layer.weight
    other.data = layer.weight.data
    assert_same(other, layer.dequantize())


def test_resetting_a_models_parameters_spares_the_packed_weight(layer):
    before = layer.dequantize()
    layer.reset_parameters()
    assert_same(layer.dequantize(), before)


def compiled(source, layer, fullgraph):
    torch.compiler.reset()
    names = {"layer": layer, "torch": torch, "F": F, "checkpoint": checkpoint, "__name__": __name__}
    exec(f"def function(x): {source}", names)
    return names["function"], torch.compile(
        names["function"], backend="aot_eager", fullgraph=fullgraph
    )


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    "write",
    [
        "layer.weight.data += x",
        "layer.weight += x",
        "layer.weight = x",
        "layer.weight.data[3] = 1",
        "layer.weight[3:] = x[3:]",
        "layer.weight.T.chunk(2)[1].zero_()",
        "torch.add(x, 1, out=layer.weight)",
        "torch.nn.init.eye_(layer.weight)",
        "w = layer.weight; print(); w += x",
        "w = layer.weight.data[3]; print(); w += 1",
    ],
)
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_write_takes_effect_or_raises(layer, write, fullgraph):
    before, other = layer.dequantize(), copy.deepcopy(layer)
    x = torch.ones_like(before)
    compiled(write, other, fullgraph)[0](x)
    try:
        compiled(write, layer, fullgraph)[1](x)
    except RuntimeError:
        assert_same(layer.dequantize(), before)
    else:
        assert_same(layer.dequantize(), other.dequantize())


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize(
    ("read", "fullgraph"),
    [
        ("return F.linear(x.to(layer.weight.dtype), layer.weight)", True),
        ("return x @ layer.weight.data.T", True),
        ("return layer.weight", True),
        ("return layer.weight.double().mul_(2)", True),
        ("return torch.vmap(lambda row: layer.weight @ row)(x)", True),
        ("return checkpoint(lambda x: x @ layer.weight.T, x, use_reentrant=False)", True),
        ("return x.clone().add_(layer.weight)", True),
        ("w = layer.weight; print(); return x.to(w.dtype) @ w.data.T", False),
        ("w = layer.weight; print(); return F.linear(x, w.detach()[:5].clone())", False),
        ("w = layer.weight; print(); return (lambda v: x @ v.detach().T)(w)", False),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_compiled_code_reads_it(layer, read, fullgraph, mode):
    x = torch.randn_like(layer.dequantize())
    eager, traced = compiled(read, layer, fullgraph)
    with mode():
        assert_same(traced(x), eager(x))


@pytest.mark.slow
@pytest.mark.unsanitized
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_may_read_it_but_not_write(layer, strict):
    class Model(nn.Sequential):
        writes = False

        def forward(self, x):
            if self.writes:
                self[0].weight.T[2:].mul_(2)
            return x @ self[0].weight.T

    model, x = Model(layer), torch.randn_like(layer.dequantize())
    assert_same(torch.export.export(model, (x,), strict=strict).module()(x), model(x))
    model.writes = True
    with pytest.raises(RuntimeError, match="cannot be written inside compiled code"):
        torch.export.export(model, (x,), strict=strict)
