"""What the built files hold, and what becomes of results that cannot be shown."""

import gzip
import json
import re
import shutil
from xml.etree import ElementTree

import pytest
from asv.config import Config

from history import asv_compat, checkout, store, units
from history.checkout import Refusal
from history.site import build, links
from tests.history.project import ROOT
from tests.history.site import synthetic
from tests.history.site.synthetic import BAD, GOOD, History, changed, healthy

ATOM = {"": "http://www.w3.org/2005/Atom"}


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return synthetic.planted(tmp_path_factory.mktemp("planted"), "git@github.com:Some/fork.git")


def test_each_fault_is_named_in_real_units_with_its_range(planted):
    first, last = (planted.commits[at][:8] for at in (GOOD + 1, BAD))
    rows = [line for line in planted.lines() if line.startswith("kernels.") and "▲" in line]
    assert all(
        re.search(f"one of 4 commits: {first} .* to {last}", row)
        for row in rows
        if "more" not in row
    )
    assert [row.partition(" one of")[0] for row in rows] == [
        "kernels.crash ▲ crashes crash 1x8 50% of tolerance → failed",
        "kernels.nan ▲ gives NaN nan 1x8 50% of tolerance → no valid result",
        "kernels.wrong ▲ out of tolerance wrong 1x8 50% of tolerance → 300% of tolerance",
        "kernels.gone ▲ no longer measured gone 1x8 and 1 more",
        "kernels.fine ▲ spills worse fine 1x8 0 bytes → 16 bytes",
        "kernels.rough ▲ error 1.80x worse rough 1x8 0.5 ULP → 0.9 ULP",
        "kernels.slow ▲ GPU time 1.30x worse slow 1x8 and 1 more",
    ]


def test_whole_models_come_first_then_regressions_then_families(planted):
    headings = re.findall(r"<h2[^>]*>([^<]*)", planted.read("index.html"))
    assert headings == ["Whole models", "Regressions", "Families", "Cases"]


def test_a_case_has_all_its_series_with_its_peers_and_floor(planted):
    row, view = planted.case("kernels/slow 1x8")
    assert (row["gpu"]["peer"], row["gpu"]["ratio"]) == ("Rival", 0.8462)
    assert (row["floor"], row["tolerance"]) == (pytest.approx(13 / 8), "1 ULP")
    found = {
        each["title"]: (
            each["values"][-1],
            each["unit"],
            {r["name"]: r["value"] for r in each["references"]},
        )
        for each in view["series"]
    }
    assert found == {
        "GPU time": (1.3e-5, "s", {"floor": 8e-6, "Rival": 1.1e-5, "eager": 9e-5}),
        "wall ratio": (1, units.TIMES, {"floor": 1, "Rival": 2, "eager": 5}),
        "error": (0.5, "ULP", {}),
        "tolerance used": (50, "% of tolerance", {"limit": 100}),
        "peak memory": (4096, "bytes", {}),
        "spills": (0, "bytes", {}),
    }
    borrowed = planted.case("kernels/slow 4x8")[1]["series"][-1]
    assert borrowed["about"].endswith("Of the nearest compiled case, slow 1x8.")


def test_a_cpu_undoes_the_damping_and_lends_no_speed_to_a_simulated_case(tmp_path):
    history = History(tmp_path, 2)
    for at in (0, 1):
        history.add(
            at, changed({r"kernels\.Gpu": synthetic.SKIP, "Cpu|Simulated": 1, "damped": 1 + at})
        )
    times = {"wall": 2}, {}, {"eager": {"wall": 4}, "quick": {"wall": 3}}
    history.add_peers(1, {("fine", "1x8"): times, ("fine", "1x2"): times})
    history.add_peers(1, {("fine", "1x8"): ({"wall": 9}, *times[1:])}, part="sweep")
    assert "Wall ratio: 16.0x the first" in history.build().lines()
    assert "portable path" in history.read("index.html")
    timed, view = history.case("kernels/fine 1x8")
    assert (timed["time"]["value"], timed["wall"]) == (16, {"ratio": 1.5, "peer": "quick"})
    assert {r["name"]: r["value"] for r in view["series"][0]["references"]} == {
        "quick": 0.75,
        "eager": 1,
    }
    simulated, _ = history.case("kernels/fine 1x2")
    assert (simulated["time"], simulated["wall"]) == (None, None)


def test_every_kind_of_ordinary_benchmark_can_regress(tmp_path):
    history = History(tmp_path, 2)
    history.add(0)
    history.add(1, lambda name: healthy(name) * (1 if name.family == "kernels" else 3))
    names = [name for name in asv_compat.names(synthetic.described()) if name.family != "kernels"]
    assert {each[0] for each in history.build().open_regressions()} == set(map(str, names))
    assert {name.track.split("_")[0] for name in names} == {
        "time",
        "timeraw",
        "mem",
        "peakmem",
        "track",
    }
    titles = [each["title"] for each in history.case("plain/Bare")[1]["series"]]
    assert titles == ["time of import", "count", "size of list", "peak memory of list"]
    for case in ("plain/time_alone", "deep/inner.track_depth", "deep/inner.Nested(param1=2)"):
        assert history.case(case)[0]["status"] == ["open"]


def test_every_link_leads_somewhere(planted):
    pages = {path.name: path.read_text() for path in planted.html.glob("*.html")}
    hrefs = {
        each for text in pages.values() for each in re.findall(r'(?:href|src)="([^"]*)"', text)
    }
    for row in planted.data("box/cases"):
        view = planted.case(row["name"])[1]
        hrefs |= {href for each in (view, *view["series"]) for _, href in each["links"]}
    for href in (each for each in hrefs if not each.startswith("https://github.com/")):
        assert (planted.html / re.split("[?#]", href)[0]).exists(), href
    page, line = dict(planted.case("kernels/slow 1x8")[1]["series"][0]["links"])["class"].split("#")
    assert f'<span id="{line}">class Gpu(' in pages[page]


def test_the_feed_has_absolute_links_and_plain_titles(planted):
    entries = ElementTree.parse(planted.html / "regressions.xml").findall("entry", ATOM)
    titles = [entry.findtext("title", namespaces=ATOM) for entry in entries]
    assert len(titles) == 7
    assert {
        "kernels.crash: crashes on box",
        f"kernels.rough: error 1.80{units.TIMES} worse on box",
    } < {*titles}
    for entry in entries:
        page, content = (
            entry.find("link", ATOM).get("href"),
            entry.findtext("content", namespaces=ATOM),
        )
        assert page.startswith("https://some.github.io/fork/case.html?machine=box&case=kernels/")
        assert f'href="https://github.com/Some/fork/commit/{planted.commits[BAD]}"' in content
        assert "<img" not in content
    for page in ("index.html", "case.html", "graphs.html"):
        assert re.search(
            'rel="alternate" type="application/atom[^>]*regressions.xml', planted.read(page)
        )


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("https://user:secret@example.com:8443/a/b.git", "https://example.com:8443/a/b"),
        ("https://example.com/a/b/", "https://example.com/a/b"),
        ("ssh://git@example.com:22/a/b.git", "https://example.com/a/b"),
        ("git@example.com:a/group/b.git", "https://example.com/a/group/b"),
        ("/srv/git/b.git", ""),
        ("../b", ""),
        ("file:///srv/b.git", ""),
        ("alias:a/b", ""),
    ],
)
def test_a_remotes_web_address_has_no_secret(remote, expected):
    assert links.web_address(remote) == expected


def test_the_configuration_overrides_the_remote(tmp_path):
    history = History(tmp_path, 1)
    history.git("remote", "add", "origin", "git@github.com:Some/fork.git")
    history.conf.show_commit_url, history.conf.site_url = (
        "https://example.com/c/",
        "https://example.com/s",
    )
    history.add(0)
    assert history.build().story.links == ("https://example.com/c/", "", "https://example.com/s/")


@pytest.mark.parametrize(
    "content",
    [b"", b"{}", b"[]", b'{"results": {', gzip.compress(b"{}")[:-5]],
    ids=["empty", "object", "list", "cut", "cut gzip"],
)
def test_a_damaged_file_is_named_and_skipped(tmp_path, capsys, content):
    history = History(tmp_path, 3)
    path = [history.add(at) for at in range(3)][1]
    history.add_peers(0, {})
    damaged = path, path.with_name(f"{history.commits[2][:8]}.peers.gz")
    for each in damaged:
        each.write_bytes(content)
    page, printed = history.build().read("index.html"), capsys.readouterr().err
    assert all(f"box/{each.name}" in text for each in damaged for text in (page, printed))
    assert history.data("site")["machines"][0]["measured"] == [0, 2]
    assert "toy.cu" in page
    assert str(tmp_path) not in page
    assert "No open regression" not in page


def test_a_damaged_file_of_accepted_regressions_accepts_nothing(tmp_path):
    suite = shutil.copytree(synthetic.TOY_SUITE, tmp_path / "mistyped_suite")
    (suite / "accepted.toml").write_text("[[accepted]")
    history = History(tmp_path, 2, suite=suite)
    history.add(0)
    history.add(1, changed({r"gpu_time\('meant', '1x8'": 1.5e-5}))
    assert len(history.build().open_regressions()) == 1
    assert "mistyped_suite/accepted.toml" in history.read("index.html")


@pytest.mark.parametrize("cause", ["shallow", "squashed"])
def test_results_that_cannot_be_placed_are_listed(tmp_path, capsys, cause):
    history = History(tmp_path, 4)
    for at in range(4):
        history.add(at, changed({"time_alone": 1 + (at > 0)}))
    if cause == "shallow":
        history.git(
            "clone", "--bare", "--depth=2", f"file://{history.repository}", tmp_path / "clone"
        )
        history.repository, lost = tmp_path / "clone", history.commits[:2]
    else:
        identity = "-c", "user.name=a", "-c", "user.email=a@example.com"
        squashed = history.git(*identity, "commit-tree", "-m", "Import", "main^{tree}").strip()
        history.git("update-ref", "refs/heads/main", squashed)
        with pytest.raises(Refusal, match="no commit of main has results"):
            history.build()
        assert history.commits[0][:8] in capsys.readouterr().err
        history.add(squashed)
        lost = history.commits
    page, printed = history.build().read("index.html"), capsys.readouterr().err
    for text in (page, printed):
        assert cause in text
        assert sorted(re.findall(r"(\w{8}) on box", text)) == sorted(each[:8] for each in lost)
    assert "No open regression" not in page


def test_results_of_a_benchmark_that_has_changed_are_left_out_by_name(tmp_path):
    history = History(tmp_path, 2)
    path = history.add(0, changed({"time_alone": 1e-9}))
    run = json.loads(path.read_text())
    run["results"]["plain.time_alone"][2] = "another version"
    path.write_text(json.dumps(run))
    history.add(1)
    assert history.build().open_regressions() == []
    assert "<li>plain.time_alone</li>" in history.read("index.html")
    assert "No open regression on box" in history.lines()


def test_asvs_pages_show_each_branch_and_a_range_narrows_the_site(tmp_path):
    history = History(tmp_path, 3)
    history.git("branch", "old", history.commits[1])
    for at in range(3):
        history.add(at)
    history.build(["main", "old"], only=history.commits[1:])
    graphs = history.html.glob("graphs/branch-*/**/plain.time_alone.json")
    found = {
        path.relative_to(history.html).parts[1]: json.loads(path.read_text()) for path in graphs
    }
    assert found == {"branch-main": [[1, 1e-5], [2, 1e-5]], "branch-old": [[1, 1e-5]]}


def test_the_landing_page_does_not_grow_with_the_history(tmp_path):
    sizes = []
    for commits in (60, 300):
        history = History(tmp_path / str(commits), commits)
        for at in range(commits):
            history.add(at, bench="kernels.Gpu.track_(gpu_time|tolerance)")
        sizes.append(len(history.build().read("index.html")))
    assert sizes[1] < 1.05 * sizes[0]


@pytest.mark.slow
def test_every_value_that_comes_with_the_repository_is_shown(tmp_path):
    runs = list(store.runs([store.SHIPPED]))
    branch = checkout.find_commit("HEAD") and checkout.git("rev-list", "--first-parent", "HEAD")
    if not all(run["commit_hash"] in (branch or "") for run in runs):
        pytest.skip("needs the repository's history")
    story = build.write(
        Config.load(str(ROOT / "asv.conf.json")), [store.SHIPPED], tmp_path, ["HEAD"]
    )
    assert story.notices == {}

    def data(name):
        return json.loads((tmp_path / "data" / f"{name}.js").read_text().partition("=")[2])

    shown = {}
    for machine in story.machines:
        for row in data(f"{machine.id}/cases"):
            for series in data(f"{machine.id}/{row['file']}")["series"]:
                for at, value in zip(machine.commits, series["values"], strict=True):
                    key = machine.name, story.commits[at].hash, row["name"], series["benchmark"]
                    shown.setdefault(key, []).append(value)
    checked = 0
    for run in runs:
        for name, value in asv_compat.read(run, story.suite.described).items():
            unit = units.of(value.unit)
            if (
                value.unit != "passed"
                and value.median is not None
                and not unit.is_worst(value.median)
            ):
                key = (
                    run["params"]["machine"],
                    run["commit_hash"],
                    story.suite.case_of[story.suite.column[name]].name,
                    name.benchmark,
                )
                assert pytest.approx(unit.real(value.median), rel=1e-4) in shown[key], name
                checked += 1
    assert checked > 6000
