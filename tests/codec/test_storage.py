import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from fastkern import codec
from fastkern.codec import storage
from tests.codec.support import TOKENS, Tiny

GOLDEN = Path(__file__).with_name("golden")


@pytest.fixture
def path(tmp_path):
    return copy_of_golden(tmp_path / "model.safetensors")


def copy_of_golden(path, changed_tensors=None, **changed_metadata):
    source = GOLDEN / "version_1.safetensors"
    tensors = load_file(source) | (changed_tensors or {})
    with safe_open(source, "pt") as file:
        kept = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        save_file(kept, path, file.metadata() | changed_metadata)
    return path


def assert_refused(model, path, message):
    modules, state = list(model.modules()), copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=f"cannot load .*{message}"):
        codec.load(model, path)
    assert list(model.modules()) == modules
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_round_trip(device, path):
    model, fresh = (Tiny().to(device, torch.bfloat16) for _ in range(2))
    codec.quantize_model(model, 3, ["gate"])
    codec.save(model, path)
    assert codec.load(fresh, str(path)) is fresh
    assert torch.equal(fresh(TOKENS.to(device)), model(TOKENS.to(device)))
    assert fresh.head.weight is fresh.embedding.weight
    assert fresh.body[0].codebooks.data_ptr() != fresh.body[2].codebooks.data_ptr()
    assert sum(name.endswith("codebooks") for name in load_file(path)) == 1


def test_only_equal_codebooks_are_stored_once(path):
    model = Tiny()
    codec.quantize_model(model, 2, beam=1)
    model.body[2].codebooks.neg_()
    codec.save(model, path)
    stored = {name for name in load_file(path) if name.endswith("codebooks")}
    assert stored == {"body.0.codebooks", "body.2.codebooks"}
    torch.testing.assert_close(
        codec.load(Tiny(), path).state_dict(), model.state_dict(), rtol=0, atol=0
    )


def test_version_1_keeps_its_meaning():
    """The file holds layers of 2, 3 and 4 bits. Never write it again."""
    found = codec.load(Tiny(), GOLDEN / "version_1.safetensors")(TOKENS)
    wanted = torch.tensor(json.loads((GOLDEN / "version_1.json").read_text()))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_loaded_model_can_be_saved_over_its_file(path):
    model = codec.load(Tiny(), path)
    path.chmod(0o640)
    codec.save(model, path)
    assert torch.equal(codec.load(Tiny(), path)(TOKENS), model(TOKENS))
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_failed_save_keeps_the_old_file(path, monkeypatch):
    def disk_full(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("no space")

    before = path.read_bytes()
    monkeypatch.setattr(storage, "save_file", disk_full)
    with pytest.raises(OSError, match="no space"):
        codec.save(Tiny(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_truncated_files(path, length):
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(Tiny(), path, "truncated or no safetensors file")


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({}, {"format": "pt"}, "expected the format 'fastkern.codec', got 'pt'"),
        ({}, {"format_version": "2"}, "got '2'; it needs a newer fastkern"),
        ({}, {"layers": "["}, "metadata is damaged"),
        ({"gate.signs": None}, {}, "lacks gate.signs"),
        ({"gate.indices": torch.zeros(4, 3).byte()}, {}, "gate is damaged: indices must have"),
        ({"gate.row_scales": torch.ones(40) / 0}, {}, "gate is damaged: it holds NaN"),
        ({"other": torch.ones(1)}, {}, "tensors that the model lacks, such as other"),
        ({"body.1.weight": None}, {}, "lacks 1 of the model's tensors"),
    ],
)
def test_foreign_and_damaged_files(path, tensors, metadata, message):
    assert_refused(Tiny(), copy_of_golden(path, tensors, **metadata), message)


@pytest.mark.parametrize(
    ("name", "module", "message"),
    [
        ("gate", nn.Linear(39, 40), r"gate has shape \(40, 40\), the model's \(40, 39\)"),
        ("gate", nn.Linear(40, 40), "such as gate.bias"),
        ("gate", nn.Identity(), "the model has Identity"),
        ("head", nn.Linear(40, 3, bias=False), r"head.weight is .* \(11, 40\)"),
    ],
)
def test_files_for_another_model(path, name, module, message):
    model = Tiny()
    setattr(model, name, module)
    assert_refused(model, path, message)


def test_loading_twice(path):
    assert_refused(codec.load(Tiny(), path), path, "needs an unquantised nn.Linear")


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="path must name a file"):
        codec.load(Tiny(), tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match="path must lie in an existing folder"):
        codec.save(Tiny(), tmp_path / "absent" / "model")
    with pytest.raises(IsADirectoryError, match="path must name a file"):
        codec.save(Tiny(), tmp_path)
