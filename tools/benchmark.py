#!/usr/bin/env python
"""Measures every figure in docs/performance.md against its baseline. Run it on an idle machine."""

import argparse
import platform
import sys
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tabulate import tabulate

sys.path.insert(1, str(Path(__file__).parents[1]))  # the textbook twin is in tests/

from benchmarks import (
    commands,
    compiled,
    corruptions,
    detectors,
    evaluation,
    export,
    head,
    norms,
    recipes,
    report,
    step,
)
from recipnorm.common.runtime import keep_freed_memory

SECTIONS: dict[str, Callable[[str], Iterable[dict[str, Any]]]] = {
    "evaluator": lambda _: [evaluation.evaluator_speed()],
    "evaluator-memory": lambda _: [evaluation.evaluator_memory()],
    "reading": lambda _: [evaluation.reading_speed()],
    "commands": commands.command_times,
    "report": report.report_time,
    "corruptions": lambda _: corruptions.corruption_times(),
    "norms": norms.norm_speed,
    "classifier": norms.classifier_step,
    "inference": head.inference,
    "products": head.product_rates,
    "step": step.search_step,
    "shares": step.step_shares,
    "head": head.search_head,
    "compile": compiled.compile_gain,
    "gpu-iteration": recipes.measure_iterations,
    "gpu-latency": recipes.measure_latencies,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=SECTIONS, default=list(SECTIONS))
    gpu = torch.cuda.is_available()
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if gpu else "cpu")
    parser.add_argument("--model", help="a model_final.pth, to time its export too")
    parser.add_argument("--compare", nargs="+", metavar="MODEL", help="time these at inference")
    args = parser.parse_args()

    warnings.filterwarnings("ignore", category=UserWarning)
    keep_freed_memory()  # as `gnas train` does; the baselines gain from it too
    threads = f"{platform.machine()}, {torch.get_num_threads()} threads"
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else threads
    print(f"torch {torch.__version__} on {hardware}")
    sections = {name: SECTIONS[name] for name in args.only}
    if args.model:
        sections["export, in ms"] = lambda _: [export.export_speed(args.model)]
    if args.compare:
        sections["detectors"] = lambda device: detectors.detector_times(args.compare, device)
    for name, measure in sections.items():
        torch.manual_seed(0)
        table = tabulate(list(measure(args.device)), "keys", "github", floatfmt=".2f")
        print(f"\n## {name}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
