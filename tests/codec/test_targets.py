import pytest
import torch
from torch import nn

from fastkern import codec
from fastkern.codec.targets import find_targets
from tests.codec.support import Tiny, relative_error


def block():
    return nn.ModuleDict({"up_proj": nn.Linear(8, 8), "down_proj": nn.Linear(8, 8)})


@pytest.mark.parametrize(
    ("skip", "wanted"),
    [
        ("up_proj", ["up_proj"]),
        ("down_proj", ["layers.0.down_proj", "layers.1.down_proj"]),
        ("1.down_proj", ["layers.1.down_proj"]),
        ("1", ["layers.1.up_proj", "layers.1.down_proj"]),
        ("layers.*.up_proj", ["layers.0.up_proj", "layers.1.up_proj"]),
        ("0.*_proj", ["layers.0.up_proj", "layers.0.down_proj"]),
    ],
)
def test_skip_takes_full_names_then_ends_and_patterns(skip, wanted):
    model = nn.ModuleDict({"up_proj": nn.Linear(8, 8), "layers": nn.Sequential(block(), block())})
    targets, left = find_targets(model, [skip])
    assert left == dict.fromkeys(wanted, "named in skip")
    assert len(targets) == 5 - len(wanted)


@pytest.mark.parametrize("skip", ["proj", "", "*.q_proj", 3])
def test_skip_must_match(skip):
    with pytest.raises(ValueError, match="skip must name modules of the model"):
        find_targets(block(), [skip])


def test_ties_are_found_on_meta():
    with torch.device("meta"):
        targets, left = find_targets(Tiny())
    assert [target.name for target in targets] == ["body.0", "body.2", "gate"]
    assert left == {"head": "tied to embedding.weight"}


def test_conv1d_is_encoded_transposed():
    model = nn.Sequential(pytest.importorskip("transformers").Conv1D(24, 64))
    nn.init.normal_(model[0].bias, std=0.1)
    x = torch.randn(5, 64)
    wanted = model(x)
    assert codec.quantize_model(model, 4, beam=1).quantized == ["0"]
    assert 0 < relative_error(model(x), wanted) < 0.03


def test_adapters_stay_dense():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], modules_to_save=["down_proj"])
    targets, left = find_targets(peft.get_peft_model(block(), config).base_model.model)
    assert [target.name for target in targets] == [
        "up_proj.base_layer",
        "down_proj.original_module",
    ]
    assert list(left.values()) == ["part of an adapter"] * 3


def test_the_report_accounts_for_every_byte():
    def size(model):
        state = model.state_dict()
        return sum(tensor.nbytes for name, tensor in state.items() if name != "head.weight")

    model = Tiny()
    model.stack = nn.Parameter(torch.zeros(3, 5, 7))
    before = size(model)
    report = codec.quantize_model(model, 2, ["gate"], beam=1)
    assert (report.bytes_before, report.bytes_after) == (before, size(model))
    assert report.sizes["stack"] == (420, 420)
    assert report.sizes["embedding.weight"] == (1760, 1760)
    assert report.sizes["gate"] == (6400, 6400)
    assert report.sizes["body.0"].before == 4 * 41 * 70
    rows = [line.split() for line in str(report).splitlines()]
    assert ["stack", "420B", "420B", "unchanged"] in rows
    assert ["body.*", "(2)", "22.8kB", "19.9kB", "quantised"] in rows
