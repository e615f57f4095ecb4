"""A trained model behind a call that takes images and gives boxes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from detectron2.config import CfgNode
from torch import nn

from gnas.config import restore_config
from gnas.data.images import as_rgb
from gnas.data.transforms import inference_input
from gnas.evaluation.limits import fit_limits_to_data, set_detection_limit
from gnas.model_file import ModelFile
from gnas.runtime import autocast
from recipnorm.common.ahead import ahead
from recipnorm.common.bit_depth import PixelRange, check_pixel_range
from recipnorm.common.errors import UserError
from recipnorm.common.files import StrPath
from recipnorm.common.images import read_image
from recipnorm.common.runtime import choose_device

Image = StrPath | np.ndarray


@dataclass(eq=False)
class Detections:
    """What was found in one image, the highest score first.

    Attributes:
        boxes: [N, 4] as x1, y1, x2, y2, in pixels of the image as it is displayed.
        scores: [N], from 0 to 1.
        classes: [N], indices into the detector's ``class_names``.
        labels: the names of those classes.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    labels: list[str]

    def __len__(self) -> int:
        return len(self.labels)


class Detector:
    """``Detector.load("model_final.pth")("night.jpg")`` gives that image's ``Detections``."""

    def __init__(self, cfg: CfgNode, model: nn.Module, class_names: Sequence[str]) -> None:
        self.cfg, self.model, self.class_names = cfg, model, list(class_names)

    @classmethod
    def load(
        cls,
        path: StrPath,
        *,
        threshold: float = 0.5,
        batch_size: int = 4,
        device: str | None = None,
        mixed_precision: bool = True,
        max_detections: int | None = None,
        pixel_range: PixelRange = (),
    ) -> "Detector":
        """Needs the model file alone, and runs no code from it.

        Args:
            threshold: detections must score above it.
            device: "cpu", "cuda" or "cuda:N". By default, a GPU if there is one.
            mixed_precision: as in evaluation, where the model's config and the device have it.
            max_detections: per image. By default the model's, which follows its training data.
            pixel_range: black and white in images of more than 8 bits. By default the model's.
        """
        if not 0 <= threshold <= 1:
            raise UserError(f"the threshold is a score from 0 to 1, not {threshold}")
        if batch_size < 1:
            raise UserError(f"the batch size must be at least 1, not {batch_size}")
        if max_detections is not None and max_detections < 1:
            raise UserError(f"the detection limit must be at least 1, not {max_detections}")
        check_pixel_range(pixel_range, "the pixel range")
        device = str(choose_device(device))

        file = ModelFile.load(Path(path).expanduser())
        cfg = restore_config(file.config, str(path))
        cfg.MODEL.DEVICE = device
        cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = float(threshold)
        cfg.SOLVER.AMP.ENABLED &= mixed_precision
        cfg.TEST.IMS_PER_BATCH = batch_size
        cfg.INPUT.PIXEL_RANGE = tuple(pixel_range or cfg.INPUT.PIXEL_RANGE)
        if max_detections:
            fit_limits_to_data(cfg, file.detection_limit)  # a lower limit keeps the proposals
            set_detection_limit(cfg, max_detections)
            cfg.TEST.SCALE_LIMITS = False
        return cls(*file.build(cfg, str(path)), file.class_names)

    @overload
    def __call__(self, images: Image) -> Detections: ...
    @overload
    def __call__(self, images: list[Any] | tuple[Any, ...]) -> list[Detections]: ...
    def __call__(self, images: Any) -> Detections | list[Detections]:
        """Detect in a path or an RGB array, or in each of a list of them."""
        if not isinstance(images, list | tuple):
            return self._run([self._prepare(images)])[0]
        return list(self.stream(images))

    def stream(self, images: Iterable[Image]) -> Iterator[Detections]:
        """The detections of any number of images, in order and in constant memory."""
        inputs = ahead(self._prepare, images, 2 * self.cfg.TEST.IMS_PER_BATCH)
        # Only images of one size share a batch: padding would change the results.
        for _, alike in groupby(inputs, key=lambda x: x["image"].shape):
            while batch := list(islice(alike, self.cfg.TEST.IMS_PER_BATCH)):
                yield from self._run(batch)

    def _prepare(self, image: Image) -> dict[str, Any]:
        read_pixels: Any = read_image if isinstance(image, str | os.PathLike) else as_rgb
        pixels = read_pixels(image, self.cfg.INPUT.PIXEL_RANGE)
        return inference_input(pixels, self.cfg.INPUT)

    def _run(self, batch: list[dict[str, Any]]) -> list[Detections]:
        with torch.inference_mode(), autocast(self.cfg):
            outputs = [output["instances"].to("cpu") for output in self.model(batch)]
        return [
            Detections(
                found.pred_boxes.tensor.numpy(),
                found.scores.float().numpy(),
                found.pred_classes.numpy(),
                [self.class_names[index] for index in found.pred_classes.tolist()],
            )
            for found in outputs
        ]
