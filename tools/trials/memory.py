"""Follow the memory of a search and of a retrain."""

import argparse
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from trials.jobs import Row, draw_scenes, megabytes, training

MAX_GROWTH = 10  # MB, after the first quarter of a phase


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=2000, help="of each phase")


def run(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    from gnas.cli import main

    sizes: dict[str, dict[int, float]] = defaultdict(dict)

    def measure(record: logging.LogRecord) -> bool:
        if line := re.match(r"(\w+) (\d+)/", record.getMessage()):
            sizes[line[1]][int(line[2])] = megabytes("VmRSS")
        return True

    draw_scenes(scratch, train=200, test=2)
    settings = {"SEARCH.MAX_ITER": args.steps, "SOLVER.MAX_ITER": args.steps}
    settings |= {
        "INPUT.MIN_SIZE_TRAIN": "[48, 56, 64]",
        "SOLVER.IMS_PER_BATCH": 1,
        "DATASETS.TEST": "()",
    }
    logging.getLogger("gnas").addFilter(measure)
    with redirect_stdout(StringIO()):
        status = main(training(scratch / "run", settings))
    for phase in ("search", "retrain"):
        peaks = {
            f"MB by step {last:,}": max(mb for step, mb in sizes[phase].items() if step <= last)
            for last in (args.steps * quarter // 4 for quarter in range(1, 5))
        }
        first, *_, last = peaks.values()
        yield {"phase": phase, **peaks, "passed": status == 0 and last - first < MAX_GROWTH}
