import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Boxes, BoxMode, Instances

from gnas import VOCEvaluator
from gnas.evaluation.bootstrap import (
    Ranking,
    interval,
    load_rankings,
    mean_ap,
    resample,
    save_rankings,
)

CLASSES = ["common", "usual", "rare"]


def scene(rng, with_rare):
    """Labelled boxes, some difficult, and detections that hit, repeat and miss them."""
    corners = rng.integers(0, 40, (4, 2))
    boxes = np.hstack([corners, corners + rng.integers(8, 20, (4, 2))])
    classes = np.append(rng.integers(2, size=3), 2 * with_rare)
    labels = [
        {"bbox": box, "bbox_mode": BoxMode.XYXY_ABS, "category_id": k, "difficult": hard}
        for box, k, hard in zip(boxes.tolist(), classes, [0, rng.random() < 0.5, 0, 0], strict=True)
    ]
    near = rng.integers(4, size=9)
    found = Instances(
        (60, 60),
        pred_boxes=Boxes(torch.tensor(boxes[near] + rng.integers(-3, 4, (9, 4)))),
        scores=torch.tensor(rng.random(9)),
        pred_classes=torch.tensor(classes[near]),
    )
    return labels, found


def evaluate(scenes, year):
    records = [{"image_id": i, "annotations": labels} for i, (labels, _) in enumerate(scenes)]
    DatasetCatalog.register("resampled", lambda: records)
    MetadataCatalog.get("resampled").set(thing_classes=CLASSES, year=year)
    evaluator = VOCEvaluator("resampled")
    DatasetCatalog.remove("resampled")
    MetadataCatalog.remove("resampled")
    evaluator.process(records, [{"instances": found} for _, found in scenes])
    return evaluator.evaluate()["bbox"], evaluator.rankings


@pytest.mark.parametrize("year", [2007, 2012])
def test_each_resample_is_the_evaluation_of_a_dataset_of_the_drawn_images(year, tmp_path):
    rng = np.random.default_rng(0)
    scenes = [scene(rng, with_rare=i == 0) for i in range(12)]
    save_rankings({"a/b": evaluate(scenes, year)[1]}, tmp_path / "r.npz")
    rankings = load_rankings(tmp_path / "r.npz", ["a/b"], len(CLASSES))["a/b"]
    samples = resample(rankings, np.random.default_rng(1))[:25]
    assert 0 < np.isnan(samples[:, 2]).sum() < len(samples)

    rng = np.random.default_rng(1)
    for by_class, mean in zip(samples, mean_ap(samples), strict=True):
        plain, _ = evaluate([scenes[i] for i in rng.choice(12, 12)], year)
        expected = [plain.get(f"AP50-{name}", np.nan) for name in CLASSES]
        assert [*by_class, mean] == pytest.approx([*expected, plain["AP50"]], nan_ok=True)


def test_the_interval_of_a_share_of_found_boxes_is_the_binomials():
    found = np.arange(200)  # of 400 images with a box each, so that AP by area is the recall
    samples = resample([Ranking(found, found, np.ones(400, int), True)], np.random.default_rng(0))
    margin = 1.96 * 100 * (0.25 / 400) ** 0.5
    assert interval(samples[:, 0]) == pytest.approx((50 - margin, 50 + margin), abs=0.7)
    assert interval(np.full(5, np.nan)) is None
