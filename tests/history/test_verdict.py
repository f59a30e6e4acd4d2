# ruff: noqa: RUF001
import pytest
import torch

from history import check, summary, verdict
from history.series import Name, Value

RIGHT, SHARE = "track_within_tolerance", "track_tolerance_used"
STATISTICS = {"repeat": 15}


def name(case, track="track_error"):
    return Name(f"family.Gpu.{track}", (repr(case),))


def timing(median):
    return Value(median, STATISTICS, [median * (1 + n / 1000) for n in range(-7, 8)], "seconds")


def faults(before, after):
    sides = ({key: Value(value) for key, value in side.items()} for side in (before, after))
    return [(each.name.case, each.fault + each.remark) for each in verdict.findings(*sides)]


def test_worst_first():
    before = {name(case): 1 for case in ("near", "far", "gone", "failing")} | {name("zero"): 0}
    after = {name("near"): 1.11, name("far"): 3, name("failing"): None, name("zero"): 1}
    wrong = {name("old", RIGHT): None}
    assert faults(before | wrong, after | wrong) == [
        ("old", "out of tolerance on both commits"),
        ("failing", "error failed"),
        ("gone", "stopped running"),
        ("zero", "error worse"),
        ("far", "error 3.00× worse"),
        ("near", "error 1.11× worse"),
    ]


def test_small_changes_fixes_and_new_series_pass():
    before = {name("same"): 1, name("better"): 2, name("fixed", RIGHT): None}
    after = {name("same"): 1.09, name("better"): 1, name("fixed", RIGHT): 1, name("new"): 5}
    assert faults(before, after | {name("new", "track_spills"): 1}) == []


@pytest.mark.parametrize(
    ("share", "fault"), [(None, "crashes"), (1e6 + 1, "gives NaN"), (2.1, "out of tolerance")]
)
def test_a_wrong_case_is_named_once(share, fault):
    after = {name("op", RIGHT): None, name("op", SHARE): share, name("op"): 1e6}
    after[name("op", "track_gpu_time")] = None
    assert faults(dict.fromkeys(after, 1), after) == [("op", fault)]


def test_a_rise_within_tolerance_is_named_once():
    after = {name("op"): 1.9, name("op", SHARE): 1.9, name("other", SHARE): 1.9}
    found = faults(dict.fromkeys(after, 1), after)
    assert found == [("op", "error 1.90× worse"), ("other", "tolerance used 1.90× worse")]


def test_a_kernel_born_spilling_or_never_compiling_fails():
    broken, new = name("broken", "track_spills"), name("new", "track_spills")
    found = faults({broken: 1e6 + 1}, {broken: 1e6 + 1, new: 9})
    assert found == [("broken", "spills failed"), ("new", "spills 9.00× worse")]


def test_one_op_cannot_crowd_out_another():
    slow = {name(f"loud {size}", "track_gpu_time"): size for size in range(2, 50)}
    slow[name("quiet 1", "track_gpu_time")] = 1.2
    sides = [{key: timing(1e-6) for key in slow}, {k: timing(v * 1e-6) for k, v in slow.items()}]
    rows = verdict.markdown(verdict.findings(*sides), "all").splitlines()[4:]
    assert [" ".join(row.split()) for row in rows] == [
        "| family.loud | GPU time 49.00× worse | 48 | `family.Gpu.track_gpu_time('loud 49')` | 1 µs | 49 µs |",  # noqa: E501
        "| family.quiet | GPU time 1.20× worse | 1 | `family.Gpu.track_gpu_time('quiet 1')` | 1 µs | 1.2 µs |",  # noqa: E501
    ]


def test_a_series_that_the_suite_skips_on_both_commits_fails():
    ran, gone, never = map(name, ("ran", "gone", "never"))
    found = verdict.findings({ran: Value(1), gone: Value(1)}, {ran: Value(1)}, [ran, gone, never])
    faults = [(each.name, each.fault) for each in found]
    assert faults == [(gone, "stopped running"), (never, "runs on neither commit")]


@pytest.mark.parametrize(("triton", "excused"), [("3.6", set()), ("none", {"Sm90", "Simulated"})])
def test_only_the_lack_of_triton_excuses_a_series(monkeypatch, triton, excused):
    monkeypatch.setattr(check.suite.machine, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(check.suite.machine, "package_version", lambda _: triton)
    classes = [
        {each.cls for each in names}
        for names in check.expected([r"^activation\.(PortableCpu|Sm90|Simulated)\."])
    ]
    assert classes == [{"PortableCpu", "Sm90", "Simulated"} - excused, excused]


def test_a_timing_counts_only_if_it_rises_every_time(monkeypatch):
    always, twice, once = (name(case, "track_wall_ratio") for case in ("always", "twice", "once"))
    before = dict.fromkeys([always, twice, once], timing(1)) | {name("error"): Value(1)}
    after = dict.fromkeys([always, twice, once], timing(2)) | {name("error"): Value(2)}
    repeats, asked = iter([{once: timing(1)}, {twice: timing(1)}]), []

    def measure(base, head, patterns):
        asked.append(len(patterns))
        return {"env": check.Comparison("device", before, after | next(repeats))}

    monkeypatch.setattr(check, "measure", measure)
    found = check.confirmed({"env": verdict.findings(before, after)}, "base", "head")["env"]
    assert ({each.name.case for each in found}, asked) == ({"always", "error"}, [3, 2])


def test_a_repeat_that_fails_clears_no_suspect(monkeypatch):
    before, after = {name("op"): timing(1)}, {name("op"): timing(2)}
    failed = {"env": check.Comparison("device", {name("op"): Value(None)}, after)}
    monkeypatch.setattr(check, "measure", lambda *_: failed)
    assert check.confirmed({"env": verdict.findings(before, after)}, "base", "head")["env"]


def test_raw_cpu_time_has_a_wider_margin_and_a_negative_value_is_no_rise():
    loop = Name("family.CpuLoop.time_100_calls")
    found = [verdict.findings({loop: timing(1)}, {loop: timing(rise)}) for rise in (1.4, 1.6)]
    assert list(map(len, found)) == [0, 1]
    before = {name("same"): -5, name("risen"): -5}
    assert faults(before, before | {name("risen"): -4}) == [("risen", "error worse")]


def test_the_summary_gives_gains_and_fits_a_screen():
    now = {name(f"op{number} 1", "track_gpu_time"): timing(1e-6) for number in range(99)}
    lines = "\n".join(summary.lines(dict.fromkeys(now, timing(2e-6)), now)).splitlines()
    assert "family.op0 GPU time 2.00× better op0 1 2 µs 1 µs" in [
        " ".join(x.split()) for x in lines
    ]
    assert len(lines) < 55
