"""What we know of asv's internals: its result files, its discovery and its significance test.

`asv_plugin` and `asv_environment` are the parts that run inside asv itself.
"""

from __future__ import annotations

import itertools
import json
import math
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asv import _stats, config, environment, runner, util
from asv.benchmarks import Benchmarks
from asv.machine import Machine, MachineCollection
from asv.results import Results, get_filename

from history import asv_environment, checkout
from history.checkout import Refusal
from history.series import RIGHT, SPILLS, Name, Series, Value

Suite = dict[str, dict[str, Any]]
"""asv's description of each benchmark, with its `unit`, `params`, `param_names` and `version`."""
Run = dict[str, Any]
"""The content of a result file: one commit, on one machine, in one environment."""

SELECTED = "<selected {}>"
"""Among a run's durations, which asv keeps, this key records a pattern that the run measured."""

_FIELDS = {
    "commit_hash": str,
    "env_name": str,
    "date": int,
    "params": dict,
    "python": str,
    "requirements": dict,
    "result_columns": list,
    "results": dict,
}
_STATISTICS = ("ci_99_a", "ci_99_b", "q_25", "q_75", "number", "repeat")
_NUMBER_COLUMNS = ("result", *(f"stats_{name}" for name in _STATISTICS))
_SERIES_COLUMNS = (*_NUMBER_COLUMNS, "samples")
_NUMBER_TYPES = {float, int, bool, type(None)}


def discover() -> Suite:
    """The working tree's benchmarks. This builds no commit."""
    code = "import runpy, sys; sys.path.insert(0, sys.argv.pop(1)); del sys.argv[0];"
    code += "runpy.run_path(sys.argv[0], run_name='__main__')"
    with tempfile.NamedTemporaryFile() as file:
        script = runner.BENCHMARK_RUN_SCRIPT, "discover", checkout.ROOT / "benchmarks", file.name
        command = [sys.executable, "-c", code, checkout.ROOT / "src", *script]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise Refusal(f"benchmarks/ cannot be imported:\n{done.stderr.strip()}")
        return {each["name"]: each for each in json.load(file)}


def load_suite(results_dir: Path) -> Suite:
    """As the last `asv run` into this folder found it."""
    described = json.loads((results_dir / "benchmarks.json").read_text())
    return {name: each for name, each in described.items() if name != "version"}


def save_suite(suite: Suite, results_dir: Path) -> None:
    util.write_json(str(results_dir / "benchmarks.json"), suite, Benchmarks.api_version)


def names(suite: Suite) -> Iterator[Name]:
    for benchmark, described in suite.items():
        yield from (Name(benchmark, each) for each in itertools.product(*described["params"]))


def _row(run: Run, benchmark: str) -> dict[str, Any]:
    return dict(zip(run["result_columns"], run["results"][benchmark], strict=False))


def _is_skipped(value: Any) -> bool:
    return value != value


def _check_row(run: Run, benchmark: str) -> None:
    row = _row(run, benchmark) if isinstance(run["results"][benchmark], list) else {}
    axes = row.get("params")
    if not isinstance(axes, list) or not all(isinstance(axis, list) for axis in axes):
        raise ValueError(f"{benchmark} has no list of parameters")
    if not set(map(type, itertools.chain(*axes))) <= {str}:
        raise ValueError(f"{benchmark} has a parameter that is not a repr")
    count = math.prod(map(len, axes))
    for column in _SERIES_COLUMNS:
        values = row.get(column)
        if values is not None and (not isinstance(values, list) or len(values) != count):
            raise ValueError(f"{benchmark} does not have {count} values as its {column}")
        if column not in ("result", "samples") and not {*map(type, values or ())} <= _NUMBER_TYPES:
            raise ValueError(f"{benchmark} has a {column} that is not a number")


def validated(run: Any) -> Run:
    """Less the skipped benchmarks, and with inf or a non-number as a failure. Raises ValueError."""
    if not isinstance(run, dict):
        raise ValueError(f"it holds a {type(run).__name__}, not an object")
    if missing := [key for key, kind in _FIELDS.items() if not isinstance(run.get(key), kind)]:
        raise ValueError(f"it has no {', '.join(missing)}")
    if run.get("version") != Results.api_version or run["result_columns"][:1] != ["result"]:
        raise ValueError(f"it is not in asv's format {Results.api_version}")
    known = {*_SERIES_COLUMNS, "params", "version", "started_at", "duration", "profile"}
    if unknown := [column for column in run["result_columns"] if str(column) not in known]:
        raise ValueError(f"it has the unknown column {unknown[0]!r}")
    if not re.fullmatch(r"[0-9a-f]{40,64}", run["commit_hash"]):
        raise ValueError(f"{run['commit_hash']!r} is no commit's hash")
    facts = run["params"]
    if not facts.get("machine") or not set(map(type, facts.values())) <= {str, type(None)}:
        raise ValueError("its params do not describe a machine")
    if not all(isinstance(run.get(key, {}), dict) for key in ("durations", "env_vars")):
        raise ValueError("its durations or env_vars are not an object")
    kept = {}
    for benchmark, row in run["results"].items():
        _check_row(run, benchmark)
        # One inf makes asv's step detection run for ever, and fill the memory.
        values = row[0] and [
            value if type(value) in _NUMBER_TYPES and value not in (math.inf, -math.inf) else None
            for value in row[0]
        ]
        if values is None or not all(map(_is_skipped, values)):
            kept[benchmark] = [values, *row[1:]]
    return run | {"results": kept}


def file_name(run: Run) -> Path:
    """Where asv looks for this run, within its results folder."""
    return Path(get_filename(run["params"]["machine"], run["commit_hash"], run["env_name"]))


def place(run: Run) -> tuple[str, str]:
    """The machine and the environment. Only runs of one place can be compared."""
    return run["params"]["machine"], run["env_name"]


def selection(run: Run) -> list[str] | None:
    """The `--bench` patterns that were measured: "" is all. None if the file does not say."""
    found = (re.fullmatch(SELECTED.format("(.*)"), key, re.S) for key in run.get("durations", {}))
    return [each[1] for each in found if each] or None


def never_started(run: Run) -> bool:
    """Whether the build, the import or our shared `setup_cache` failed, before any measurement."""
    unstarted = {name for name in run["results"] if _row(run, name).get("duration") is None}
    lost_cache = any(name.endswith((RIGHT, SPILLS)) for name in unstarted)
    return lost_cache or set() < unstarted == run["results"].keys()


def _cells(row: dict[str, Any]) -> dict[tuple[str, ...], dict[str, Any]]:
    """The columns of each series that was not skipped."""
    cells = {
        params: {column: row[column][index] for column in _SERIES_COLUMNS if row.get(column)}
        for index, params in enumerate(itertools.product(*row["params"]))
    }
    return {params: cell for params, cell in cells.items() if not _is_skipped(cell.get("result"))}


def read(run: Run, suite: Suite) -> Series:
    """As asv does, this leaves out a benchmark that has since been removed or has changed."""
    found = {}
    for benchmark in filter(suite.__contains__, run["results"]):
        row, described = _row(run, benchmark), suite[benchmark]
        if row.get("version") not in (None, described["version"]):
            continue
        for params, cell in _cells(row).items():
            spread = {name: cell.get(f"stats_{name}") for name in _STATISTICS}
            found[Name(benchmark, params)] = Value(
                cell.get("result"),
                spread if spread["repeat"] else None,
                cell.get("samples"),
                described["unit"],
            )
    return found


def _merged_row(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    if first.get("version") != second.get("version") or (
        len(first["params"]) != len(second["params"])
    ):
        return max(first, second, key=lambda row: row.get("started_at") or 0)
    pairs = zip(first["params"], second["params"], strict=True)
    axes, cells = [list(dict.fromkeys(a + b)) for a, b in pairs], _cells(second) | _cells(first)
    ordered = [cells.get(params, {"result": math.nan}) for params in itertools.product(*axes)]
    columns = {column: [cell.get(column) for cell in ordered] for column in _SERIES_COLUMNS}
    filled = {c: v if any(each is not None for each in v) else None for c, v in columns.items()}
    return first | filled | {"params": axes}


def merged(first: Run, second: Run) -> Run:
    """Two runs of one commit and environment. Where both measured a series, the first counts."""
    rows = {name: _row(second, name) for name in second["results"]}
    for name in first["results"]:
        rows[name] = (
            _merged_row(_row(first, name), rows[name]) if name in rows else _row(first, name)
        )
    durations = second.get("durations", {}) | first.get("durations", {})
    if None in (selection(first), selection(second)) and SELECTED.format("") not in durations:
        durations = {}
    results = {name: list(map(row.get, first["result_columns"])) for name, row in rows.items()}
    return first | {"results": results, "durations": durations}


def differ_significantly(first: Value, second: Value) -> bool:
    """asv's test. Values without samples have no spread, so any difference counts."""
    if not all(each.statistics and each.statistics["repeat"] > 1 for each in (first, second)):
        return True
    return _stats.is_different(first.samples, second.samples, first.statistics, second.statistics)


def environment_names() -> list[str]:
    """Those that asv.conf.json asks for."""
    try:
        settings = config.Config.load(str(checkout.ROOT / "asv.conf.json"))
        found = list(environment.get_environments(settings, None))
    except util.UserError as error:
        raise Refusal(str(error)) from error
    for each in found:
        asv_environment.require_usable(each)
    return [each.name for each in found]


def known_machine() -> str | None:
    """The name under which asv files this host's results, if it has one."""
    try:
        return MachineCollection.load(Machine.get_unique_machine_name())["machine"]
    except util.UserError:
        return None


def add_machine(preferred_name: str, facts: dict[str, str]) -> str:
    path = MachineCollection.get_machine_file_path()
    # asv takes a sole entry whatever its name, but finds one among several by host name only.
    is_shared = Path(path).exists() and util.load_json(path, MachineCollection.api_version)
    name = Machine.get_unique_machine_name() if is_shared else preferred_name
    MachineCollection.save(name, {"machine": name, **facts})
    return name
