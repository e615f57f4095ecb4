"""Arithmetic on boxes, without the checks that make the host wait for a GPU."""

import torch
from detectron2.modeling.box_regression import Box2BoxTransform
from fvcore.nn import smooth_l1_loss
from torch import Tensor


def regression_loss(
    deltas: Tensor,
    boxes: Tensor,
    truth: Tensor,
    counted: Tensor,
    transform: Box2BoxTransform,
    beta: float,
) -> Tensor:
    """The summed smooth L1 loss of the rows where ``counted`` [R] holds. The others are [R, 4]."""
    start, end = boxes.chunk(2, dim=1)
    true_start, true_end = truth.chunk(2, dim=1)
    size, true_size = end - start, true_end - true_start
    shift = (true_start + 0.5 * true_size - start - 0.5 * size) / size
    columns = torch.cat([shift, (true_size / size).log()], dim=1).unbind(1)
    target = torch.stack([w * x for w, x in zip(transform.weights, columns, strict=True)], dim=1)
    counted = counted[:, None]
    return smooth_l1_loss(deltas * counted, target.where(counted, 0), beta, reduction="sum")


def vote(boxes: Tensor, voters: Tensor, weights: Tensor, overlap: float) -> Tensor:
    """Box voting (Gidaris and Komodakis 2015): the weighted mean of the voters with IoU > overlap.

    Args:
        boxes: [N, 4], the detections that NMS kept.
        voters, weights: [N, R, 4] and [N, R]: every ROI's box and score for a detection's class.
    """

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = (high - low).relu()
        return sides[..., 0] * sides[..., 1]

    (low, high), (lows, highs) = boxes[:, None].split(2, dim=2), voters.split(2, dim=2)
    shared = area(low.maximum(lows), high.minimum(highs))
    votes = (weights * (shared > overlap * (area(low, high) + area(lows, highs) - shared)))[
        ..., None
    ]
    # As a shift, so that a box without voters stays where it is.
    return boxes + (votes * (voters - boxes[:, None])).sum(1) / votes.sum(1).clamp(min=1e-30)


def is_in_ignore_region(boxes: Tensor, ignore_boxes: Tensor) -> Tensor:
    """[N]: whether each of ``boxes`` [N, 4] shows mostly one of ``ignore_boxes`` [M, 4].

    That is, more than half of it is inside a large one, or its IoU with a small one exceeds 0.3.
    """
    left, top, right, bottom = ignore_boxes.T[..., None]
    x1, y1, x2, y2 = boxes.T.contiguous()
    width = (torch.minimum(right, x2) - torch.maximum(left, x1)).relu()
    height = (torch.minimum(bottom, y2) - torch.maximum(top, y1)).relu()
    intersection, area = width * height, (x2 - x1) * (y2 - y1)
    union = area + (right - left) * (bottom - top) - intersection
    return ((intersection > 0.5 * area) | (intersection > 0.3 * union)).any(0)
