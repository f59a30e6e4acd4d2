"""Carries asv's patterns into the suite. asv itself would let `setup_cache` measure every case."""

from __future__ import annotations

import argparse
import json
import os
import re
from collections.abc import Sequence

_VARIABLE = "FASTKERN_SELECTED_SERIES"


def export(patterns: Sequence[str]) -> None:
    os.environ[_VARIABLE] = json.dumps(patterns)


def exported() -> list[str]:
    return json.loads(os.environ.get(_VARIABLE, "[]"))


def includes(patterns: Sequence[str], series: str) -> bool:
    return not patterns or any(re.search(each, series) for each in patterns)


def exactly(series: str) -> str:
    return f"^{re.escape(series)}$"


def pattern(text: str) -> str:
    """Checks a command-line argument."""
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"expected a regular expression, got {text!r}") from error
    return text
