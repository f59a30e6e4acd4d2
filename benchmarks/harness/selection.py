"""Carries asv's patterns into the suite. asv itself would let `setup_cache` measure every case."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Sequence

_VARIABLE = "FASTKERN_SELECTED_SERIES"


def export(patterns: Sequence[str]) -> None:
    os.environ[_VARIABLE] = json.dumps(patterns)


def exported() -> list[str]:
    return json.loads(os.environ.get(_VARIABLE, "[]"))


def includes(patterns: Sequence[str], benchmark: str, key: Sequence[str]) -> bool:
    series = f"{benchmark}({', '.join(map(repr, key))})"
    return not patterns or any(re.search(pattern, series) for pattern in patterns)
