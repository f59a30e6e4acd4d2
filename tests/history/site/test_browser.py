"""A visitor's way through a site with planted faults and two machines, served under a sub-path."""

import re
from urllib.parse import urlencode

import pytest

from tests.history.browser import browsing
from tests.history.site import synthetic
from tests.history.site.synthetic import BAD, CPU_MACHINE, GOOD, MARKUP

pytestmark = pytest.mark.slow
Keys = pytest.importorskip("selenium.webdriver.common.keys").Keys

SITE, UNLINKED = "linked/html/", "unlinked/html/"
CHART = """const canvas = document.querySelector(`[data-series$='${arguments[0]}'] canvas`);
    const chart = Chart.getChart(canvas);"""
PLOT = "const plot = $('#main-graph').data('plot');"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One site with a remote on the test's own server and with none, and one of two hosts."""
    folder = tmp_path_factory.mktemp("sites")
    with browsing(folder) as browser:
        browser.history = synthetic.planted(folder / "linked", f"{browser.address}/forge.git")
        synthetic.planted(folder / "unlinked")
        moved = synthetic.History(folder / "moved", 2)
        moved.add(0, cpu="a")
        moved.add(1, synthetic.changed({"time_alone|gpu_time.*slow.*1x8": 3e-5}), cpu="b")
        moved.build()
        for commit in browser.history.commits:
            page = folder / "forge" / "commit" / commit / "index.html"
            page.parent.mkdir(parents=True)
            page.write_text(f"<link rel=icon href=data:,><h1>{commit}</h1>")
        yield browser


@pytest.fixture
def browser(served):
    served.emulate()
    yield served
    assert served.errors() == []
    assert served.all("img[src=x]") == []


def short(browser, at):
    return browser.history.commits[at][:8]


def case_page(name, site=SITE, **more):
    return f"{site}case.html?{urlencode({'case': name, **more})}"


def texts(browser, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.innerText)"
    found = browser.run(script, selector)
    return [" ".join(each.split()).replace("\N{MULTIPLICATION SIGN}", "x") for each in found]


def reading(browser, track):
    return texts(browser, f"[data-series$='{track}'] .reading")[0]


@pytest.mark.parametrize(
    ("case", "track", "before", "after", "label"),
    [
        ("slow 1x8", "track_gpu_time", "10 µs", "13 µs", "regression"),
        ("rough 1x8", "track_error", "0.5 ULP", "0.9 ULP", "regression"),
        ("crash 1x8", "track_gpu_time", "10 µs", "✕ crashes", "crashes"),
        ("nan 1x8", "track_error", "0.5 ULP", "△ gives NaN", "gives NaN"),
        ("wrong 1x8", "track_error", "0.5 ULP", "3 ULP □ out of tolerance", "out of tolerance"),
    ],
    ids=["slowdown", "error", "crash", "nan", "wrong"],
)
def test_from_the_landing_page_to_the_commit(browser, case, track, before, after, label):
    browser.open(SITE)
    browser.click(".open-findings a", case)
    assert texts(browser, "h1") == [case]
    suspects = [each[:8] for each in texts(browser, ".finding li")]
    assert suspects == [short(browser, at) for at in range(GOOD + 1, BAD + 1)]
    assert texts(browser, "#selected") == [
        f"{short(browser, BAD)} 2026-06-04 Commit number 7 {MARKUP}"
    ]
    assert reading(browser, track) == after

    drawn = "return JSON.parse(JSON.stringify(chart.config.options.plugins.annotation.annotations))"
    marks = {each["type"]: each for each in browser.run(CHART + drawn, track)}
    assert (marks["box"]["xMin"], marks["box"]["xMax"]) == (GOOD + 0.5, BAD + 0.5)
    assert marks["label"]["content"] == label
    line, faults = browser.run(
        f"{CHART} return chart.data.datasets.map(set => set.data.map(p => p.y))", track
    )
    assert len(faults) == (0 if label == "regression" else 4)
    assert (line[-1] is None) == (label in ("crashes", "gives NaN"))

    browser.press("#slider", Keys.ARROW_LEFT)
    assert reading(browser, track) == before
    browser.back()
    browser.click("#selected a")
    assert browser.wait_for("h1") == [browser.history.commits[BAD]]


def test_a_click_selects_a_point_and_the_address_holds_the_view(browser):
    from selenium.webdriver import ActionChains

    browser.open(case_page("kernels/slow 1x8"))
    place = """const {x, y} = chart.getDatasetMeta(0).data[1];
        return [x - chart.width / 2, y - chart.height / 2]"""
    canvas = browser.all("canvas")[0]
    browser.run("arguments[0].scrollIntoView({block: 'center'})", canvas)
    x, y = map(round, browser.run(CHART + place, "track_gpu_time"))
    ActionChains(browser.driver).move_to_element_with_offset(canvas, x, y).click().perform()
    browser.wait_for(f"#selected a[href$='{browser.history.commits[1]}']")
    tooltip = browser.run(f"{CHART} return chart.tooltip.body[0].lines", "track_gpu_time")
    assert tooltip == [f"Commit number 1 {MARKUP}", "10 µs"]
    assert "eager: 90 µs (above the chart)" in texts(browser, ".legend li")
    browser.choose("#scale", "log")
    browser.driver.refresh()
    browser.settle()
    assert texts(browser, "#selected")[0].startswith(short(browser, 1))
    assert {"floor: 8 µs", "Rival: 11 µs", "eager: 90 µs"} < set(texts(browser, ".legend li"))
    browser.back()
    assert browser.run(f"{CHART} return chart.scales.y.type", "track_gpu_time") == "linear"

    browser.open(case_page("kernels/slow 1x8", span=2, at=short(browser, BAD)))
    assert browser.run(f"{CHART} return chart.data.datasets[0].data.map(p => p.x)", "gpu_time") == [
        GOOD,
        BAD,
    ]


def test_axes_can_be_read_even_where_nothing_changes(browser):
    browser.open(case_page("kernels/fine 4x8"))
    script = """return Object.values(Chart.instances).map(({scales: {x, y}, data}) => [
        x.ticks.map(t => t.label), y.ticks.map(t => t.label), y.min, y.max,
        data.datasets[0].data.map(p => p.y)])"""
    charts = browser.run(script)
    assert len(charts) == 6
    for commits, labels, low, high, values in charts:
        assert commits[-1] == [short(browser, 11), "2026-06-08"]
        assert len(set(labels)) == len(labels) > 2
        assert low < min(values) <= max(values) < high


def test_the_other_machine_shows_its_upgrade_and_an_accepted_rise_its_reason(browser):
    browser.open(SITE)
    assert texts(browser, ".machine") == ["box", CPU_MACHINE]
    browser.click(".upgrade-findings a", "Typed")
    (finding,) = texts(browser, ".finding")
    assert re.search("from 1 s to 2 s plain.Typed.time_call.* torch 2.13 → 2.14$", finding)
    browser.choose("#machine", "box")
    assert (texts(browser, ".finding"), reading(browser, "time_call")) == ([], "10 µs")
    browser.open(SITE)
    browser.click("summary", "Accepted: 1")
    browser.click(".accepted-findings a", "meant")
    assert re.match("◆ Accepted: .* It now checks its bounds", texts(browser, ".finding")[0])


def test_cases_can_be_searched_filtered_and_sorted_by_keyboard(browser):
    def listed():
        return texts(browser, "#case-rows a")

    browser.open(SITE)
    browser.press(".open-findings summary", Keys.ENTER)
    assert browser.wait_for(".open-findings details[open] a") == ["gone 4x8"]
    browser.press("a.losing", Keys.ENTER)
    browser.wait_for("#show option:checked[value=losing], #case-rows tr:only-child")
    assert texts(browser, "#case-rows tr") == [
        "slow 1x8 kernels ▲ regressed 13 µs GPU time ▼ 0.846x Rival 2.00x Rival 1.63x "
        "0.5 ULP 50% limit: 1 ULP"
    ]
    browser.choose("#show", "")
    browser.press("#search", "1X8 kern")
    assert len(listed()) == 8
    for _ in range(2):
        browser.press("[data-name=time] button", Keys.ENTER)
    order = listed()
    assert order[4:6] == ["meant 1x8", "slow 1x8"]
    browser.driver.refresh()
    browser.settle()
    assert (listed(), browser.all("#search")[0].get_property("value")) == (order, "1X8 kern")
    browser.back()
    assert (
        set(listed()[-4:])
        == set(order[:4])
        == {f"{op} 1x8" for op in ("crash", "nan", "wrong", "gone")}
    )

    browser.open(f"{SITE}?q=4x8&family=kernels")
    rows = " ".join(texts(browser, "#case-rows tr"))
    assert all(why in rows for why in ("not compared", "no peer", "no floor"))
    assert "" not in texts(browser, "#case-rows td")


def test_any_two_commits_or_machines_can_be_compared(browser):
    browser.open(case_page("kernels/slow 1x8", at=short(browser, BAD)))
    browser.click("#compare")
    rows = texts(browser, "#rows tr")
    assert "slow 1x8 kernels GPU: GPU time 10 µs 13 µs ▲ 1.30x worse" in rows
    assert rows[0] == "crash 1x8 kernels GPU: error 0.5 ULP ✕ crashes ▲ fails"
    browser.choose("#a_at", short(browser, 11))
    assert texts(browser, "#rows tr") == []
    browser.choose("#b", browser.history.story.machines[1].id)
    browser.driver.refresh()
    browser.settle()
    assert "fine 1x8 kernels sm_90: spills 16 bytes 0 bytes ▼ better" in texts(browser, "#rows tr")
    browser.click("#rows a", "Typed")
    assert reading(browser, "time_call") == "2 s"


def test_wall_times_from_two_hosts_are_neither_joined_nor_judged(browser):
    browser.open(case_page("plain/time_alone", site="moved/html/"))
    assert "The line breaks where the host changes." in texts(browser, "#charts li")
    browser.click("#compare")
    assert texts(browser, "#rows tr") == [
        "slow 1x8 kernels GPU: GPU time 10 µs 30 µs ▲ 3.00x worse"
    ]
    assert texts(browser, "#count")[0].endswith("from two hosts are not judged: 1.")


@pytest.mark.parametrize(
    ("page", "complaint"),
    [
        ("case.html?case=nothing", "no results for the case “nothing”"),
        ("case.html?case=kernels/slow+1x8&at=0000", "“0000” was not measured"),
        (f"index.html?{urlencode({'machine': MARKUP})}", f"machine “{MARKUP}”"),
        ("compare.html?b_at=0000", "“0000” was not measured"),
    ],
    ids=["case", "commit", "machine", "comparison"],
)
def test_a_stale_address_says_what_is_missing(browser, page, complaint):
    browser.open(SITE + page)
    assert complaint in browser.wait_for("#problem")[0]


def test_every_case_opens_even_from_disk(browser):
    for row in browser.history.data("box/cases"):
        if row["family"] != "kernels" and "param2=<class" not in row["name"]:
            browser.driver.get(case_page(row["name"], f"{browser.history.html.as_uri()}/"))
            browser.settle()
            assert texts(browser, "h1") == [row["title"]]
            assert browser.all("canvas")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_page_fits_a_phone(browser, scheme):
    browser.emulate(390, scheme)
    own = ["index.html", "case.html?case=kernels/slow+1x8", "compare.html?show=every"]
    own += ["source-kernels.html", "doc-history.html"]
    for page in own:
        browser.open(SITE + page)
        browser.run("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert browser.run("return document.documentElement.scrollWidth") == 390, page
        paper = browser.run("return getComputedStyle(document.body).backgroundColor")
        assert (int(re.findall(r"\d+", paper)[0]) < 128) == (scheme == "dark")
    for page, part in (
        ("kernels.Gpu.track_error", "#main-graph canvas"),
        ("/summarylist", "#summarylist-body td"),
    ):
        browser.open(f"{SITE}graphs.html#{page}")
        browser.wait_for(part)
        assert browser.run("return document.documentElement.scrollWidth") == 390, page


def click_a_point_of_asvs_graph(browser, site):
    browser.open(case_page("kernels/rough 1x8", site))
    browser.click("[data-series$=track_error] a", "asv's graph")
    browser.wait_for("#main-graph canvas")
    browser.run("window.open = url => { window.opened = url }")
    click = "$('#main-graph').trigger('plotclick', [{}, {datapoint: plot.getData()[0].data[4]}])"
    browser.run(PLOT + click)
    return browser.run("return window.opened")


def test_asvs_graph_is_in_real_units_and_leads_to_the_commit_and_the_case(browser):
    opened = click_a_point_of_asvs_graph(browser, SITE)
    assert opened == f"{browser.address}/forge/commit/{short(browser, BAD)}"
    assert browser.run(f"{PLOT} return plot.getOptions().yaxis.axisLabel") == "ULP"
    assert browser.run(f"{PLOT} return plot.getData().map(s => s.data.map(p => p[1]))") == [
        [0.5] * 4 + [0.9] * 4
    ]
    assert short(browser, 0) in browser.wait_for("#main-graph .flot-x-axis .tickLabel")[0]
    assert f"machine: {CPU_MACHINE}" in browser.tooltip("#graphdisplay-state-params a", CPU_MACHINE)
    browser.click("#case-views a", "rough 1x8")
    assert texts(browser, "h1") == ["rough 1x8"]


def test_asvs_graph_has_distinct_ticks_and_whole_names(browser):
    browser.open(f"{SITE}graphs.html#kernels.Gpu.track_tolerance_used?p-op='fine'")
    labels = browser.wait_for("#main-graph .flot-y-axis .tickLabel")
    assert len(set(labels)) == len(labels) > 2
    browser.open(f"{SITE}graphs.html#plain.Typed.time_call")
    browser.wait_for("#main-graph canvas")
    cut = "return $('.asv-navigation .btn').filter((_, b) => b.scrollWidth > b.clientWidth).length"
    assert browser.run(cut) == 0
    for benchmark in ("plain.track_named", "deep.inner.track_depth"):
        browser.open(f"{SITE}graphs.html#{benchmark}")
        browser.wait_for("#main-graph canvas")


def test_asvs_lists_link_to_commits_and_cases(browser):
    browser.open(f"{SITE}index.html#/regressions")
    rows = browser.wait_for("#regressions-body tbody tr")
    for series, values in (
        ("track_error('rough'", "0.500 ULP\t0.900 ULP"),
        ("track_gpu_time('slow'", "1.30x"),
    ):
        assert any(series in row and values in row and short(browser, BAD) in row for row in rows)
    browser.click("#regressions-body .case-link")
    assert browser.all(".finding")
    browser.open(f"{SITE}graphs.html#/summarylist")
    browser.wait_for(f".change-date a[href$='/forge/commit/{short(browser, BAD)}']")
    assert MARKUP in browser.tooltip("#summarylist-navigation a", "laptop")
    browser.open(f"{SITE}graphs.html")
    assert "kernels, portable CPU: wall ratio" in browser.wait_for(".benchmark-text")
    assert "def time_call(self, size):" in browser.tooltip(".benchmark-plot")


def test_with_no_address_there_is_no_link_to_a_commit(browser):
    assert click_a_point_of_asvs_graph(browser, UNLINKED) is None
    browser.open(f"{UNLINKED}graphs.html#/summarylist")
    assert browser.wait_for(".change-date a")
    assert browser.all(".change-date a[href]") == []
    browser.open(case_page("kernels/slow 1x8", UNLINKED))
    assert (len(browser.all(".finding li code")), browser.all("a code")) == (4, [])
