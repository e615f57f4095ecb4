"""Mistakes that only show in a config and its data together."""

from collections.abc import Collection, Sequence

import numpy as np
from detectron2.config import CfgNode

from gnas.data.loader import Record
from gnas.data.transforms import get_resize_scale
from gnas.engine.datasets import Datasets
from gnas.engine.lineage import hash_dataset
from gnas.evaluation.evaluator import truth_of
from recipnorm.common.errors import UserError

_SAMPLE_SIZE = 2000  # images


def has_mostly_small_boxes(cfg: CfgNode, records: Sequence[Record], size: Sequence[int]) -> bool:
    """Whether most boxes are too small to detect at `size`, a minimum and a maximum side.

    A box is too small if it is under ``INPUT.MIN_BOX_AREA``, or if it was shrunk until its IoU
    with the smallest anchor cannot reach the RPN's background threshold.
    """
    min_area = (
        cfg.MODEL.RPN.IOU_THRESHOLDS[0] * np.hstack(cfg.MODEL.ANCHOR_GENERATOR.SIZES).min() ** 2
    )
    small_count = box_count = 0
    for record in records[:: len(records) // _SAMPLE_SIZE + 1]:
        ground_truth = truth_of(record["annotations"])
        boxes = ground_truth.boxes[~ground_truth.difficult]
        scale = get_resize_scale((record["height"], record["width"]), *size)
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(1) * scale**2
        small_count += (areas < max(cfg.INPUT.MIN_BOX_AREA, min_area if scale < 1 else 0)).sum()
        box_count += len(boxes)
    return 2 * small_count > box_count


def check_box_sizes(cfg: CfgNode, records: Sequence[Record]) -> None:
    """Reject image sizes at which most of the training boxes are too small to detect."""
    train_size = max(cfg.INPUT.MIN_SIZE_TRAIN), cfg.INPUT.MAX_SIZE_TRAIN
    sizes = {
        "INPUT.MIN_SIZE_TRAIN, INPUT.MAX_SIZE_TRAIN": train_size,
        "INPUT.MIN_SIZE_TEST, INPUT.MAX_SIZE_TEST": (
            cfg.INPUT.MIN_SIZE_TEST,
            cfg.INPUT.MAX_SIZE_TEST,
        ),
        "SEARCH.IMAGE_SIZE": cfg.SEARCH.IMAGE_SIZE,
    }
    records = [record for record in records if "width" in record]  # optional in registered data
    if keys := [
        key for key, size in sizes.items() if size and has_mostly_small_boxes(cfg, records, size)
    ]:
        raise UserError(
            "after resizing, most training boxes are too small to detect with the anchors "
            f"{cfg.MODEL.ANCHOR_GENERATOR.SIZES} and INPUT.MIN_BOX_AREA "
            f"{cfg.INPUT.MIN_BOX_AREA:g}: raise {', '.join(keys)}, or lower the anchors' sizes"
        )


def check_distinct_targets(datasets: Datasets, source_domains: Collection[str]) -> None:
    """Reject two names for one target dataset, which would count twice in the target mean."""
    names_by_hash: dict[str, str] = {}
    for name, records in datasets.test.items():
        is_target = datasets.domains[name] not in source_domains
        if is_target and (other := names_by_hash.setdefault(hash_dataset(records), name)) != name:
            raise UserError(f"DATASETS.TEST: {other} and {name} have the same images and labels")
