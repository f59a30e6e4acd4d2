"""Carries asv's `--bench` into the suite. asv itself would let `setup_cache` measure every case."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Sequence

_VARIABLE = "FASTKERN_SELECTED_SERIES"


def export(asv_arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--bench", "-b", action="append", nargs="?", const="", default=[])
    os.environ[_VARIABLE] = json.dumps(parser.parse_known_args(asv_arguments)[0].bench)


def includes(benchmark: str, key: Sequence[str]) -> bool:
    series = f"{benchmark}({', '.join(map(repr, key))})"
    patterns = json.loads(os.environ.get(_VARIABLE, "[]"))
    return not patterns or any(re.search(pattern, series) for pattern in patterns)
