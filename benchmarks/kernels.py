"""Prints each kernel's registers, shared memory and spills when compiled for sm_90.

Only the spills are asv series: there, any rise of the others would fail a harmless change.
"""

from __future__ import annotations

import argparse
import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate

from benchmarks.harness import measuring, suite
from benchmarks.harness.case import Unsupported
from benchmarks.harness.progress import with_progress


def rows() -> list[dict[str, Any]]:
    """One for each kernel, with the maximum that any of its variants takes."""
    variants, cases = defaultdict(list), suite.cases_at(measuring.SM_90)
    for case in with_progress(cases, len(cases), "compiled", sys.stderr):
        for found in measuring.compiled_kernels(case):
            variants[case.family, found.kernel].append(found)
    return [
        {
            "family": family,
            "kernel": kernel,
            "registers": max(each.registers for each in found),
            "shared bytes": max(each.shared_bytes for each in found),
            "spilled bytes": max(each.spilled_bytes for each in found),
            "without a GPU": "emulator" if found[0].is_cuda_cpp else "interpreter",
        }
        for (family, kernel), found in sorted(variants.items())
    ]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kernels", description=__doc__)
    parser.parse_args(argv)
    try:
        found = rows()
    except Unsupported as error:
        parser.error(f'{error}: pip install ".[compile]"')
    print(tabulate(found, headers="keys", tablefmt="github"))


if __name__ == "__main__":
    main()
