"""Made-up results in a repository of empty commits, and the site that is built from them."""

import functools
import gzip
import itertools
import json
import math
import os
import re
import subprocess
from pathlib import Path
from unittest import mock

from asv.config import Config

from history import asv_compat, store
from history.series import Name
from history.site import build
from history.site.suite import Suite
from tests.history.project import ROOT

TOY_SUITE = Path(__file__).with_name("toy_suite")
SKIP = math.nan
_HEALTHY = {"seconds": 1e-5, "bytes": 4096, "1 + ULP": 1.5, "1 + share": 1.5}
_START = 1_780_000_000


@functools.cache
def described(folder=TOY_SUITE):
    return Suite(folder).described


def healthy(name, suite=None):
    """On a GPU."""
    unit = (suite or described())[name.benchmark]["unit"]
    return SKIP if name.cls in ("PortableCpu", "Simulated") else _HEALTHY.get(unit, 1)


def changed(changes, usual=healthy):
    """Takes the value of the last pattern that a series' name matches."""

    def value(name):
        found = [value for pattern, value in changes.items() if re.search(pattern, str(name))]
        return found[-1] if found else usual(name)

    return value


class History:
    def __init__(self, folder, commits, subject="Commit number {}", suite=TOY_SUITE):
        self.repository, self.store, self.html = (folder / n for n in ("git", "store", "html"))
        self.suite, self.clock = suite, itertools.count(1000 * _START)
        self.conf = Config.load(str(ROOT / "asv.conf.json"))
        self.conf.benchmark_dir = suite
        self.repository.mkdir(parents=True)
        self.git("init", "--bare", "--initial-branch=main")
        stream = "".join(
            f"commit refs/heads/main\ncommitter a <a@example.com> {_START + 86400 * i} +0000\n"
            f"data <<END\n{subject.format(i)}\nEND\n"
            for i in range(commits)
        )
        self.git("fast-import", input=stream)
        self.commits = self.git("rev-list", "--reverse", "main").split()

    def git(self, *arguments, **options):
        options |= {"cwd": self.repository, "text": True, "capture_output": True, "check": True}
        return subprocess.run(["git", *map(str, arguments)], **options).stdout

    def add(self, at, value=healthy, machine="box", bench="", is_marked=True, **facts):
        """Stores a run as asv would, which gives NaN for what `bench` does not select."""
        results, started = {}, next(self.clock)
        for benchmark, each in described(self.suite).items():
            names = [Name(benchmark, params) for params in itertools.product(*each["params"])]
            if any(re.search(bench, str(name)) for name in names):
                values = [value(name) if re.search(bench, str(name)) else SKIP for name in names]
                values = None if set(values) == {None} else values
                results[benchmark] = [values, each["params"], each["version"], started, 0.1]
        params = {
            "machine": machine,
            "device": "Toy_GPU",
            "python": "3.11",
            "torch": "2.13",
        } | facts
        commit = self.commits[at] if isinstance(at, int) else at
        run = {
            "commit_hash": commit,
            "env_name": f"{params['device']}-torch{params['torch']}",
            "date": 1000 * _START,
            "params": params,
            "python": "3.11",
            "requirements": {},
            "result_columns": ["result", "params", "version", "started_at", "duration"],
            "results": results,
            "durations": {asv_compat.SELECTED.format(bench): 0} if is_marked else {},
            "version": 2,
        }
        path = self.store / machine / f"{commit[:8]}-{run['env_name']}.json"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run))
        return path

    def add_peers(self, at, cases, machine="box", part=None):
        """`cases` has the times of fastkern, the floor and each peer, by the case's parameters."""
        rows = [
            {"family": "kernels", "key": key, "ours": ours, "floor": floor, "peers": peers}
            for key, (ours, floor, peers) in cases.items()
        ]
        snapshot = {"commit": self.commits[at], "facts": {}, "packages": {"rival": "1.0"}}
        snapshot |= {"cases": rows, "kernels": [{"kernel": "toy.cu", "registers": 40}]}
        path = self.store / machine / store.snapshot_name(self.commits[at], part)
        path.write_bytes(gzip.compress(json.dumps(snapshot).encode()))

    def build(self, branches=("main",), **options):
        kept = {name: value for name, value in os.environ.items() if not name.startswith("GITHUB_")}
        with mock.patch.dict(os.environ, kept | {"GIT_DIR": str(self.repository)}, clear=True):
            self.story = build.write(self.conf, [self.store], self.html, branches, **options)
        return self

    def read(self, name):
        return (self.html / name).read_text()

    def data(self, name):
        return json.loads(self.read(f"data/{name}.js").partition("=")[2])

    def case(self, name, machine="box"):
        (row,) = (row for row in self.data(f"{machine}/cases") if row["name"] == name)
        return row, self.data(f"{machine}/{row['file']}")

    def lines(self, page="index.html"):
        """The text of each row, heading, item or paragraph."""
        text = self.read(page).replace("\N{MULTIPLICATION SIGN}", "x").replace("&nbsp;", " ")
        blocks = re.split(r"</(?:tr|dd|dt|p|h\d|summary)>", text)
        return [" ".join(re.sub("<[^>]*>", " ", block).split()) for block in blocks]

    def open_regressions(self):
        """Each as its series, its fault, and the commits on either side of it."""
        return [
            (each["series"], each["fault"], *map(self.commits.index, (each["good"], each["bad"])))
            for each in json.loads(self.read("open-regressions.json"))
        ]


MARKUP = "<img src=x onerror=document.title=1>"
CPU_MACHINE = f"laptop {MARKUP}"
GOOD, BAD = 3, 7
FAULTS = {
    r"Gpu.track_gpu_time\('slow'": 1.3e-5,
    r"track_(error|tolerance_used)\('rough', '1x8'": 1.9,
    r"\('(crash|nan|wrong)', '1x8'": None,
    r"track_error\('(crash|nan)', '1x8'": 1e6 + 1,
    r"track_tolerance_used\('nan', '1x8'": 1e6 + 1,
    r"track_(error|tolerance_used)\('wrong', '1x8'": 4,
    r"\('gone'": SKIP,
    r"track_gpu_time\('meant', '1x8'": 1.5e-5,
    r"Sm90.*'fine'": 17,
}


def planted(folder, remote=None):
    """Two machines. On the GPU each op but `fine` goes wrong, somewhere in four commits."""
    history = History(folder, 12, subject=f"Commit number {{}} {MARKUP}")
    history.git("tag", "<img/src=x>", history.commits[2])
    if remote:
        history.git("remote", "add", "origin", remote)
    for at in (0, 1, 2, GOOD, BAD, 8, 9, 11):
        history.add(at, changed(FAULTS if at >= BAD else {}))
    for at, torch in ((2, "2.13"), (GOOD, "2.13"), (9, "2.14"), (11, "2.14")):
        values = {r"kernels\.Gpu": SKIP, "PortableCpu|Simulated": 1, r"Typed.*<img": at // 9 + 1}
        history.add(at, changed(values), CPU_MACHINE, device="Toy_CPU", torch=torch)
    ours, floor = {"gpu": 1.3e-5, "wall": 2e-5}, {"gpu": 8e-6, "wall": 2e-5}
    peers = {"eager": {"gpu": 9e-5, "wall": 1e-4}, "Rival": {"gpu": 1.1e-5, "wall": 4e-5}}
    cases = {("slow", "1x8"): (ours, floor, peers), ("fine", "4x8"): (ours, {}, {})}
    history.add_peers(11, cases | {("fine", "1x8"): (ours | {"gpu": 1e-5}, floor, peers)})
    return history.build()
