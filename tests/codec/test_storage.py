import copy
import json
import os
import re
import resource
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


def test_a_path_that_ends_like_a_folder_writes_no_file(tmp_path):
    with pytest.raises(IsADirectoryError, match="path must name a file"):
        codec.save(Tiny(), f"{tmp_path}/new/")
    assert not list(tmp_path.iterdir())


def test_the_home_folder_is_expanded(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = Tiny()
    codec.save(model, "~/model")
    assert (tmp_path / "model").is_file()
    assert torch.equal(codec.load(Tiny(), Path("~/model"))(TOKENS), model(TOKENS))


@pytest.mark.skipif(os.geteuid() == 0, reason="root reads every file")
def test_an_unreadable_file_is_not_called_missing(path):
    path.chmod(0)
    with pytest.raises(PermissionError):
        codec.load(Tiny(), path)


def test_a_failed_write_is_an_os_error(path):
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*too large"):
            codec.save(Tiny(), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def compile_a_part(model):
    model.body = torch.compile(model.body, backend="eager")
    return model


@pytest.mark.parametrize("wrap", [lambda m: torch.compile(m, backend="eager"), compile_a_part])
def test_compiled_and_plain_models_share_files(path, wrap):
    wanted = codec.load(Tiny(), path).state_dict()
    codec.save(codec.load(wrap(Tiny()), path), path)
    torch.testing.assert_close(codec.load(Tiny(), path).state_dict(), wanted, rtol=0, atol=0)


def test_older_files_of_compiled_models_load(path):
    wanted = codec.load(Tiny(), path)(TOKENS)
    with safe_open(path, "pt", backend="pread") as file:
        metadata = file.metadata()
        tensors = {f"_orig_mod.{name}": file.get_tensor(name) for name in file.offset_keys()}
    for key in ("layers", "aliases"):
        metadata[key] = re.sub(r'"(?=\w)', '"_orig_mod.', metadata[key])
    save_file(tensors, path, metadata)
    assert torch.equal(codec.load(Tiny(), path)(TOKENS), wanted)


def with_tables(size=6):
    model = Tiny().bfloat16()
    for module in (model.body, model.embedding):
        module.register_buffer("table", torch.arange(size) / 7, persistent=False)
    return model


def test_a_model_on_meta_is_filled(path):
    model = with_tables()
    codec.quantize_model(model, 3, ["gate"], beam=1)
    codec.save(model, path)
    with torch.device("meta"):
        loaded = codec.load(with_tables(), path)
    assert torch.equal(loaded(TOKENS), model(TOKENS))
    torch.testing.assert_close(dict(loaded.named_buffers()), dict(model.named_buffers()))
    assert loaded.head.weight is loaded.embedding.weight
    assert loaded.gate.weight.requires_grad
    held = [tensor.data_ptr() for tensor in loaded.buffers() if tensor.numel()]
    assert len(set(held)) == len(held)
    assert not any(name.endswith("table") for name in load_file(path))


def test_buffers_that_the_file_lacks_are_not_made_up(path):
    with torch.device("meta"):
        model = with_tables()
    with pytest.raises(ValueError, match=r"lacks the non-persistent buffer embedding\.table"):
        codec.load(model, path)
    assert type(model.gate) is nn.Linear
    assert torch.equal(codec.load(with_tables(), path).body.table, torch.arange(6) / 7)
