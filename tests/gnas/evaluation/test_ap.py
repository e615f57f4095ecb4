import numpy as np
import pytest
from detectron2.evaluation.pascal_voc_evaluation import voc_ap
from hypothesis import given, settings
from hypothesis import strategies as st

from gnas.evaluation.ap import Matches, area_ap, box_iou, eleven_point_ap, precision_recall


def devkit_curve(detections, difficult, threshold):
    """The plain twin of `precision_recall`: a point for every detection."""
    claimed, false_positives, points = set(), 0, []
    for nearest, overlap in detections:
        if overlap <= threshold or nearest in claimed:
            false_positives += 1
        elif not difficult[nearest]:
            claimed.add(nearest)
        hits = len(claimed)
        points.append((hits / difficult.count(False), hits / max(hits + false_positives, 1)))
    return np.array(points).reshape(-1, 2).T


@settings(derandomize=True, deadline=None, max_examples=200)
@given(
    detections=st.lists(
        st.tuples(st.integers(0, 9), st.sampled_from([0, 0.5, 0.6, 1])), max_size=30
    ),
    difficult=st.lists(st.booleans(), min_size=10, max_size=10).filter(lambda d: not all(d)),
)
def test_both_forms_of_ap_agree_with_the_devkits_loop(detections, difficult):
    nearest, overlap = np.array(detections).reshape(-1, 2).T
    boxes = difficult.count(False)
    matches = Matches(nearest.astype(int), overlap, np.zeros_like(overlap))
    curve = precision_recall(matches, np.array(difficult), boxes, 0.5)
    expected = devkit_curve(detections, difficult, 0.5)
    assert eleven_point_ap(*curve) == pytest.approx(voc_ap(*expected, use_07_metric=True))
    assert area_ap(*curve) == pytest.approx(voc_ap(*expected, use_07_metric=False))


def test_a_recall_of_exactly_three_tenths_is_counted_as_detectron2_counts_it():
    precision, recall = np.ones(3), np.arange(1, 4) / 10
    assert eleven_point_ap(precision, recall) == pytest.approx(voc_ap(recall, precision, True))


def test_overlaps_of_half_disjoint_and_empty_boxes():
    a = np.array([[0, 0, 10, 10], [5, 5, 5, 5]])
    b = np.array([[0, 0, 10, 5], [20, 20, 30, 30], [5, 5, 5, 5]])
    assert box_iou(a, b).tolist() == [[0.5, 0, 0], [0, 0, 0]]
