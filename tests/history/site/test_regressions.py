"""Which regressions a given history has, and whom the site blames."""

import pytest

from tests.history.site.synthetic import FAULTS, SKIP, History, changed

SLOW = "kernels.Gpu.track_gpu_time('slow', '1x8')"
MEANT = "kernels.Gpu.track_gpu_time('meant', '1x8')"


@pytest.fixture
def history(tmp_path):
    return History(tmp_path, 10)


def time_of(op, microseconds):
    return changed({rf"track_gpu_time\('{op}', '1x8'": microseconds * 1e-6})


def with_times(history, times, op="slow"):
    """Each is in µs, or is such a time and the version of torch."""
    for at, each in enumerate(times):
        time, torch = each if isinstance(each, tuple) else (each, "2.13")
        history.add(at, time_of(op, time), torch=torch)
    return history.build()


def test_a_rise_that_was_undone_is_closed(history):
    assert with_times(history, [10, 10, 20, 20, 10]).open_regressions() == []
    assert "No open regression on box" in history.lines()


def test_a_rise_blames_every_commit_since_the_series_was_last_measured(history):
    for at in (0, 1):
        history.add(at)
    history.add(3, bench="'fine'")
    history.add(5, time_of("slow", 20))
    assert history.build().open_regressions() == [(SLOW, "GPU time", 1, 5)]


@pytest.mark.parametrize("bench", ["'fine'", "track_gpu_time", "Gpu.*'1x8'", "time_alone"])
def test_a_partial_run_changes_only_what_it_measured(history, bench):
    history.add(0)
    history.add(1, changed(FAULTS))
    before = history.build().open_regressions(), history.data("box/cases")
    history.add(2, changed(FAULTS), bench=bench)
    assert (history.build().open_regressions(), history.data("box/cases")) == before
    assert len(before[0]) == 9


def test_a_partial_run_moves_its_familys_trend_by_its_share(history):
    history.add(0)
    history.add(1, time_of("slow", 20), bench="'slow', '1x8'")
    assert f"GPU time: {2 ** (1 / 16):.2f}x the first" in history.build().lines()


def test_a_file_that_does_not_record_its_selection_ends_a_series_only_if_it_is_whole(history):
    history.add(0, is_marked=False)
    history.add(1, bench="'fine'", is_marked=False)
    assert history.build().open_regressions() == []
    history.add(2, changed({r"'gone', '1x8'": SKIP}), is_marked=False)
    ended = "kernels.Gpu.track_tolerance_used('gone', '1x8')", "no longer measured", 0, 2
    assert history.build().open_regressions() == [ended]


def test_a_whole_class_can_end_but_not_before_it_began(history):
    without = changed({"Nested": SKIP})
    history.add(1, without)
    history.add(0)
    assert history.build().open_regressions() == []
    history.add(2, without)
    assert {each[1:] for each in history.build().open_regressions()} == {
        ("no longer measured", 0, 2)
    }


def test_a_mended_crash_is_closed_but_stays_marked(history):
    for at in range(4):
        history.add(at, changed({r"'crash', '1x8'": None} if at == 1 else {}))
    assert history.build().open_regressions() == []
    for series in history.case("kernels/crash 1x8")[1]["series"]:
        assert (series["faults"], series["values"][1]) == ({"1": "crashes"}, None)


def test_a_series_that_never_worked_is_open_from_its_first_commit(history):
    for at in (2, 3):
        history.add(at, changed({"time_alone": None}))
    assert history.build().open_regressions() == [
        ("plain.time_alone", "time of alone failed", 1, 2)
    ]
    assert "since it was first measured" in history.read("index.html")


def test_a_regression_that_is_reverted_after_an_upgrade_is_closed(history):
    times = [10, 10, 20, 20, (30, "2.14"), (30, "2.14"), (15, "2.14")]
    assert with_times(history, times).open_regressions() == []
    assert len(history.data("site")["machines"]) == 1
    row = "kernels.slow ● GPU time 1.50x worse slow 1x8 20 µs → 30 µs torch 2.13 → 2.14"
    assert row in history.lines()
    values = history.case("kernels/slow 1x8")[1]["series"][0]["values"]
    assert values == pytest.approx([1e-5, 1e-5, 2e-5, 2e-5, 3e-5, 3e-5, 1.5e-5])


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ([10, 10, (15, "2.14")], []),
        ([10, 10, 20, (10, "2.14")], []),
        ([10, 10, 20, 20, (20, "2.14")], [(SLOW, "GPU time", 1, 2)]),
        ([10, 10, (15, "2.14"), (15, "2.14"), (20, "2.14")], [(SLOW, "GPU time", 3, 4)]),
    ],
    ids=["upgrade alone", "reverted with it", "outlives it", "after it"],
)
def test_no_commit_is_blamed_for_an_upgrade_and_none_is_excused(history, times, expected):
    assert with_times(history, times).open_regressions() == expected


def with_wall_times(history, times):
    """Each is a multiple of the usual time, and a host."""
    for at, (time, host) in enumerate(times):
        history.add(at, changed({r"\.time": time * 1e-5}), cpu=host)
    return history.build()


def test_raw_wall_times_from_another_host_are_no_step(history):
    with_wall_times(history, [(1, "a"), (1, "a"), (3, "b"), (3, "b"), (1, "c")])
    assert (history.story.every_finding.popitem()[1], len(history.story.machines)) == ([], 1)
    assert history.data("site")["machines"][0]["upgrades"] == []
    assert history.case("plain/time_alone")[1]["series"][0]["newHosts"] == [2, 4]


def test_a_trend_leaves_out_the_change_of_host(history):
    lines = with_wall_times(history, [(1, "a"), (3, "b"), (3.3, "b")]).lines()
    assert "Time: 1.10x the first" in lines


def test_a_raw_wall_time_that_rises_on_one_host_stays_open_on_the_next(history):
    found = with_wall_times(history, [(1, "a"), (3, "a"), (6, "b")]).open_regressions()
    assert ("plain.time_alone", "time of alone", 0, 1) in found
    assert {each[2:] for each in found} == {(0, 1)}


def test_another_host_excuses_no_other_series(history):
    history.add(0, cpu="a")
    history.add(1, time_of("slow", 20), cpu="b")
    assert history.build().open_regressions() == [(SLOW, "GPU time", 0, 1)]
    assert history.case("kernels/slow 1x8")[1]["series"][0]["newHosts"] == []


def test_a_partial_run_after_an_upgrade_keeps_the_other_cases(history):
    history.add(0)
    cases = history.build().data("box/cases")
    history.add(1, bench="'fine'", torch="2.14")
    assert (history.build().data("box/cases"), history.open_regressions()) == (cases, [])


def test_a_matrix_and_a_second_device_stay_apart(history):
    for at in (0, 1):
        history.add(at)
        history.add(at, time_of("slow", 10 + 10 * at), torch="2.14")
    history.add(0, device="Toy_CPU")
    labels = [each["label"] for each in history.build().data("site")["machines"]]
    assert labels == [
        "box, Toy GPU, torch 2.13",
        "box, Toy GPU, torch 2.14",
        "box, Toy CPU, torch 2.13",
    ]
    assert history.open_regressions() == [(SLOW, "GPU time", 0, 1)]
    assert "Steps at an upgrade" not in history.read("index.html")


def test_an_accepted_rise_is_not_open_but_a_further_one_is(history):
    assert with_times(history, [10, 10, 15, 15], "meant").open_regressions() == []
    assert any("◆ GPU time 1.50x worse" in n and "checks its bounds" in n for n in history.lines())
    assert history.read("regressions.json") == '{"regressions":[]}'
    history.add(4, time_of("meant", 30))
    assert history.build().open_regressions() == [(MEANT, "GPU time", 3, 4)]
    marks = history.case("kernels/meant 1x8")[1]["series"][0]["ranges"]
    assert [(each["status"], each["bad"]) for each in marks] == [("open", 4), ("accepted", 2)]


def test_asvs_own_settings_hold(history):
    history.conf.regressions_thresholds |= {r".*gpu_time\('slow'": 0.6}
    assert with_times(history, [10, 10, 15, 15, 30]).open_regressions() == [
        (SLOW, "GPU time", 3, 4)
    ]
    for start in (history.commits[4], None):
        history.conf.regressions_first_commits = {"kernels": start}
        assert history.build().open_regressions() == []
