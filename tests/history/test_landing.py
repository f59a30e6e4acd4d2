"""What the landing page makes of given results and a snapshot of the peers."""

import re
from types import SimpleNamespace

import pytest

from history.series import Name, Value
from history.site import landing, machines, regressions

SHARE = "track_tolerance_used"
KEY = ("op 4x8", "bf16")


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Takes each series' class and track with its values over commits, and gives lines of text."""

    def render(history, clock):
        names = {
            Name.of(f"layout.{cls}.{track}", map(repr, KEY)): each
            for (cls, track), each in history.items()
        }
        measured = {
            machines.Commit(str(i) * 40, "2026-01-01", "change"): {
                name: Value(values[i], unit="seconds" * ("time" in name.track))
                for name, values in names.items()
            }
            for i in range(2)
        }
        case = {"family": "layout", "key": list(KEY), "ours": {clock: 2}, "floor": {clock: 0.01}}
        case["peers"] = {"slow": {clock: 9}, "quick": {clock: 3}}
        snapshot = {"commit": "1" * 40, "packages": {}, "cases": [case], "kernels": []}
        machine = machines.Machine({"machine": "box", "python": "3"}, "", measured, snapshot)
        monkeypatch.setattr(machines, "load", lambda *_: [machine])
        monkeypatch.setattr(regressions, "still_open", lambda *_: [])
        monkeypatch.setattr(landing, "_write_sources", lambda *_: None)
        benchmarks = {name.benchmark: {"param_names": ["case", "dtype"]} for name in names}
        landing.write(SimpleNamespace(html_dir=tmp_path, show_commit_url="#"), benchmarks, {})
        html = (tmp_path / "index.html").read_text().replace("\N{MULTIPLICATION SIGN}", "x")
        blocks = re.split(r"</(?:tr|dd|dt|p|h3)>", html)
        return [" ".join(re.sub("<[^>]*>", " ", block).split()) for block in blocks]

    return render


def test_a_gpu_is_held_against_its_quickest_peer(page):
    lines = page({("Gpu", "track_gpu_time"): [4e-6, 2e-6], ("Gpu", SHARE): [1.2, 1.5]}, "gpu")
    assert {
        "GPU 1.50x 1.50 to 1.50",
        "200x 200 to 200",
        "GPU time: 0.50x the first",
        "op 4x8 bf16 Gpu 2 µs 1.50x quick 200x 50.0%",
    } <= set(lines)
    assert not any("portable path" in line for line in lines)


def test_a_call_that_waits_shows_its_wall_time(page):
    history = {("Gpu", "track_gpu_time"): [1e-6] * 2, ("Waits", "track_wall_time"): [3e-6] * 2}
    lines = page(history | {("Waits", SHARE): [1, 1]}, "wall")
    assert "op 4x8 bf16 Waits 3 µs wall time 1.50x quick 200x 0.0%" in lines


def test_a_cpu_undoes_the_damping_and_lends_no_speed_to_a_simulated_case(page):
    history = {(cls, SHARE): [1, 1] for cls in ("PortableCpu", "Simulated")}
    lines = page(history | {("PortableCpu", "track_damped_wall_ratio"): [1, 2]}, "wall")
    assert {
        "Time: 16.00x the first",
        "op 4x8 bf16 PortableCpu 2 1.50x quick 200x 0.0%",
        "op 4x8 bf16 Simulated 0.0%",
    } <= set(lines)
    assert any("portable path" in line for line in lines)
