"""Detectron2's PASCAL VOC evaluator, on the records that training uses."""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from detectron2.evaluation import PascalVOCDetectionEvaluator
from detectron2.structures import BoxMode
from detectron2.utils import comm

from gnas.data.catalog import labelled_records
from gnas.data.classes import Labelled
from gnas.evaluation.ap import (
    Matches,
    Truth,
    area_ap,
    eleven_point_ap,
    match,
    outcomes,
    precision_recall,
)
from gnas.evaluation.bootstrap import Ranking
from recipnorm.common.errors import UserError

THRESHOLDS = range(50, 100, 5)  # of overlap, in percent

# All that is kept of a detection. `nearest` numbers the boxes of the whole dataset.
_DETECTION = np.dtype(
    [
        ("score", "f4"),
        ("class", "i4"),
        ("image", "i4"),
        ("nearest", "i4"),
        ("overlap", "f8"),
        ("crowd_overlap", "f4"),
    ]
)


class VOCEvaluator(PascalVOCDetectionEvaluator):
    """VOC AP, also by class and by area, for any registered dataset with `thing_classes`.

    It differs from its base class in that scores and boxes are not rounded, and a class with no
    box is left out of the means. Equal scores rank in the dataset's order, so the result does not
    depend on how the images were batched or shared between processes.

    Args:
        data: the classes and records to use in place of the registered ones.

    Attributes:
        rankings: one for each class, in the main process after `evaluate`.
    """

    def __init__(self, dataset_name: str, data: Labelled | None = None) -> None:
        # The base constructor is not called: it insists on a VOC folder, to parse it once more.
        records = data.records if data else labelled_records(dataset_name)
        meta = MetadataCatalog.get(dataset_name)
        self._dataset_name = dataset_name
        self._class_names = data.class_names if data else meta.thing_classes
        self._is_2007 = meta.get("year") != 2012
        self._positions = {record["image_id"]: i for i, record in enumerate(records)}
        if len(self._positions) < len(records):
            raise UserError(f"{dataset_name}: several images have the same image_id")
        self._truths = [truth_of(record.get("annotations", ())) for record in records]
        self._first_box = np.cumsum([0, *(len(truth.boxes) for truth in self._truths)])
        self.reset()

    def reset(self) -> None:
        self._detections: dict[int, np.ndarray] = {}
        self.rankings: list[Ranking] = []

    def process(self, inputs: Sequence[dict[str, Any]], outputs: Sequence[dict[str, Any]]) -> None:
        for image, output in zip(inputs, outputs, strict=True):
            position = self._positions[image["image_id"]]
            instances = output["instances"]
            boxes = instances.pred_boxes.tensor.detach().cpu().numpy()
            classes = instances.pred_classes.cpu().numpy()
            nearest, overlap, crowd_overlap = match(boxes, classes, self._truths[position])

            detections = np.empty(len(boxes), _DETECTION)
            detections["score"] = instances.scores.detach().float().cpu().numpy()
            detections["class"] = classes
            detections["image"] = position
            detections["nearest"] = self._first_box[position] + nearest
            detections["overlap"] = overlap
            detections["crowd_overlap"] = crowd_overlap
            self._detections[position] = detections

    def evaluate(self) -> dict[str, dict[str, float]] | None:
        """Call it in every process. The main one gets the result, with AP in percent:

        - `bbox`: `AP50` and `AP75` are 11-point mAP (by area if the dataset's `year` is 2012, as
          in Detectron2), `AP` is its mean over ten thresholds, and `AP50_area` is by area. They
          are NaN if there is no box at all. A class that has boxes also has `AP50-<class>` and
          `AP50_area-<class>`.
        - `counts`: `images`, and `boxes-<class>` without the difficult ones.
        """
        shares = comm.gather(self._detections, dst=0)
        if not comm.is_main_process():
            return None
        by_image = {position: found for share in shares for position, found in share.items()}
        detections = _join((by_image[position] for position in sorted(by_image)), _DETECTION)
        classes = _join((truth.classes for truth in self._truths), np.intp)
        difficult = _join((truth.difficult for truth in self._truths), bool)
        boxes = np.bincount(classes[~difficult], minlength=len(self._class_names)).tolist()
        images = np.repeat(np.arange(len(self._truths)), np.diff(self._first_box))

        by_class, self.rankings = {}, []
        for k, name in enumerate(self._class_names):
            found = detections[detections["class"] == k]
            found = found[np.argsort(-found["score"], kind="stable")]
            self.rankings.append(self._rank(found, difficult, images[(classes == k) & ~difficult]))
            if boxes[k]:
                by_class[name] = self._score_class(found, difficult, boxes[k])
        scores = {
            metric: fmean(ap[metric] for ap in by_class.values()) if by_class else math.nan
            for metric in ("AP", "AP50", "AP75", "AP50_area")
        }
        for metric in ("AP50", "AP50_area"):
            scores |= {f"{metric}-{name}": ap[metric] for name, ap in by_class.items()}
        counts = {f"boxes-{name}": boxes[k] for k, name in enumerate(self._class_names)}
        return {"bbox": scores, "counts": {"images": len(self._truths), **counts}}

    def _rank(self, found: np.ndarray, difficult: np.ndarray, box_images: np.ndarray) -> Ranking:
        hits, ignored = outcomes(_get_matches(found), difficult, 0.5)
        images = np.delete(found["image"], ignored)[: hits.max(initial=-1) + 1]
        boxes = np.bincount(box_images, minlength=len(self._truths)).astype(np.int32)
        return Ranking(images, hits, boxes, by_area=not self._is_2007)

    def _score_class(
        self, found: np.ndarray, difficult: np.ndarray, boxes: int
    ) -> dict[str, float]:
        matches = _get_matches(found)
        curves = {t: precision_recall(matches, difficult, boxes, t / 100) for t in THRESHOLDS}
        average = eleven_point_ap if self._is_2007 else area_ap
        ap = {t: 100 * average(*curve) for t, curve in curves.items()}
        area = 100 * area_ap(*curves[50])
        return {"AP": fmean(ap.values()), "AP50": ap[50], "AP75": ap[75], "AP50_area": area}


def truth_of(annotations: Sequence[dict[str, Any]]) -> Truth:
    boxes = [BoxMode.convert(a["bbox"], a["bbox_mode"], BoxMode.XYXY_ABS) for a in annotations]
    return Truth(
        np.array(boxes, np.float64).reshape(-1, 4),
        np.array([a["category_id"] for a in annotations], np.intp),
        np.array([bool(a.get("difficult") or a.get("iscrowd")) for a in annotations], bool),
        np.array([bool(a.get("iscrowd")) for a in annotations], bool),
    )


def _get_matches(detections: np.ndarray) -> Matches:
    return Matches(*(detections[field].copy() for field in Matches._fields))  # contiguous


def _join(arrays: Iterable[np.ndarray], dtype: Any) -> np.ndarray:
    """`np.concatenate`, of no arrays too."""
    return np.concatenate([np.empty(0, dtype), *arrays], dtype=dtype)
