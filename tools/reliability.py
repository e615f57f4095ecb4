#!/usr/bin/env python
"""The slow checks of docs/reliability.md. Each prints a table, and exits with 1 if it fails."""

import argparse
import sys
import tempfile
from pathlib import Path

from tabulate import tabulate

from trials import kills, lambdas, memory, scale, versions

TRIALS = {
    "kills": kills,
    "lambdas": lambdas,
    "memory": memory,
    "scale": scale,
    "versions": versions,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True, dest="trial")
    for name, trial in TRIALS.items():
        trial.add_arguments(commands.add_parser(name, help=trial.__doc__))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        rows = list(TRIALS[args.trial].run(args, Path(scratch)))
    print(tabulate(rows, "keys", "github", floatfmt=".3g", intfmt=","))
    return 0 if all(row["passed"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
