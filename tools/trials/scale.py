"""Compare CPU time and peak memory at the real dataset's size and at ten times that."""

import argparse
import json
import multiprocessing
import os
import shutil
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import torch
from detectron2.structures import Boxes, Instances

from gnas import VOCEvaluator, load_config
from gnas.data.benchmark import CLASSES
from gnas.data.classes import Labelled
from gnas.data.loader import EvaluationBatches, TrainingBatches
from gnas.data.scenes import write_scenes
from gnas.data.voc import read_voc
from gnas.engine.datasets import find_datasets
from gnas.engine.lineage import digest, fingerprint, trace
from gnas.evaluation.bootstrap import resample, save_rankings
from trials.jobs import Row, megabytes

ORIGINALS = 100  # scenes, to which all of a dataset's files are links
DETECTIONS = 100  # on each image
MAX_FACTOR = 15  # for ten times the data; the rest is for caches that no longer hold it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--annotations", type=int, default=600_000, help="XML files; COCO's boxes")
    parser.add_argument("--images", type=int, default=260_000, help="to evaluate")


def run(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    write_scenes(scratch, train=ORIGINALS, test=1)
    originals = scratch / "daytime_clear/VOC2007"
    for name, size, write, work in [
        ("XML files to train on", args.annotations, _write_voc, _prepare_training),
        ("COCO boxes to train on", args.annotations, _write_coco, _prepare_training),
        ("images to evaluate", args.images, _write_voc, _evaluate),
    ]:
        costs = []
        for count in size // 10, size:
            path = write(originals, scratch / "data", count)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                costs.append(process.submit(_measure, work, path).result())
            shutil.rmtree(scratch / "data")
        (seconds, memory, _), (more_seconds, more_memory, boxes) = costs
        factors = {"× CPU time": more_seconds / seconds, "× memory": more_memory / memory}
        yield {
            "data": f"{size:,} {name}",
            "boxes": boxes,
            "CPU s": more_seconds,
            "MB above imports": more_memory,
            **factors,
            "passed": max(factors.values()) < MAX_FACTOR,
        }


def _measure(work: Callable[[Path], int], path: Path) -> tuple[float, int, int]:
    load_config("gnas_search.yaml")  # for its imports
    start, imports = time.process_time(), megabytes("VmHWM")
    boxes = work(path)
    return time.process_time() - start, megabytes("VmHWM") - imports, boxes


def _prepare_training(path: Path) -> int:
    """All that a run does with its training data before the first step."""
    cfg = load_config("gnas_demo.yaml", ["DATASETS.TRAIN", str(path), "DATASETS.TEST", "()"])
    datasets = find_datasets(cfg, training=True)
    trace(cfg, datasets)
    TrainingBatches(cfg, datasets.train, [0])[0]
    return sum(len(record["annotations"]) for record in datasets.train)


def _evaluate(path: Path) -> int:
    """All that a run does with a test set, apart from detecting."""
    cfg = load_config("gnas_demo.yaml", ["DATASETS.TEST", str(path)])
    datasets = find_datasets(cfg, training=False)
    [(name, records)] = datasets.test.items()
    EvaluationBatches(cfg, records)
    evaluator, rng = (
        VOCEvaluator(name, Labelled(datasets.class_names, records)),
        np.random.default_rng(0),
    )
    for record in records:
        evaluator.process([record], [{"instances": _detections(record["annotations"], rng)}])
    counts = evaluator.evaluate()["counts"]
    fingerprint(records, map(digest, records))
    save_rankings({name: evaluator.rankings}, path / "rankings.npz")
    resample(evaluator.rankings, rng)
    return sum(counts[f"boxes-{name}"] for name in CLASSES)


def _detections(objects: list[dict], rng: np.random.Generator) -> Instances:
    """The labelled boxes, moved at random: the further, the lower the score."""
    table = np.array([[*obj["bbox"], obj["category_id"]] for obj in objects])
    chosen, scores = rng.choice(table, DETECTIONS), rng.random(DETECTIONS)
    boxes = chosen[:, :4] + 20 * (1 - scores[:, None]) * rng.standard_normal((DETECTIONS, 4))
    return Instances(
        (1, 1),
        pred_boxes=Boxes(torch.from_numpy(boxes)),
        scores=torch.from_numpy(scores),
        pred_classes=torch.from_numpy(chosen[:, 4].astype(int)),
    )


def _write_voc(originals: Path, folder: Path, files: int) -> Path:
    for subfolder, suffix in ("JPEGImages", "jpg"), ("Annotations", "xml"):
        (folder / subfolder).mkdir(parents=True)
        sources = sorted(map(str, originals.glob(f"{subfolder}/train_*")))
        for index in range(files):
            os.link(sources[index % ORIGINALS], f"{folder}/{subfolder}/{index}.{suffix}")
    return folder


def _write_coco(originals: Path, folder: Path, boxes: int) -> Path:
    folder.mkdir()
    records, images, annotations = read_voc(originals, "train", CLASSES), [], []
    while len(annotations) < boxes:
        record = records[(index := len(images)) % ORIGINALS]
        os.link(record["file_name"], folder / f"{index}.jpg")
        images.append({"id": index, "file_name": f"{index}.jpg"})
        for obj in record["annotations"][: boxes - len(annotations)]:
            x1, y1, x2, y2 = obj["bbox"]
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "category_id": obj["category_id"]}
            annotations.append({"id": len(annotations), "image_id": index, **box})
    categories = [{"id": index, "name": name} for index, name in enumerate(CLASSES)]
    data = {"images": images, "categories": categories, "annotations": annotations}
    (folder / "boxes.json").write_text(json.dumps(data))
    return folder / "boxes.json"
