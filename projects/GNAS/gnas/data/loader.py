"""Batches for training and for evaluation."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, BoxMode, Instances
from detectron2.utils import comm
from torch.utils.data import Dataset

from gnas.data.corruptions import corrupt
from gnas.data.sampling import rare_class_weights
from gnas.data.transforms import inference_input, rescale, resize, to_tensor
from recipnorm.common.ahead import ahead
from recipnorm.common.images import read_image
from recipnorm.common.seeding import Order

Record = dict[str, Any]
Batch = list[Record]


class TrainingBatches(Dataset[Batch]):
    """Item i is this process's batch of step i, whatever came before it and whoever loads it.

    Args:
        paired: give each image a partner from a second domain. The partners follow the source
            images, in the same order and at the same sizes, so both halves are padded alike.
        unlabelled: the partners' records. With none, a partner is a corrupted view of its image.
    """

    def __init__(
        self,
        cfg: CfgNode,
        records: Sequence[Record],
        seed: Sequence[int],
        paired: bool = False,
        unlabelled: Sequence[Record] = (),
    ) -> None:
        self.input, self.seed, self.paired = cfg.INPUT, seed, paired
        self.records, self.unlabelled = records, unlabelled
        weights = rare_class_weights(records, cfg.DATALOADER.RARE_CLASS_POWER)
        self.order = Order(weights, [*seed, 1])
        self.target_order = Order(np.ones(len(unlabelled) or 1), [*seed, 2])
        self.size = cfg.SOLVER.IMS_PER_BATCH
        self.slots = range(comm.get_rank(), self.size, comm.get_world_size())

    def __getitem__(self, step: int) -> Batch:
        pairs = [self._sample(step * self.size + slot) for slot in self.slots]
        return [sample for domain in zip(*pairs, strict=True) for sample in domain]

    def _sample(self, position: int) -> list[Record]:
        rng = np.random.default_rng([*self.seed, 3, position])
        record = self.records[self.order[position]]
        image, instances, ignore_boxes = self._augment(record, rng)
        source = self._input(record, image) | {"instances": instances, "ignore_boxes": ignore_boxes}
        if not self.paired:
            return [source]
        if not self.unlabelled:
            view = corrupt(image, rng, self.input.CORRUPTIONS)
            return [source, source | self._input(record, view)]
        target = self.unlabelled[self.target_order[position]]
        return [source, self._input(target, self._fit(target, image.shape[:2], rng))]

    def _input(self, record: Record, image: np.ndarray) -> Record:
        return {"file_name": record["file_name"], "image": to_tensor(image, self.input.FORMAT)}

    def _augment(
        self, record: Record, rng: np.random.Generator
    ) -> tuple[np.ndarray, Instances, Boxes]:
        """The image, its objects, and the regions that are neither object nor background."""
        original = read_image(record["file_name"], self.input.PIXEL_RANGE)
        sides = self.input.MIN_SIZE_TRAIN
        if self.input.MIN_SIZE_TRAIN_SAMPLING == "range":
            sides = range(min(sides), max(sides) + 1)
        image = resize(original, sides[rng.integers(len(sides))], self.input.MAX_SIZE_TRAIN)
        height, width = image.shape[:2]

        objects = record["annotations"]
        corners = [
            BoxMode.convert(box["bbox"], BoxMode(box["bbox_mode"]), BoxMode.XYXY_ABS)
            for box in objects
        ]
        boxes = Boxes(torch.tensor(np.array(corners), dtype=torch.float32))
        boxes.scale(width / original.shape[1], height / original.shape[0])
        boxes.clip((height, width))
        if self._flips(rng):
            image = image[:, ::-1]
            boxes.tensor[:, [0, 2]] = width - boxes.tensor[:, [2, 0]]
        classes = torch.tensor([box["category_id"] for box in objects], dtype=torch.long)
        instances = Instances((height, width), gt_boxes=boxes, gt_classes=classes)
        is_crowd = torch.tensor([bool(box.get("iscrowd")) for box in objects], dtype=torch.bool)
        is_ignored = is_crowd | (boxes.area() < self.input.MIN_BOX_AREA)
        return image, instances[boxes.nonempty() & ~is_ignored], boxes[is_ignored]

    def _fit(self, record: Record, size: Sequence[int], rng: np.random.Generator) -> np.ndarray:
        """The image scaled to cover this size, and cropped to it."""
        image = read_image(record["file_name"], self.input.PIXEL_RANGE)
        image = rescale(image, max(size[0] / image.shape[0], size[1] / image.shape[1]))
        top, left = rng.integers(np.subtract(image.shape[:2], size) + 1)
        image = image[top : top + size[0], left : left + size[1]]
        return image[:, ::-1] if self._flips(rng) else image

    def _flips(self, rng: np.random.Generator) -> bool:
        return self.input.RANDOM_FLIP == "horizontal" and rng.random() < 0.5


class EvaluationBatches(Dataset[Batch]):
    """This process's share of a dataset. A batch has one size: padding changes results."""

    def __init__(self, cfg: CfgNode, records: Sequence[Record]) -> None:
        self.input = cfg.INPUT

        def size(record: Record) -> tuple[int, int]:
            return record["height"], record["width"]

        batches = []
        for _, group in groupby(sorted(records, key=size), key=size):
            images = [(record["file_name"], record["image_id"]) for record in group]
            step = cfg.TEST.IMS_PER_BATCH
            batches += [images[start : start + step] for start in range(0, len(images), step)]
        self.batches = batches[comm.get_rank() :: comm.get_world_size()]

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch:
        return [
            inference_input(read_image(path, self.input.PIXEL_RANGE), self.input)
            | {"file_name": path, "image_id": name}
            for path, name in self.batches[index]
        ]


def load(batches: Dataset[Batch], indices: range, cfg: CfgNode) -> Iterator[Batch]:
    """The batches at these indices, prepared ahead for a GPU.

    On the CPU, that would only take the cores from the model.
    """
    threads = 0 if cfg.MODEL.DEVICE == "cpu" else cfg.DATALOADER.NUM_WORKERS
    if not threads:
        return map(batches.__getitem__, indices)
    return ahead(batches.__getitem__, indices, 2 * threads, threads)
