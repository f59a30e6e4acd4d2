"""Reading and joining stored results."""

import gzip
import json
import math
import tarfile

import pytest

from history import asv_compat, checkout, store
from history.checkout import Refusal

SUITE = {"a.track_x": {"unit": "unit", "version": "1"}}


def run_of(values, patterns=("",), params="123", **changes):
    return {
        "commit_hash": "a" * 40,
        "env_name": "env",
        "date": 0,
        "params": {"machine": "box"},
        "python": "3",
        "requirements": {},
        "result_columns": ["result", "params", "version"],
        "results": {"a.track_x": [values, [list(params)], "1"]},
        "durations": {asv_compat.SELECTED.format(each): 0 for each in patterns},
        "version": 2,
    } | changes


def values_in(*stores):
    (run,) = store.runs(stores)
    return {name.case: value.median for name, value in asv_compat.read(run, SUITE).items()}


def packed(data):
    return gzip.compress(json.dumps(data).encode())


def test_a_stored_file_is_never_replaced(tmp_path):
    for content in (b"first", b"second"):
        store.add(tmp_path / "machine" / "file", content)
    assert [path.read_bytes() for path in (tmp_path / "machine").iterdir()] == [b"first"]


def test_a_partial_run_changes_only_what_it_measured(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    store.add_run(first, run_of([math.nan, 20, math.nan], ["2"]))
    store.add_run(first, run_of([None, 40], ["[34]"], params="34"))
    assert values_in(first) == {"2": 20, "3": None, "4": 40}
    assert sorted(asv_compat.selection(*store.runs([first]))) == ["2", "[34]"]
    store.add_run(second, run_of([1, 2, 3]))
    assert values_in(first, second) == {"1": 1, "2": 20, "3": None, "4": 40}
    store.add_run(first, run_of([1, 2, 3]))
    assert values_in(first) == {"1": 1, "2": 2, "3": 3, "4": 40}


def test_asv_never_sees_inf_or_text(tmp_path):
    store.add_run(tmp_path, run_of([math.inf, "text", 3]))
    assert values_in(tmp_path) == {"1": None, "2": None, "3": 3}


DAMAGES = {
    "cut": (packed({})[:-5], "end-of-stream"),
    "garbled": (b"\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03\xff\xff\xff", "decompressing"),
    "empty": (b"", "Expecting value"),
    "no fields": (packed({}), "no commit_hash"),
    "a list": (packed([]), "not an object"),
    "too few values": (packed(run_of([1])), "3 values"),
    "an empty row": (packed(run_of([], results={"a": {}})), "no list of parameters"),
    "another format": (packed(run_of([1, 2, 3], version=3)), "format 2"),
    "another commit": (packed(run_of([1, 2, 3])), "of the commit aaaaaaaa"),
}


@pytest.mark.parametrize(("content", "complaint"), DAMAGES.values(), ids=DAMAGES)
def test_a_damaged_file_is_named_and_the_others_still_show(tmp_path, content, complaint):
    store.add_run(tmp_path, run_of([1, 2, 3]))
    store.add(tmp_path / "box" / "bbbbbbbb-env.json.gz", content)
    with pytest.raises(Refusal, match=f"bbbbbbbb-env.json.gz.*{complaint}"):
        store.require_sound(tmp_path)
    damages = []
    assert (len(list(store.runs([tmp_path], damages.append))), len(damages)) == (1, 1)


@pytest.mark.parametrize("name", ["machine.json", "aaaaaaaa.peers.gz"])
def test_the_other_files_are_checked_too(tmp_path, name):
    store.add(tmp_path / "box" / name, packed({}) if name.endswith("gz") else b"{}")
    with pytest.raises(Refusal, match=name):
        store.require_sound(tmp_path)


def test_a_branch_is_read_without_what_python_3_11_2_lacks(monkeypatch):
    if not checkout.find_commit("HEAD"):
        pytest.skip("needs the repository")
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    with store.checked_out("HEAD") as folder:
        assert (folder / "LICENSE").read_text() == (checkout.ROOT / "LICENSE").read_text()
