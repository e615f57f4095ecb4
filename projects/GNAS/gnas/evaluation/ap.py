"""PASCAL VOC's average precision, on arrays.

The devkit walks through the detections one by one, for each class and threshold. But the box that
a detection is compared with, the one of its class that it overlaps most, depends on neither the
threshold nor the other detections. So `match` finds it once, and `precision_recall` needs only
the first detection to claim each box.
"""

from typing import NamedTuple

import numpy as np

# As Detectron2 computes them: the fourth is a little above 0.3, which shows in published figures.
_ELEVEN_RECALLS = np.arange(0.0, 1.1, 0.1)


class Truth(NamedTuple):
    """The G labelled boxes of an image."""

    boxes: np.ndarray  # (G, 4), XYXY
    classes: np.ndarray  # (G,)
    difficult: np.ndarray  # (G,) bool, and set for crowds too
    is_crowd: np.ndarray  # (G,) bool


def box_iou(a: np.ndarray, b: np.ndarray, is_crowd: np.ndarray | bool = False) -> np.ndarray:
    """(A, 4) and (B, 4) XYXY boxes to (A, B) overlaps.

    As in COCO, the overlap with a crowd of `b` is the fraction of the box in `a` that it covers.

    VOC's areas count both end pixels, (xmax - xmin + 1). Detectron2's boxes start at xmin - 1,
    so their plain areas are the same numbers.
    """
    ax1, ay1, ax2, ay2 = a.T.astype(np.float64)[:, :, None]
    bx1, by1, bx2, by2 = b.T.astype(np.float64)
    width = np.maximum(np.minimum(ax2, bx2) - np.maximum(ax1, bx1), 0)
    height = np.maximum(np.minimum(ay2, by2) - np.maximum(ay1, by1), 0)
    common = width * height
    area = (ax2 - ax1) * (ay2 - ay1)
    union = np.where(is_crowd, area, area + (bx2 - bx1) * (by2 - by1) - common)
    return np.divide(common, union, out=np.zeros_like(common), where=union > 0)


def match(
    boxes: np.ndarray, classes: np.ndarray, truth: Truth
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of an image's D detections, the box of its class that it overlaps most.

    Returns:
        That box's index (D,); the overlap (D,), which is 0 where there is no such box; and the
        largest overlap with a crowd of its class (D,). The first two leave crowds out.
    """
    no_overlap = np.zeros(len(boxes))
    if len(truth.boxes) == 0:
        return np.zeros(len(boxes), np.intp), no_overlap, no_overlap
    overlaps = box_iou(boxes, truth.boxes, truth.is_crowd) * (classes[:, None] == truth.classes)
    crowd_overlap = overlaps[:, truth.is_crowd].max(axis=1, initial=0)
    overlaps[:, truth.is_crowd] = 0
    return overlaps.argmax(axis=1), overlaps.max(axis=1), crowd_overlap


class Matches(NamedTuple):
    """What `match` gives for a class's D detections in all images, best score first."""

    nearest: np.ndarray  # indices into the boxes of all images
    overlap: np.ndarray
    crowd_overlap: np.ndarray


def outcomes(
    matches: Matches, difficult: np.ndarray, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """A class's true positives by rank among the detections that count, and those that do not.

    A match to a difficult box counts neither way, nor does a false positive inside a crowd.

    Args:
        difficult: the flags of all boxes.
        threshold: a match overlaps by strictly more.
    """
    matched = np.flatnonzero(matches.overlap > threshold)
    is_ignored = difficult[matches.nearest[matched]]
    ignored, claims = matched[is_ignored], matched[~is_ignored]
    _, first_claims = np.unique(matches.nearest[claims], return_index=True)
    hits = claims[np.sort(first_claims)]
    if len(in_crowd := np.flatnonzero(matches.crowd_overlap >= threshold)):
        ignored = np.union1d(ignored, np.setdiff1d(in_crowd, hits))
    return hits - np.searchsorted(ignored, hits), ignored


def precision_recall(
    matches: Matches, difficult: np.ndarray, boxes: int, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """A class's curve at each true positive, the only points that either form of AP depends on.

    `boxes` counts those of the class that are not difficult. The other arguments are `outcomes`'s.
    """
    hits, _ = outcomes(matches, difficult, threshold)
    true_positives = np.arange(1, len(hits) + 1)
    return true_positives / (hits + 1), true_positives / boxes


def eleven_point_ap(precision: np.ndarray, recall: np.ndarray) -> float:
    """VOC07's AP: the mean of the best precision at a recall of at least 0, 0.1, …, 1."""
    best = np.append(envelope(precision), 0.0)
    return float(best[np.searchsorted(recall, _ELEVEN_RECALLS)].mean())


def area_ap(precision: np.ndarray, recall: np.ndarray) -> float:
    """VOC10's AP: the area under the best precision at each recall or beyond."""
    return float((np.diff(recall, prepend=0.0) * envelope(precision)).sum())


def envelope(precision: np.ndarray) -> np.ndarray:
    """The best precision at each point of a curve or beyond."""
    return np.maximum.accumulate(precision[::-1])[::-1]
