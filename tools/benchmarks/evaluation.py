"""The speed and memory of reading and evaluation, on generated data of the real dataset's shape."""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import DatasetCatalog
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.structures import Boxes, Instances
from detectron2.utils.file_io import PathManager
from PIL import Image

from gnas.data.benchmark import CLASSES, find_lists
from gnas.data.catalog import register_voc
from gnas.data.voc import read_voc
from gnas.evaluation.evaluator import VOCEvaluator

HEIGHT, WIDTH = 720, 1280
BOXES = 11  # an image of the real dataset has about as many
DETECTIONS = 100

Batch = tuple[list[dict[str, Any]], list[dict[str, Any]]]


def evaluator_speed(images: int = 2_000) -> dict[str, float]:
    """Seconds for `process` and `evaluate`, ours and Detectron2's, on the same detections.

    Detectron2's time includes parsing the annotations. Ours shares the run's parsed records.
    """
    PathManager.set_logging(False)  # or Detectron2's evaluator prints a harmless traceback
    with tempfile.TemporaryDirectory() as root:
        name = _register(_write_domain(Path(root), images))
        batches = list(_detections(name))
        seconds, ap50 = _score(VOCEvaluator, name, batches)
        baseline_seconds, baseline_ap50 = _score(PascalVOCDetectionEvaluator, name, batches)
    return {
        "images": images,
        "seconds": seconds,
        "baseline_seconds": baseline_seconds,
        "speedup": baseline_seconds / seconds,
        "AP50": ap50,
        "baseline_AP50": baseline_ap50,
    }


def evaluator_memory(images: int = 26_158) -> dict[str, float]:
    """The peak memory of a new process that reads and scores a domain, and its imports' share."""
    with (
        tempfile.TemporaryDirectory() as root,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process,
    ):
        return process.submit(_measure_memory, _write_domain(Path(root), images)).result()


def reading_speed(images: int = 60_000) -> dict[str, float]:
    """Seconds to find a domain and read its annotations and image headers, from a warm cache."""
    with tempfile.TemporaryDirectory() as root:
        _write_domain(Path(root), images)
        start = time.perf_counter()
        records = [r for place in find_lists(root).values() for r in read_voc(*place, CLASSES)]
        seconds = time.perf_counter() - start
    boxes = sum(len(record["annotations"]) for record in records)
    return {"images": len(records), "boxes": boxes, "seconds": seconds}


def _measure_memory(dirname: Path) -> dict[str, float]:
    imports = _peak_megabytes()
    name = _register(dirname)
    seconds, _ = _score(VOCEvaluator, name, _detections(name))
    images = len(DatasetCatalog.get(name))
    return {
        "images": images,
        "peak_MB": _peak_megabytes(),
        "imports_MB": imports,
        "seconds": seconds,
    }


def _peak_megabytes() -> float:
    if sys.platform == "linux":  # where `ru_maxrss` starts at the parent process's size
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def _score(evaluator_class: type, name: str, batches: Iterable[Batch]) -> tuple[float, float]:
    """The seconds taken, and AP50."""
    start = time.perf_counter()
    evaluator = evaluator_class(name)
    evaluator.reset()
    for batch in batches:
        evaluator.process(*batch)
    ap50 = float(evaluator.evaluate()["bbox"]["AP50"])
    return time.perf_counter() - start, ap50


def _register(dirname: Path) -> str:
    register_voc(str(dirname), dirname, "train", CLASSES)
    return str(dirname)


def _write_domain(root: Path, images: int) -> Path:
    voc = root / "Night-Sunny" / "VOC2007"
    for folder in ("Annotations", "ImageSets/Main", "JPEGImages"):
        (voc / folder).mkdir(parents=True)
    rng = np.random.default_rng(0)
    ids = [f"{index:08x}" for index in range(images)]
    for index, image_id in enumerate(ids):
        path = voc / "JPEGImages" / f"{image_id}.jpg"
        if index % 1_000 == 0:  # the others are links to this one, to spare the disk
            Image.new("RGB", (WIDTH, HEIGHT)).save(original := path)
        else:
            os.link(original, path)
        corners = rng.integers(1, (WIDTH - 200, HEIGHT - 200), (BOXES, 2))
        boxes = np.hstack([corners, corners + rng.integers(15, 200, (BOXES, 2))])
        objects = "".join(
            f"<object><name>{name}</name><pose>Unspecified</pose><truncated>0</truncated>"
            f"<difficult>0</difficult><bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
            f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>"
            for name, (x1, y1, x2, y2) in zip(
                rng.choice(CLASSES, BOXES), boxes.tolist(), strict=True
            )
        )
        (voc / "Annotations" / f"{image_id}.xml").write_text(f"<annotation>{objects}</annotation>")
    (voc / "ImageSets/Main/train.txt").write_text("\n".join(ids))
    return voc


def _detections(name: str) -> Iterator[Batch]:
    """Each image's boxes, moved at random: the further, the lower the score."""
    rng = np.random.default_rng(1)
    for record in DatasetCatalog.get(name):
        chosen = rng.integers(BOXES, size=DETECTIONS)
        boxes = np.array([obj["bbox"] for obj in record["annotations"]])[chosen]
        classes = np.array([obj["category_id"] for obj in record["annotations"]])[chosen]
        scores = rng.random(DETECTIONS)
        boxes += np.tile(rng.normal(0, 60 * (1 - scores[:, None]), (DETECTIONS, 2)), 2)
        instances = Instances(
            (HEIGHT, WIDTH),
            pred_boxes=Boxes(torch.from_numpy(boxes)),
            scores=torch.from_numpy(scores).float(),
            pred_classes=torch.from_numpy(classes),
        )
        yield [record], [{"instances": instances}]
