"""Copies asv's own pages, adapted: offline, readable on a phone, and with no dead link."""

from __future__ import annotations

import re
import shutil
from importlib import metadata, resources
from pathlib import Path

from history.site.story import GRAPHS

_VENDOR = Path(__file__).with_name("vendor")
_REMOTE_FILE = re.compile(
    r'(src|href)="https://[^"]*/([^"/]+\.(?:js|css))" integrity="[^"]*" crossorigin="anonymous"'
)

# Each edit is a piece of asv's text and its replacement. static/asv.js defines `asvExtras`.
_MACHINE = "details.push(key + ': ' + val)", "details.push(asvExtras.escaped(key + ': ' + val))"
_SOURCE = "title: bm.code,", "title: asvExtras.escaped(bm.code),"
_COMMIT_LINK = "attr('href', commit_url)", "attr('href', asvExtras.commitLink(commit_url))"
_HEADROOM = "min: 0", "min: 0, autoscaleMargin: 0.3"
_TAB = '<li id="nav-li-" class="active">'
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="stylesheet" href="static/asv.css"><script src="static/asv.js"></script></head>"""
_NOTE = """<p class="overview-note">These are the open rises. Crashes, NaN, accepted regressions and
upgrades are on <a href="index.html#regressions">the overview</a>.</p>"""
_EDITS = {
    "graphdisplay.js": [
        _MACHINE,
        _SOURCE,
        ("text(bm_name)", "text($.asv.main_json.benchmarks[bm_name].pretty_name)"),
        ("+ tag +", "+ asvExtras.escaped(tag) +"),
        ("'\">' + name + '</li>'", "'\">' + asvExtras.escaped(name) + '</li>'"),
        ("$.asv.pretty_unit(y, unit) +", "asvExtras.escaped($.asv.pretty_unit(y, unit)) +"),
        (
            "if (previous_hash !== commit_hash)",
            "if (commit_hash && $.asv.main_json.show_commit_url)",
        ),
        (
            "current_benchmark === null",
            "!$('#main-graph').is(':visible') || !$('#main-graph').width()",
        ),
        ("$.each(item[1], ", "$.each(data.length ? item[1] : [], "),
        (
            "handle_y_scale(options);",
            "handle_y_scale(options); asvExtras.fixAxes(options, graphs);",
        ),
        (
            "handle_y_scale(new_options);",
            "handle_y_scale(new_options); asvExtras.fixAxes(new_options, graphs);",
        ),
        (
            "var failures = 0;",
            "var failures = 0;"
            "asvExtras.listCases(current_benchmark, state, benchmark_param_selection);",
        ),
    ],
    "asv.js": [
        ("return x + '';", "return x + ' bytes';"),
        ("+ mem_units[i][0]", "+ mem_units[i][0] + 'B'"),
    ],
    "summarygrid.js": [
        _SOURCE,
        _HEADROOM,
        ("+ display_name +", "+ asvExtras.escaped(display_name) +"),
    ],
    "summarylist.js": [
        _MACHINE,
        _COMMIT_LINK,
        (
            "$.asv.main_json.show_commit_url + commit_2);",
            "asvExtras.commitLink($.asv.main_json.show_commit_url + commit_2));",
        ),
        (
            "tr.append(name_td);",
            "tr.append(name_td.append(' ', asvExtras.caseLink(row.name, row.idx, state)));",
        ),
    ],
    "regressions.js": [
        _COMMIT_LINK,
        ("factor.toFixed(2) + 'x'", "isFinite(factor) ? factor.toFixed(2) + 'x' : 'from zero'"),
        (
            "append(benchmark_link)",
            "append(benchmark_link, ' ', "
            "asvExtras.caseLink(benchmark_basename, parameter_idx, param_dict))",
        ),
    ],
    "asv_ui.js": [_HEADROOM, ("+ heading +", "+ asvExtras.escaped(heading) +")],
    "index.html": [
        (_TAB, f'<li><a href="index.html">Overview</a></li>{_TAB}'),
        ("</head>", _HEAD),
        ('<div id="regressions-body">', f'{_NOTE}<div id="regressions-body">'),
    ],
}


def _local(match: re.Match[str]) -> str:
    attribute, name = match.groups()
    for candidate in (name, name.replace(".min.", ".")):
        for path in _VENDOR.glob(f"*/{candidate}"):
            return f'{attribute}="vendor/{path.relative_to(_VENDOR).as_posix()}"'
    raise RuntimeError(f"this asv loads {name}, which {_VENDOR} lacks")


def write(html: Path) -> None:
    """asv's front page becomes `GRAPHS`."""
    for file in (resources.files("asv") / "www").iterdir():
        (html / file.name).write_bytes(file.read_bytes())
    for name, edits in _EDITS.items():
        text = (html / name).read_text("utf-8")
        for old, new in edits:
            if old not in text:
                raise RuntimeError(f"expected {old!r} in asv's {name}; this asv has another site")
            text = text.replace(old, new)
        (html / name).write_text(_REMOTE_FILE.sub(_local, text), "utf-8")
    (html / "index.html").rename(html / GRAPHS)
    shutil.copytree(_VENDOR, html / "vendor")
    licence = metadata.distribution("asv").read_text("licenses/LICENSE.rst")
    (html / "vendor" / "asv-LICENSE.txt").write_text(
        licence or "asv is under the BSD 3-Clause licence."
    )
