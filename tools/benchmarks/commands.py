"""Commands as a user calls them, start-up included."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gnas.data.scenes import write_scenes

TRAIN = "train --config-file gnas_demo.yaml"
COMMANDS = [
    "--help",
    "check data",
    f"{TRAIN} NO_SUCH.KEY 1",
    f"{TRAIN} SEARCH.MAX_ITER 3 SOLVER.MAX_ITER 3 OUTPUT_DIR run",
    "train --eval-only MODEL.WEIGHTS run/model_final.pth",
    "predict run/model_final.pth data/night_rainy --output found",
    "export run/model_final.pth --output run.onnx",
    "report run",
]


def command_times(device: str) -> Iterator[dict[str, Any]]:
    """On drawn scenes: 100 to train on, and 20 in each domain to score."""
    environment = os.environ | {"DETECTRON2_DATASETS": "data"}
    if device == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        write_scenes(Path(folder, "data"), train=100, test=20)
        for command in COMMANDS:
            words = [Path(sys.executable).with_name("gnas"), *command.split()]
            start = time.perf_counter()
            done = subprocess.run(words, cwd=folder, env=environment, capture_output=True)
            seconds = time.perf_counter() - start
            yield {"command": f"gnas {command}", "seconds": seconds, "status": done.returncode}
