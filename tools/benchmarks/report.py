"""The time that report.html takes for the paper's detector, at the full dataset's size.

The detector is untrained and the images are drawn. The rankings are made up, and as long as they
can be: 100 detections an image, whose true ones reach to the end.
"""

import json
import os
import tempfile
import time
from pathlib import Path

import numpy as np
from detectron2.modeling import build_model

from gnas.config import flatten, load_config
from gnas.data.benchmark import CLASSES, FULL_BOXES, FULL_IMAGES, LIST_DOMAINS
from gnas.data.scenes import write_scenes
from gnas.engine.datasets import find_datasets
from gnas.engine.publishing import write_report
from gnas.engine.scoring import score
from gnas.evaluation.bootstrap import RANKINGS_FILE, Ranking, save_rankings
from gnas.evaluation.results import RESULTS_FILE
from gnas.model_file import ModelFile
from gnas.modeling.box_head import with_genotype
from gnas.nas.genotype import random_genotype


def report_time(device: str) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as scratch:
        return [_measure(Path(scratch), device)]


def _measure(folder: Path, device: str) -> dict[str, float]:
    write_scenes(folder / "data", train=1, test=1, size=(720, 1280))
    os.environ["DETECTRON2_DATASETS"] = str(folder / "data")
    cfg, genotype = (
        load_config("gnas_search.yaml", ["OUTPUT_DIR", folder, "MODEL.DEVICE", device]),
        random_genotype(0),
    )
    weights = build_model(with_genotype(cfg, genotype)).state_dict()
    for name, value in weights.items():
        if name.endswith("conv3.norm.weight"):  # or 33 untrained blocks would overflow
            value.zero_()
    file = ModelFile(weights, flatten(cfg), genotype, list(CLASSES), [], [], "")
    datasets = find_datasets(cfg, training=False)
    scores = score(cfg, file, datasets)
    assert scores
    (folder / RESULTS_FILE).write_text(json.dumps(scores.results))
    datasets.test = {name: records * FULL_IMAGES[name] for name, records in datasets.test.items()}
    rankings = {LIST_DOMAINS[name]: _rankings(name) for name in datasets.test}

    start = time.perf_counter()
    save_rankings(rankings, folder / RANKINGS_FILE)
    write_report(cfg, file, datasets)
    seconds, page = time.perf_counter() - start, (folder / "report.html").read_text("utf-8")
    return {"seconds": seconds, "MB": len(page) / 1e6, "pictures": page.count(".jpg</b>")}


def _rankings(name: str) -> list[Ranking]:
    rng, images = np.random.default_rng(0), FULL_IMAGES[name]
    detections = 100 * images // len(CLASSES)
    return [
        Ranking(
            rng.integers(images, size=detections, dtype=np.int32),
            np.sort(rng.choice(detections, boxes * 3 // 4, replace=False)),
            np.bincount(rng.integers(images, size=boxes), minlength=images).astype(np.int32),
        )
        for boxes in FULL_BOXES[name]
    ]
