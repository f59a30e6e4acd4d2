"""The scripts that measure the answers' quality, and the manual's example."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("PIL")
SCRIPTS = Path(__file__).parents[3] / "scripts"
questions = runpy.run_path(str(SCRIPTS / "pruning_questions.py"))


@pytest.mark.parametrize(
    ("kind", "answer", "right", "wrong"),
    [
        ("color", "red", " It is Red.", "Blue and red"),
        ("position", "green", "green", "greenish"),
        ("count", "3", " Three.", "13"),
        ("text", "lemon", ' "LEMON"', "LEMO"),
    ],
)
def test_grading(kind, answer, right, wrong):
    question = questions["Question"](kind, None, "", answer)
    assert question.is_answered_by(right)
    assert not question.is_answered_by(wrong)
    assert not question.is_answered_by("")


def test_the_splits_are_repeatable_and_share_no_image():
    splits = [questions["make_questions"](split, 8) for split in ("tuning", "tuning", "report")]
    first, again, other = ({each.image.tobytes() for each in split} for split in splits)
    assert first == again
    assert len(first | other) == 16


@pytest.fixture
def downloaded():
    pytest.importorskip("transformers")
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download("HuggingFaceTB/SmolVLM-256M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")


@pytest.mark.slow
@pytest.mark.usefixtures("downloaded")
def test_the_defaults_keep_smolvlms_answers(tmp_path):
    command = [SCRIPTS / "pruning_quality.py", "report", "--images", "4", "--features", tmp_path]
    table = subprocess.run([sys.executable, *command], capture_output=True, text=True, check=True)
    rows = [[cell.strip() for cell in line.split("|")[1:6]] for line in table.stdout.splitlines()]
    stock, defaults = rows[2:4]
    assert int(stock[3]) >= 2
    assert defaults == ["defaults", "0.5", "50%", stock[3], "100.0%"]


@pytest.mark.slow
@pytest.mark.usefixtures("downloaded")
def test_the_manuals_example(tmp_path, monkeypatch):
    page = (SCRIPTS.parent / "docs" / "vision-language.md").read_text()
    (code,) = re.findall(r"```python title=.*?\n(.*?)```", page, re.S)
    monkeypatch.chdir(tmp_path)
    exec(code, names := {})
    assert "blue" in names["reply"].lower()
    assert names["pruning"].keep == pytest.approx({1: 0.565, 23: 0.094}, abs=5e-4)
    assert (tmp_path / "kept.png").exists()
