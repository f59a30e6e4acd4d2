"""benchmarks/accepted.toml, as people type it."""

# ruff: noqa: RUF001
import pytest

from history import accepted
from history.checkout import Refusal
from history.series import Name, Value

UNITS = {
    "track_time": "seconds",
    "track_error": "1 + ULP",
    "track_tolerance_used": "1 + share",
    "track_within_tolerance": "passed",
}
SUITE = {f"a.B.{t}": {"unit": unit, "params": [["'op 1x8'"], ["2"]]} for t, unit in UNITS.items()}
TIME = Name("a.B.track_time", ("'op 1x8'", "2"))
CLEAN = f'[[accepted]]\nseries = "{TIME}"\nlevel = "28 µs"\nreason = "It is now exact."\n'


@pytest.fixture
def load(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "accepted.toml").write_bytes(text.encode(encoding))
        return accepted.load(SUITE, tmp_path / "accepted.toml")

    return read


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("\n", "  \r\n"),
        ("[[", "\ufeff# A comment\n\n[["),
        ("28 µs", "28us"),
        ("28 µs", "28\u00a0\u03bcs "),
        ("28 µs", "0.028 MS"),
        ("28 µs", "2.8E-5 s"),
        ("'op 1x8', 2", '\\"op 1x8\\",2'),
        ("'op 1x8'", "‘op 1x8’"),
    ],
)
def test_other_spellings_mean_the_same(load, old, new):
    (entry,) = load(CLEAN.replace(old, new))
    assert entry == (TIME, pytest.approx(28e-6), "It is now exact.", "")


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ('"28 µs"', "28", "expected a number and ns or µs or ms or s, got '28'"),
        ("28 µs", "28,5 µs", "got '28,5 µs'"),
        ("28 µs", "28 ULP", "got '28 ULP'"),
        ("28 µs", "1e999 s", "finite"),
        ("28 µs", "-1 s", "0 or more"),
        ('"28 µs"', "“28 µs”", "line 3"),
        ("It is now exact.", " ", "some text as the reason"),
        ("reason", "raeson", "got series, level, raeson"),
        ("track_time", "track_tim", "the nearest is a.B.track_time"),
        ("[[accepted]]", "[accepted]", r"its own \[\[accepted\]\]"),
        ("[[accepted]]", "", "got series, level, reason"),
        ("[[accepted]]", CLEAN + "[[accepted]]", "entry 2 .* has an entry already"),
    ],
)
def test_a_mistake_is_named(load, old, new, complaint):
    with pytest.raises(Refusal, match=complaint):
        load(CLEAN.replace(old, new))


def test_another_encoding_is_named(load):
    with pytest.raises(Refusal, match="UTF-8"):
        load(CLEAN, "utf-16")


@pytest.mark.parametrize(
    ("track", "level"),
    [("within_tolerance", "1"), ("tolerance_used", "101%"), ("error", "1e6 ULP")],
)
def test_a_wrong_result_cannot_be_accepted(load, track, level):
    with pytest.raises(Refusal, match="a wrong result cannot be accepted"):
        load(CLEAN.replace("track_time", f"track_{track}").replace("28 µs", level))


def test_an_entry_holds_up_to_its_level_and_on_its_device(load):
    template = accepted.template(TIME, Value(28e-6, {"repeat": 15}, unit="seconds"), "Big_GPU")
    entries = load(template.replace('""', '"Why."'))

    def is_covered(median, device="Big_GPU", name=TIME):
        return bool(accepted.covering(entries, name, Value(median, unit="seconds"), device))

    assert [is_covered(each) for each in (26e-6, 29e-6, 31e-6, None)] == [True, True, False, False]
    assert not is_covered(28e-6, device="Small_GPU")
    assert not is_covered(28e-6, name=TIME.of_track("track_error"))


def test_a_share_near_its_tolerance_does_not_cover_one_beyond(load):
    (entry,) = load(CLEAN.replace("track_time", "track_tolerance_used").replace("28 µs", "99%"))
    assert not accepted.covering([entry], entry.name, Value(2.01, unit="1 + share"), "")
