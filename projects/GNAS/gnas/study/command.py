"""`gnas study`."""

import argparse
import re
from pathlib import Path

from gnas.report.command import add_table_arguments
from gnas.study import SIZES

_KEY = re.compile(r"[A-Z]+(\.[A-Z0-9_]+)+|SEED|OUTPUT_DIR|CUDNN_BENCHMARK")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("study", metavar="STUDY", help="a YAML file, or a packaged name such as table4")
    add("--size", choices=SIZES, default="mini", help="default: %(default)s")
    add("--config-file", metavar="FILE", help="the config of the rows that name none themselves")
    add("--rows", nargs="+", default=[], metavar="NAME", help="default: all")
    add("--seeds", nargs="+", type=int, metavar="N", help="default: the study's, or 0 1")
    add("--num-gpus", type=int, default=1, metavar="N", help="processes for each run")
    add("--output", type=Path, default=Path("output/studies"), metavar="DIR", help="runs, tables")
    add("--results", type=Path, metavar="DIR", help="finished runs (default: results/SIZE)")
    add("--adopt", nargs="+", type=Path, default=[], metavar="RUN", help="use these runs too")
    add("--no-train", action="store_true", help="write the table of the runs that exist")
    add("--resume", action="store_true", help="implied: a study always goes on")
    add("--published", action="store_true", help="show the paper's figures on any data")
    add_table_arguments(parser)
    add("--set", nargs=argparse.REMAINDER, default=[], dest="opts", help="KEY VALUE overrides")
    parser.epilog = "--set may be left out: the overrides begin at the first config key."


def delimit(words: list[str]) -> list[str]:
    """Marks where the overrides begin, which a list such as ``--seeds 0 1`` would swallow."""
    for index, word in enumerate(words):
        if word == "--set":
            break
        if _KEY.fullmatch(word):
            return [*words[:index], "--set", *words[index:]]
    return words


def run(args: argparse.Namespace) -> int:
    from gnas.report.formats import FORMATS
    from gnas.study.definition import load_study
    from gnas.study.planning import plan
    from gnas.study.running import Runner
    from gnas.study.tables import study_tables

    study = load_study(args.study, args.size, args.config_file).select(args.rows, args.seeds)
    trials = plan(study, args.opts, 1 if args.no_train else args.num_gpus)
    runner = Runner(
        study,
        trials,
        args.output,
        args.results or Path("results", args.size),
        lambda found: study_tables(study, trials, found, args.metric, args.classes, args.published),
    )
    runner.collect(args.adopt)
    failed = [] if args.no_train else runner.train(args.num_gpus)
    print(FORMATS[args.format](runner.save_tables()), end="")
    return 1 if failed else 0
