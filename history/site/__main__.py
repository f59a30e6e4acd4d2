"""Builds the site in .asv/html from all the results that this clone has."""

import argparse
import sys

from history import checkout, store
from history.site import build


def main() -> None:
    argparse.ArgumentParser(prog="python -m history.site", description=__doc__).parse_args()
    own = checkout.ROOT / ".asv"
    with store.every_store() as stores:
        build.build([*stores, own / "results"], own / "html", "HEAD")
    print(f"The site is in .asv/html. To open it: {sys.executable} -m asv preview --browser")


if __name__ == "__main__":
    checkout.exit_with(main)
