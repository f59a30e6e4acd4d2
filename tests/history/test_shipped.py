"""The results that come with the repository."""

import shutil

import pytest
import torch

from history import accepted, asv_compat, check, checkout, figures, store, verdict
from tests.history.browser import browsing
from tests.history.project import ROOT, Project

FILES = sorted(store.SHIPPED.glob(store.RESULTS))


@pytest.fixture(scope="module")
def suite():
    return asv_compat.discover()


def test_every_stored_value_still_shows(suite):
    for path in FILES:
        stored = [value for row in store.load(path)["results"].values() for value in row[0]]
        shown = asv_compat.read(store.load_results(path), suite).values()
        assert [each.median for each in shown] == [value for value in stored if value == value]


def rises(suite, fault, *commits):
    runs = {run["commit_hash"][:7]: run for run in store.runs([store.SHIPPED])}
    found = verdict.findings(*(asv_compat.read(runs[commit], suite) for commit in commits))
    return [each for each in found if each.fault == fault]


def test_the_verdict_finds_the_stored_rise_in_the_gelu_tail(suite):
    errors = rises(suite, "error", "d264c27", "fc04a9f")
    assert {each.name.key[:2] for each in errors} == {("gelu_and_mul", "fp32")}


def test_the_mamba3_steps_memory_is_accepted_at_its_stored_level_and_no_higher(suite):
    found, entries = rises(suite, "peak memory", "9558a9e", "8c63582"), accepted.load(suite)
    assert {each.name.key for each in found} == {("decode 64x4 SISO",), ("decode 64x4 MIMO",)}
    for each in found:
        higher = each.after._replace(median=1.11 * each.after.median)
        assert accepted.covering(entries, each.name, each.after, "any")
        assert not accepted.covering(entries, each.name, higher, "any")


def test_every_benchmark_that_was_stored_is_still_in_the_suite():
    released = store.load(ROOT / "tests" / "benchmarks" / "series.json")
    names = {f"{prefix}.{track}" for prefix, each in released.items() for track in each["tracks"]}
    assert len(FILES) >= 10
    for path in FILES:
        assert set() < store.load_results(path)["results"].keys() <= names


def test_the_readme_gives_the_newest_figures_against_the_peers():
    page = figures.README.read_text(encoding="utf-8")
    assert figures.filled(page, figures.tables(*figures.newest(store.SHIPPED))) == page


def test_the_verdict_expects_of_a_gpu_only_what_one_has_given(suite, monkeypatch):
    given = asv_compat.read(max(store.runs([store.SHIPPED]), key=lambda run: run["date"]), suite)
    cases = {name.of_track("") for name in given}
    monkeypatch.setattr(check.suite.machine, "default_device", lambda: torch.device("cuda"))
    # Cases that are newer than these results have nothing to show.
    required = [name for name in check.expected([])[0] if name.of_track("") in cases]
    assert len(required) > 100
    assert verdict.findings(given, given, required) == []


@pytest.mark.slow
def test_a_fresh_clone_shows_them_and_a_users_run_leaves_them_alone(tmp_path):
    if not any(checkout.find_commit(path.name[:8]) for path in FILES):
        pytest.skip("needs the repository's history")
    project = Project(tmp_path, cloned_from=ROOT)
    for name in ("benchmarks", "history"):
        shutil.copytree(ROOT / name, project.root / name, dirs_exist_ok=True)
    project.commit()
    project.make("site")
    html = project.root / ".asv" / "html"
    with browsing(html) as browser:
        browser.open("")
        assert any("NVIDIA H100 80GB HBM3" in each.text for each in browser.all(".facts"))
        cards = [card.text for card in browser.all("[data-family]")]
        assert sum("Speed-up over the best peer" in text for text in cards) >= 5
        models = [row.text for row in browser.all("#model-table tbody tr")]
        assert len(models) >= 10
        assert all("time" in row and "relative L2" in row for row in models)
        assert any("over Humming" in row for row in models)
        browser.click("[data-family=codec] a", "Error")
        browser.click("#charts a", "asv's graph")
        browser.wait_for("#main-graph canvas")
        assert browser.errors() == []

    project.name_machine(FILES[0].parent.name)
    project.make("bench", "ASV_ARGS=--bench Portable.*error.*fwht")
    assert project.git("status", "--porcelain") == ""
    assert (html / "index.html").read_text().count("<section>") == 2
