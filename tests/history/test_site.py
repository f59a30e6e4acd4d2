"""The site of a history with planted faults, in a browser."""

import pytest

from tests.history.browser import browsing
from tests.history.project import Project

MARKUP = "<img src=x onerror=document.title=1>"
MACHINE, SUBJECT = f"box {MARKUP}", f"Break things {MARKUP}"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("site"))
    project.name_machine(MACHINE)
    commits = [project.commit() for _ in range(2)]
    project.plant_faults()
    with (project.package / "activation" / "__init__.py").open("a") as file:
        file.write("del silu_and_mul_quant\n")
    commits += [project.commit(SUBJECT), project.commit()]
    project.git("tag", "<img/src=x>")
    # Only the slowed op is timed, so a busy host can add no regression.
    series = (
        "HISTORY_ARGS=--bench 'activation.Portable.*(error|toler|silu_and_mul.,).*bf16.*1x4096'"
    )
    project.make("history", "site", series, f"COMMITS={' '.join(commits)}")
    with browsing(project.root / ".asv" / "html") as browser:
        browser.culprit = commits[2][:8]
        yield browser


@pytest.fixture(autouse=True)
def nothing_fails_to_load_and_no_name_becomes_markup(browser):
    yield
    assert browser.errors() == []
    assert browser.all("img[src=x]") == []


def test_the_landing_page_names_each_fault_and_its_commit(browser):
    browser.open("")
    assert browser.all(".machine")[0].text == MACHINE
    rows = [row.text for row in browser.all(".regressions tr")[1:]]
    assert len(rows) == 5
    for expected in (
        "activation.gelu_quick crashes",
        "activation.gelu_tanh_and_mul gives NaN",
        "activation.gelu_and_mul out of tolerance",
        "activation.silu_and_mul damped wall ratio",
        "activation.silu_and_mul_quant no longer measured",
    ):
        (row,) = [row for row in rows if row.startswith(expected)]
        assert row.endswith(f"{browser.culprit} {SUBJECT}")
    assert len(browser.all("[data-family=activation] .trend:first-of-type circle")) == 4


def test_a_regression_links_to_its_graph(browser):
    browser.open("")
    next(a for a in browser.all(".regressions a") if a.text.startswith("silu_and_mul bf16")).click()
    browser.wait_for("#main-graph canvas")
    plot = "return $('#main-graph').data('plot')"
    assert browser.driver.execute_script(f"{plot}.getOptions().yaxis.axisLabel") == "ratio^0.25"
    assert browser.driver.execute_script(f"{plot}.getData()[0].data.length") == 4
    chosen = set(browser.wait_for("#graphdisplay-navigation-params .active"))
    assert {"silu_and_mul", "bf16", "1x4096"} <= chosen
    assert "gelu_quick" not in chosen
    facts = browser.tooltip("#graphdisplay-state-params a", MACHINE)
    assert f"cpu: processor of {MACHINE}" in facts


def test_time_and_error_are_both_on_asvs_regressions_page(browser):
    browser.open("index.html#/regressions")
    rows = browser.wait_for("#regressions-body tbody tr")
    for series in ("track_error('gelu_and_mul'", "track_damped_wall_ratio('silu_and_mul'"):
        assert any(series in row and browser.culprit in row for row in rows)


def test_names_units_and_source(browser):
    browser.open("graphs.html")
    assert "activation, portable CPU: error" in browser.wait_for(".benchmark-text")
    assert "def track_damped_wall_ratio(self, *_: Any) ->" in browser.tooltip(".benchmark-plot")
    browser.open("graphs.html#/summarylist")
    browser.wait_for("#summarylist-body tbody tr")
    assert MARKUP in browser.tooltip("#summarylist-navigation a")
    browser.open("source-activation.html")
    text = browser.all("main")[0].text
    assert all(each in text for each in ("1 + ULP", "class PortableCpu("))
