import pickle

import pytest
import torch
from torch import nn

from fastkern import codec
from fastkern.codec.encoder import Encoder
from tests.codec.support import TOKENS, Tiny, relative_error


def test_replaces_all_but_tied_and_skipped_layers(device):
    model = Tiny().to(device, torch.float16)
    tokens = TOKENS.to(device)
    wanted = model(tokens)
    report = codec.quantize_model(model, 4, skip=["gate"])
    assert report.quantized == ["body.0", "body.2"]
    assert report.left == {"gate": "named in skip", "head": "tied to embedding.weight"}
    assert "Left head: tied to embedding.weight" in str(report)
    assert torch.equal(model.body[0].codebooks, model.body[2].codebooks)
    assert 0 < relative_error(model(tokens), wanted) < 0.02


def test_skip_covers_children_and_a_second_pass_takes_the_rest():
    model = Tiny()
    assert codec.quantize_model(model, 2, "body").quantized == ["gate"]
    assert codec.quantize_model(model, 4).left["gate"] == "already quantised"
    assert (model.gate.bits, model.body[0].bits) == (2, 4)


def test_leaves_layers_whose_replacement_would_work_differently():
    shared, hooked = nn.Linear(8, 8), nn.Linear(8, 8)
    hooked.register_forward_hook(lambda *_: None)
    model = nn.Sequential(shared, shared, hooked, nn.MultiheadAttention(8, 2))
    report = codec.quantize_model(model, 2)
    assert (report.quantized, list(report.left)) == ([], ["0", "1", "2", "3.out_proj"])


def test_errors_leave_the_model_as_it_was(monkeypatch):
    model = Tiny()
    modules, encode = list(model.modules()), Encoder.encode
    with pytest.raises(ValueError, match=r"skip must name modules of the model, got \['bdy'\]"):
        codec.quantize_model(model, 2, ["bdy"])
    with pytest.raises(ValueError, match="bits must be 2, 3 or 4, got 8"):
        codec.quantize_model(model, 8)

    def interrupted(self, weight, advance):
        if weight.data_ptr() == model.gate.weight.data_ptr():
            raise KeyboardInterrupt
        return encode(self, weight, advance)

    monkeypatch.setattr(Encoder, "encode", interrupted)
    with pytest.raises(KeyboardInterrupt):
        codec.quantize_model(model, 2)
    model.gate.weight.data[3, 3] = torch.nan
    with pytest.raises(ValueError, match=r"gate\.weight must be finite, got 1"):
        codec.quantize_model(model, 2)
    assert list(model.modules()) == modules


def test_a_released_pickle_of_a_report_opens():
    report = codec.Report(["first"], {})
    del vars(report)["sizes"], vars(report)["uncalibrated"]
    assert str(pickle.loads(pickle.dumps(report))) == "Quantised 1 linear layers"
