import json
import re
import shutil

import pytest
import safetensors.torch
import torch
import transformers as hf

from fastkern.__main__ import main
from fastkern.codec.checkpoint import Checkpoint
from fastkern.integrations.transformers.quantization import corpus, text
from tests.integrations.quantization.support import bits, build, byte_tokenizer

QUICK = "--tokens", "64", "--beam", "1", "--epochs", "0", "--skip", "self_attn"
STORY = "Alice was beginning to get very tired.\nSo she went to the café. " * 3


@pytest.fixture(scope="module")
def tokenizer():
    return byte_tokenizer()


@pytest.fixture(scope="module")
def source(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("dense")
    build("llama", max_position_embeddings=16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def output(tmp_path):
    return tmp_path / "models" / "small"


@pytest.fixture
def quantize(source, output):
    def run(*arguments, model=source):
        return main(["quantize", *map(str, [model, "--output", output, *QUICK, *arguments])])

    return run


def saved_bits(folder):
    return set(bits(hf.AutoModelForCausalLM.from_pretrained(folder)).values())


def test_saves_a_folder_that_generates_and_prints_its_quality(quantize, output, capsys):
    assert quantize("--bits", "3", "--epochs", "1") == 0
    printed = capsys.readouterr().out
    assert re.search(r"^size +[\d.]+kB +[\d.]+kB$", printed, re.M)
    before, after = map(float, re.search(r"^perplexity +(\S+) +(\S+)$", printed, re.M).groups())
    assert after == pytest.approx(before, rel=0.05)
    assert before == pytest.approx(258, rel=0.2)
    assert 0 <= float(re.search(r"^KL.* (\S+)$", printed, re.M)[1]) < 0.01
    assert "Left lm_head" in printed
    assert (list(output.parent.iterdir()), saved_bits(output)) == ([output], {3})
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1
    (result,) = hf.pipeline("text-generation", str(output))("Hi", max_new_tokens=2)
    assert result["generated_text"].startswith("Hi")


def test_a_file_calibrates_and_bits_may_be_a_mean(quantize, output, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(text, "sample_text")
    (tmp_path / "story.txt").write_text(STORY, encoding="utf-8")
    assert quantize("--calibration", tmp_path / "story.txt", "--bits", "2.5") == 0
    assert saved_bits(output) == {2, 3}
    assert "Measured on 8 held-out tokens" in capsys.readouterr().out


def test_an_interrupted_run_resumes(quantize, output, tmp_path, monkeypatch):
    assert quantize("--output", tmp_path / "whole") == 0
    write, written = Checkpoint.write, []

    def write_and_stop(self, name, packed):
        write(self, name, packed)
        written.append(name)
        if len(written) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoint, "write", write_and_stop)
    assert quantize() == 130
    assert not output.exists()
    monkeypatch.delattr(text, "sample_text")
    assert quantize() == 0
    assert len(written) == len(set(written)) == 3
    files = (folder / "model.safetensors" for folder in (output, tmp_path / "whole"))
    assert len({file.read_bytes() for file in files}) == 1


def test_a_folder_is_replaced_only_when_asked_and_only_whole(quantize, output, monkeypatch, capsys):
    def disk_full(*_, **__):
        raise OSError("no space")

    assert quantize("--no-calibration", "--bits", "2") == 0
    assert quantize() == 1
    assert "pass --overwrite" in capsys.readouterr().err
    with monkeypatch.context() as patch:
        patch.setattr(hf.PreTrainedTokenizerBase, "save_pretrained", disk_full)
        assert quantize("--no-calibration", "--overwrite") == 1
    assert saved_bits(output) == {2}
    assert quantize("--no-calibration", "--overwrite") == 0
    assert (list(output.parent.iterdir()), saved_bits(output)) == ([output], {4})
    assert quantize("--output", output.with_name("again"), model=output) == 1
    assert "quantised already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--overwrite --output {source}", "must not be or hold"),
        ("--overwrite --output {tmp}", "holds files but no model"),
        ("--overwrite --output {tmp}/short.txt", "must name a folder"),
        ("--calibration {tmp}/absent.txt", "No such file"),
        ("--calibration {tmp}/short.txt", "must hold 16 tokens or more, got 2"),
        ("--skip dwn_proj", "skip must name modules"),
        ("--skip mlp", "must have a layer to quantise"),
        ("--device gpu", "--device must name a device"),
        ("--no-calibration --bits 2.5", "--bits must be 2, 3 or 4"),
    ],
)
def test_bad_input_writes_nothing(quantize, source, tmp_path, arguments, message, capsys):
    (tmp_path / "short.txt").write_text("Hi\n")
    assert quantize(*arguments.format(source=source, tmp=tmp_path).split()) == 1
    assert message in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["short.txt"]


def test_a_model_without_a_tokenizer_is_refused(quantize, tmp_path, capsys):
    build("gpt2").save_pretrained(tmp_path / "bare")
    assert quantize(model=tmp_path / "bare") == 1
    assert "tokenizer" in capsys.readouterr().err


@pytest.mark.parametrize("value", ["8", "nan", "three"])
def test_bits_out_of_range(quantize, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        quantize("--bits", value)
    assert "argument --bits" in capsys.readouterr().err


CHAT = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})


@pytest.mark.parametrize(
    ("name", "content", "wanted"),
    [
        ("a.txt", "\ufeffcafé\r\nbar\r\n\r\n", "café\nbar"),
        ("a.txt", '{"text": "a"}', '{"text": "a"}'),
        ("a.JSONL", '\ufeff{"text": "a"}\r\n\r\n"b\u2028c"\r\n{"text": ""}', "a</s>b\u2028c"),
        ("a.jsonl", CHAT, "<s>user: Hi"),
        ("a.jsonl", '"0123456789"\n' * 3 + "never read", "0123456789</s>0123456789</s>01234567"),
    ],
)
def test_files_as_people_save_them(tmp_path, tokenizer, name, content, wanted):
    (tmp_path / name).write_bytes(content.encode())
    assert tokenizer.decode(corpus.read_tokens(tmp_path / name, tokenizer, 30)) == wanted


def test_text_that_spells_a_special_token_stays_text(tmp_path, tokenizer):
    (tmp_path / "a.txt").write_text("<s>x</s>")
    assert len(corpus.read_tokens(tmp_path / "a.txt", tokenizer, 30)) == 8


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "café".encode("cp1252"), "must be saved as UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "must be saved as UTF-8"),
        ("a.jsonl", b'"a"\n{"text": "b",}', "line 2 must be one whole JSON value"),
        ("a.jsonl", b'{"body": "a"}', r"line 1: .* got \['body'\]; .* --field"),
        ("a.jsonl", b'{"text": null}', "line 1: expected a string"),
        ("a.jsonl", rb'"\ud800"', "line 1: .* surrogates"),
    ],
)
def test_files_that_are_refused(tmp_path, tokenizer, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        corpus.read_tokens(tmp_path / name, tokenizer, 30)


def test_batches_keep_every_token_in_order(tokenizer):
    batches = corpus.as_batches(list(range(53)), tokenizer, 10)
    assert [batch.shape for batch in batches] == [(4, 10), (1, 10), (1, 3)]
    assert torch.cat([batch.flatten() for batch in batches]).tolist() == list(range(53))


@pytest.mark.parametrize("fault", ["truncated", "lacks 1", "must be a folder", "--device must"])
def test_a_broken_model_or_device_is_named(source, tmp_path, fault, capsys):
    model = shutil.copytree(source, tmp_path / "model")
    file, arguments = model / "model.safetensors", []
    if fault == "truncated":
        file.write_bytes(file.read_bytes()[:-9])
    elif fault == "lacks 1":
        tensors = safetensors.torch.load(file.read_bytes())
        del tensors["model.layers.0.mlp.up_proj.weight"]
        file.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    elif fault == "must be a folder":
        model = tmp_path / "absent"
    else:
        arguments = ["--device", "meta"]
    assert main(["quantize", str(model), "--output", str(tmp_path / "out"), *arguments]) == 1
    assert fault in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
