"""Load models both ways between the installed Detectron2 and a checkout, and test the checkout."""

import argparse
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from trials.jobs import GNAS, Row, draw_scenes, finish, training

TOLERANCE = 0.011  # predictions.json rounds boxes to 0.01


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkout", type=Path, help="of Detectron2; it need not be compiled")
    parser.add_argument("tests", nargs=argparse.REMAINDER, help="pytest's arguments")


def run(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    if not (args.checkout / "detectron2/__init__.py").is_file():
        sys.exit(f"{args.checkout}: not a checkout of Detectron2")
    # The package alone: the checkout's `tests` and `tools` would hide ours.
    shutil.copytree(args.checkout / "detectron2", scratch / "path/detectron2")
    path = os.pathsep.join(filter(None, [str(scratch / "path"), os.environ.get("PYTHONPATH")]))
    photos = draw_scenes(scratch, train=20, test=4) / "night_rainy"
    versions = {"installed": dict(os.environ), "checkout": os.environ | {"PYTHONPATH": path}}
    where = [sys.executable, "-c", "import detectron2; print(detectron2.__file__)"]
    if len({finish(where, environment) for environment in versions.values()}) == 1:
        sys.exit("PYTHONPATH does not change which Detectron2 is imported")

    settings = {"MODEL.RESNETS.NORM": "RN", "SEARCH.MAX_ITER": 5, "SOLVER.MAX_ITER": 20}
    for trainer, other in ("installed", "checkout"), ("checkout", "installed"):
        folder = scratch / trainer
        model, train = folder / "model_final.pth", [*GNAS, *training(folder, settings, "--resume")]
        finish(train, versions[trainer])
        found = [_predict(model, photos, folder / name, versions[name]) for name in versions]
        alike = found[0].size and found[0].shape == found[1].shape
        gap = np.abs(found[0] - found[1]).max() if alike else np.inf
        yield {
            "check": f"trained on the {trainer}, the same {len(found[0])} boxes on the {other}",
            "passed": bool(gap < TOLERANCE),
        }
        results = json.loads((folder / "results.json").read_bytes())
        model.unlink()
        finish(train, versions[other])
        again = json.loads((folder / "results.json").read_bytes())
        yield {
            "check": f"its checkpoints resumed on the {other}, to the same AP",
            "passed": again["domains"] == results["domains"],
        }

    root = Path(__file__).parents[2]
    pytest = [sys.executable, "-m", "pytest", "-q", *args.tests]
    status = subprocess.run(pytest, cwd=root, env=versions["checkout"]).returncode
    yield {"check": "the tests, on the checkout", "passed": status == 0}


def _predict(model: Path, photos: Path, output: Path, environment: dict[str, str]) -> np.ndarray:
    finish([*GNAS, "predict", model, photos, "--output", output, "--threshold", "0"], environment)
    boxes = json.loads((output / "predictions.json").read_bytes())["annotations"]
    return np.array(
        [[b["image_id"], b["category_id"], 100 * b["score"], *b["bbox"]] for b in boxes]
    )
