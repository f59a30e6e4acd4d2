"""Adapts asv's own pages: their scripts come from the site itself, and names stay text."""

from __future__ import annotations

import re
import shutil
from importlib import metadata
from pathlib import Path

GRAPHS = "graphs.html"
_VENDOR = Path(__file__).with_name("vendor")
_REMOTE_FILE = re.compile(r'(src|href)="https://[^"]*/([^"/]+\.(?:js|css))" integrity="[^"]*"')


def _as_text(expression: str) -> str:
    return f"$('<span/>').text({expression}).html()"


_MACHINE = (
    "details.push(key + ': ' + val)",
    f"details.push({_as_text('key')} + ': ' + {_as_text('val')})",
)
_SOURCE = "title: bm.code,", f"title: {_as_text('bm.code')},"
_TITLE = (
    '$("#title").text(bm_name)',
    '$("#title").text($.asv.main_json.benchmarks[bm_name].pretty_name)',
)
_TAB = '<li id="nav-li-" class="active">'
_EDITS = {
    "graphdisplay.js": [_MACHINE, _SOURCE, _TITLE, ("+ tag +", f"+ {_as_text('tag')} +")],
    "summarygrid.js": [_SOURCE],
    "summarylist.js": [_MACHINE],
    "index.html": [(_TAB, f'<li><a href="index.html">Overview</a></li>{_TAB}')],
}


def _local(match: re.Match[str]) -> str:
    attribute, name = match.groups()
    for candidate in (name, name.replace(".min.", ".")):
        for path in _VENDOR.glob(f"*/{candidate}"):
            return f'{attribute}="vendor/{path.relative_to(_VENDOR).as_posix()}"'
    raise RuntimeError(f"this asv loads {name}, which {_VENDOR} lacks")


def adapt(html: Path) -> None:
    """asv's front page becomes `GRAPHS`."""
    for name, edits in _EDITS.items():
        text = (html / name).read_text()
        for old, new in edits:
            if old not in text:
                raise RuntimeError(f"expected {old!r} in asv's {name}; this asv has another site")
            text = text.replace(old, new)
        (html / name).write_text(text)
    (html / GRAPHS).write_text(_REMOTE_FILE.sub(_local, (html / "index.html").read_text()))
    shutil.copytree(_VENDOR, html / "vendor")
    licence = metadata.distribution("asv").read_text("licenses/LICENSE.rst")
    (html / "vendor" / "asv-LICENSE.txt").write_text(
        licence or "asv is under the BSD 3-Clause licence."
    )
