"""The small jobs that the trials run, each in a process of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # of a trial's table, with "passed" among its keys

GNAS = [sys.executable, "-c", "import sys; from gnas.cli import main; sys.exit(main())"]
# The demo's detector, with a narrow head on images of 96×64.
TINY = {
    "MODEL.DEVICE": "cpu",
    "MODEL.GNAS.CHANNELS": 4,
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE": 8,
    "INPUT.CORRUPTED_VIEW": False,
    "INPUT.MIN_SIZE_TRAIN": 64,
    "INPUT.MIN_SIZE_TEST": 64,
}


def draw_scenes(scratch: Path, train: int, test: int) -> Path:
    """Makes them the data of every job that starts from here on."""
    from gnas.data.scenes import write_scenes

    write_scenes(scratch / "scenes", train=train, test=test)
    os.environ["DETECTRON2_DATASETS"] = str(scratch / "scenes")
    return scratch / "scenes"


def training(folder: Path, settings: Mapping[str, Any], *flags: str) -> list[str]:
    """The arguments of `gnas`."""
    pairs = {**TINY, **settings, "OUTPUT_DIR": folder}.items()
    words = (str(word) for pair in pairs for word in pair)
    return ["train", "--config-file", "gnas_demo.yaml", *flags, *words]


def finish(command: Sequence[Any], environment: Mapping[str, str] | None = None) -> str:
    """The output of a command that has to succeed."""
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nexit status {done.returncode}: {command}")
    return done.stdout


def metrics(phase: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (phase / "metrics.json").read_bytes().splitlines()]


def megabytes(field: str) -> int:
    """This process's resident memory, on Linux: "VmRSS" now, or "VmHWM" at its peak."""
    kibibytes = Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]
    return round(int(kibibytes) * 1024 / 1e6)
