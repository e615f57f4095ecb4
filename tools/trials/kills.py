"""SIGKILL a training at random moments, resume it, and compare it with an unbroken run."""

import argparse
import json
import os
import random
import re
import select
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from trials.jobs import GNAS, Row, draw_scenes, finish, metrics, training

SAVE = "a save"


class Subject(NamedTuple):
    """A training command, with --resume, for a folder.

    Attributes:
        stages: in order, each with what the command prints as it begins.
    """

    command: Callable[[Path], list[str]]
    stages: dict[str, str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("program", choices=("gnas", "recipnorm"))
    parser.add_argument("--kills", type=int, default=20, help="more if a stage is missed")
    parser.add_argument("--processes", type=int, default=1, help="of gnas; the parent is killed")
    parser.add_argument("--seed", type=int, default=0, help="of the moments")


def run(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    subject = _gnas(scratch, args.processes) if args.program == "gnas" else _recipnorm(scratch)
    rng, places = random.Random(args.seed), [*subject.stages, SAVE]
    seconds = _Job(subject, scratch / "unbroken").time_stages()
    expected, total = _outcome(scratch / "unbroken"), Counter[str]()

    def is_enough(hits: Counter[str]) -> bool:
        """A kill may land after the stage that it was aimed at, so more may be needed."""
        return hits.total() >= args.kills * (1 if len(hits) == len(places) else 2)

    for number in count(1):
        folder, hits = scratch / str(number), Counter[str]()
        aims = [(stage, False) for stage in subject.stages]
        before = rng.randrange(len(aims))
        aims.insert(before, (aims[before][0], True))
        for stage, in_save in aims:
            if is_enough(total + hits):
                break
            if hit := _Job(subject, folder).kill(stage, rng.random() * seconds[stage], in_save):
                hits[hit] += 1
            if hit not in (stage, SAVE):  # too late: the machine is less busy than it was
                seconds[stage] /= 2
        finish(subject.command(folder))
        found = _outcome(folder)
        differences = [name for name in expected | found if expected.get(name) != found.get(name)]
        counts = {place: hits[place] for place in places}
        yield {"run": number, **counts, "differs in": differences[:3], "passed": not differences}
        total += hits
        if is_enough(total):
            break
    missed = [place for place in places if not total[place]]
    counts = {place: total[place] for place in places}
    yield {"run": "all", **counts, "never hit": missed, "passed": not missed}


class _Job:
    """A running command, whose output tells what stage it is in."""

    def __init__(self, subject: Subject, folder: Path) -> None:
        self.stages, self.folder, self.output = subject.stages, folder, ""
        self.began: dict[str, float] = {}
        self.litter = set(folder.rglob(".*.partial"))
        self.process = subprocess.Popen(
            subject.command(folder),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONUNBUFFERED": "1"},
        )

    def time_stages(self) -> dict[str, float]:
        """Lets it finish."""
        self._follow(lambda: False)
        times = [*(self.began[stage] for stage in self.stages), time.monotonic()]
        return dict(zip(self.stages, np.diff(times).tolist(), strict=True))

    def kill(self, stage: str, delay: float, in_save: bool) -> str | None:
        """So long into the stage, or in the next save. Returns where it hit, if it was in time."""
        onwards = [*self.stages][[*self.stages].index(stage) :]
        if not self._follow(lambda: any(name in self.began for name in onwards)):
            return None
        due = time.monotonic() + delay
        if not self._follow(lambda: time.monotonic() > due and (not in_save or self._is_saving())):
            return None
        self.process.kill()
        self._note(self.process.communicate(timeout=60)[0])  # until its workers have ended too
        if self.process.returncode == 0:
            return None
        return SAVE if self._is_saving() else [s for s in self.stages if s in self.began][-1]

    def _is_saving(self) -> bool:
        return bool(set(self.folder.rglob(".*.partial")) - self.litter)

    def _follow(self, until: Callable[[], bool]) -> bool:
        """False if the command ended first, as it may only with success."""
        while not until():
            if not select.select([self.process.stdout], [], [], 0.002)[0]:
                continue
            if not (chunk := os.read(self.process.stdout.fileno(), 1 << 16)):
                if self.process.wait():
                    sys.exit(f"{self.output}\nexit status {self.process.returncode}")
                return False
            self._note(chunk)
        return True

    def _note(self, chunk: bytes) -> None:
        self.output += chunk.decode(errors="replace")
        for stage, pattern in self.stages.items():
            if stage not in self.began and re.search(pattern, self.output):
                self.began[stage] = time.monotonic()


def _outcome(folder: Path) -> dict[str, Any]:
    """The names of a run's files, every bit of its weights, its results and its logged losses."""
    import torch

    outcome: dict[str, Any] = {str(path.relative_to(folder)): True for path in folder.rglob("*")}
    weights = torch.load(folder / "model_final.pth", weights_only=True)["model"]
    outcome |= {name: value.numpy().tobytes() for name, value in weights.items()}
    outcome["results"] = json.loads((folder / "results.json").read_bytes())
    for path in folder.glob("*/metrics.json"):
        lines = metrics(path.parent)
        outcome[f"{path.parent.name}'s losses"] = [(m["iteration"], m["total_loss"]) for m in lines]
    return outcome


def _gnas(scratch: Path, processes: int) -> Subject:
    draw_scenes(scratch, train=20, test=8)
    settings = {
        "MODEL.RESNETS.NORM": "RN",
        "SEARCH.MAX_ITER": 20,
        "SOLVER.MAX_ITER": 30,
        "SOLVER.CHECKPOINT_PERIOD": 4,
    }
    flags = "--resume", "--num-gpus", str(processes)
    stages = {
        "search": "Phase search",
        "between phases": r"search 20/|search after step 20\b",
        "retrain": r"retrain (\d+/|after)",
        "evaluation": "Scoring",
        "report": "target mean",
    }
    return Subject(lambda folder: [*GNAS, *training(folder, settings, *flags)], stages)


def _recipnorm(scratch: Path) -> Subject:
    rng = np.random.default_rng(0)
    for domain, light in ("day", 255), ("night", 90):
        for channel, name in enumerate(("red", "green", "blue")):
            (folder := scratch / domain / name).mkdir(parents=True)
            for index in range(12):
                pixels = rng.integers(light // 2, size=(40, 40, 3), dtype=np.uint8)
                pixels[..., channel] += light // 2
                Image.fromarray(pixels).save(folder / f"{index}.png")
    command = [sys.executable, "-m", "recipnorm", "train", "--resume", "--device", "cpu"]
    command += ["--source", str(scratch / "day"), "--target", str(scratch / "night")]
    command += [
        "--method",
        "cdan",
        "--norm",
        "rn",
        "--backbone",
        "test_resnet",
        "--weights",
        "none",
    ]
    command += ["--image-size", "32", "--batch-size", "4", "--steps", "40"]
    command += ["--checkpoint-period", "7", "--eval-period", "10"]
    stages = {
        "training": "Resuming|starting at step 0",
        "evaluation and report": r"step 40/|after step 40\b|is finished",
    }
    return Subject(lambda folder: [*command, "--output", str(folder)], stages)
