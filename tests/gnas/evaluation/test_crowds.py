import numpy as np
import pytest
import torch
from detectron2.structures import Boxes, Instances
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from gnas import VOCEvaluator
from gnas.data.classes import Labelled


def evaluate(annotations, boxes):
    """`boxes` are XYWH, best first."""
    record = {"image_id": 1, "annotations": [a | {"bbox_mode": 1} for a in annotations]}
    evaluator = VOCEvaluator("crowds", Labelled(["person"], [record]))
    corners = torch.tensor(boxes, dtype=torch.float32).view(-1, 2, 2).cumsum(1).flatten(1)
    fields = {"scores": torch.linspace(1, 0.1, len(boxes)), "pred_boxes": Boxes(corners)}
    instances = Instances((1, 1), pred_classes=torch.zeros(len(boxes), dtype=torch.long), **fields)
    evaluator.process([record], [{"instances": instances}])
    return evaluator.evaluate()["bbox"], evaluator.rankings[0]


def test_detection_inside_crowd_is_ignored():
    crowd, person = [0, 0, 100, 90], [120, 10, 20, 40]
    annotations = [{"category_id": 0, "bbox": b, "iscrowd": b is crowd} for b in (crowd, person)]
    assert evaluate(annotations, [[10, 10, 20, 40], person])[0]["AP50"] == pytest.approx(100)


@settings(max_examples=40)
@given(seed=st.integers(0, 2**16))
def test_crowd_matching_equals_pycocotools(seed):
    # The people do not overlap each other: there VOC's and COCO's matching differ by design.
    rng, people = np.random.default_rng(seed), [[40.0 * i, 20, 20, 40] for i in range(6)]
    crowds = rng.uniform((0, 0, 30, 30), (150, 30, 120, 90), (2, 4)).tolist()
    annotations = [
        {"id": i, "image_id": 1, "category_id": 0, "bbox": b, "area": 1, "iscrowd": b in crowds}
        for i, b in enumerate(people + crowds, 1)
    ]
    boxes = (rng.choice(people, 25) + rng.normal(0, 3, (25, 4))).tolist()
    coco = COCO()
    coco.dataset = {"info": {}, "images": [{"id": 1}], "categories": [{"id": 0}]}
    coco.dataset["annotations"] = annotations
    coco.createIndex()
    results = [
        {"image_id": 1, "category_id": 0, "bbox": b, "score": -i} for i, b in enumerate(boxes)
    ]
    reference = COCOeval(coco, coco.loadRes(results), "bbox")
    reference.evaluate()
    matches, ignored = (reference.evalImgs[0][key][0] for key in ("dtMatches", "dtIgnore"))
    expected_hits = np.flatnonzero(matches[~ignored.astype(bool)])
    assert evaluate(annotations, boxes)[1].hits.tolist() == expected_hits.tolist()
