"""`gnas report`, and the options for tables that `gnas study` shares with it."""

import argparse
from pathlib import Path

_METRICS = ("AP50", "AP50_area")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a folder that holds results.json")
    add_table_arguments(parser)
    add("--output", type=Path, metavar="DIR", help="also save comparison.md, .csv, .tex and .html")
    add("--overwrite", action="store_true", help="replace an earlier comparison in DIR")


def add_table_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=("markdown", "csv", "latex"), default="markdown", help="what to print")
    add("--metric", choices=_METRICS, default="AP50", help="11-point AP (the default), or by area")
    add("--classes", action="store_true", help="add a table of the classes for each domain")


def run(args: argparse.Namespace) -> None:
    from gnas.report.comparison import compare
    from gnas.report.formats import FORMATS
    from gnas.report.runs import read_runs
    from recipnorm.page.saving import check_tables, save_tables

    if args.output:
        check_tables(args.output / "comparison", args.overwrite)
    runs = read_runs(args.runs)
    tables = compare(runs, args.metric, args.classes)
    print(FORMATS[args.format](tables), end="")
    if args.output:
        save_tables(
            tables, args.output / "comparison", "G-NAS", "Runs compared", [run.name for run in runs]
        )
