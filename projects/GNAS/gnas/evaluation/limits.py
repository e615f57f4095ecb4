"""The limits on detections and proposals per image, for data with many objects."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from detectron2.config import CfgNode

DEFAULT_LIMIT = 100  # Detectron2's TEST.DETECTIONS_PER_IMAGE


def estimate_detection_limit(records: Iterable[dict[str, Any]]) -> int:
    """A multiple of 100: at least the largest object count, and twice its 95th percentile."""
    counts = [len(record.get("annotations", ())) for record in records] or [0]
    needed = max(1, *counts, 2 * float(np.percentile(counts, 95)))
    return DEFAULT_LIMIT * math.ceil(needed / DEFAULT_LIMIT)


def fit_limits_to_data(cfg: CfgNode, limit: int) -> None:
    """Raise the limits to `limit` detections, unless `cfg` has a limit of its own."""
    if cfg.TEST.SCALE_LIMITS and cfg.TEST.DETECTIONS_PER_IMAGE == DEFAULT_LIMIT < limit:
        set_detection_limit(cfg, limit)


def set_detection_limit(cfg: CfgNode, limit: int) -> None:
    """Each detection needs a proposal, and each proposal is the best of several anchors."""
    cfg.TEST.DETECTIONS_PER_IMAGE = limit
    if limit > DEFAULT_LIMIT:
        rpn = cfg.MODEL.RPN
        rpn.POST_NMS_TOPK_TEST = max(rpn.POST_NMS_TOPK_TEST, 2 * limit)
        rpn.PRE_NMS_TOPK_TEST = max(rpn.PRE_NMS_TOPK_TEST, 10 * limit)
