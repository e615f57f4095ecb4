"""Running the detector on a few images of each domain, to look inside it."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.structures import Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

from gnas.data.loader import Record
from gnas.data.transforms import inference_input, resize
from gnas.evaluation.evaluator import truth_of
from gnas.modeling.backbone import below_fpn
from gnas.runtime import autocast
from recipnorm.common.images import read_image

IMAGES = 40  # of a domain, at most
PICTURES = 3  # of those, the ones that are shown
OBJECTS = 8  # of an image, at most
SECONDS = 25  # after which no further image is begun

Pyramid = list[Tensor]


class Explanation(NamedTuple):
    detection: Instances
    heat: np.ndarray  # its Grad-CAM


class Picture(NamedTuple):
    """All on the CPU, and in the pixels of the detector's input."""

    file_name: str
    pixels: np.ndarray  # (H, W, 3) RGB
    found: Instances
    explanation: Explanation | None


class Sight(NamedTuple):
    """What the detector makes of one image."""

    scene: np.ndarray  # (C,) the mean of the last feature map under the FPN
    objects: np.ndarray  # (G, D) the box head's features of labelled boxes
    picture: Picture | None


def survey(
    cfg: CfgNode, model: Any, domains: Mapping[str, Sequence[Record]], images: int = IMAGES
) -> dict[str, list[Sight]]:
    """The domains take turns, so that they share the time of a slow model evenly."""
    deadline = time.monotonic() + SECONDS
    rng = np.random.default_rng(0)
    queues = [
        [(domain, records[i]) for i in rng.permutation(len(records))[:images]]
        for domain, records in domains.items()
    ]
    sights: dict[str, list[Sight]] = defaultdict(list)
    model.requires_grad_(False)
    for turn, visits in enumerate(zip_longest(*queues)):
        for domain, record in filter(None, visits):
            with autocast(cfg):
                sights[domain].append(_look(cfg, model, record, shown=turn < PICTURES))
            if time.monotonic() > deadline:
                return dict(sights)
    return dict(sights)


def _look(cfg: CfgNode, model: Any, record: Record, shown: bool) -> Sight:
    pixels = read_image(record["file_name"], cfg.INPUT.PIXEL_RANGE)
    sample = inference_input(pixels, cfg.INPUT)
    images = model.preprocess_image([sample])
    # Not the FPN's own maps: its GroupNorm would give every image the same mean.
    stages: dict[str, Tensor] = {}
    with below_fpn(model.backbone).register_forward_hook(lambda _, __, maps: stages.update(maps)):
        features = model.backbone(images.tensor)
    pyramid = [features[name].float() for name in cfg.MODEL.ROI_HEADS.IN_FEATURES]
    height, width = images.image_sizes[0]

    truth = truth_of(record.get("annotations", ()))
    boxes = Boxes(torch.tensor(truth.boxes[~truth.difficult][:OBJECTS], device=model.device))
    boxes.scale(width / sample["width"], height / sample["height"])
    objects = _head(model, pyramid, boxes) if len(boxes) else torch.empty(0, 0)
    scene = list(stages.values())[-1].float().mean((0, 2, 3))

    picture = None
    if shown:
        proposals, _ = model.proposal_generator(images, features)
        (found,), _ = model.roi_heads(images, features, proposals)
        explanation = None
        if len(found):
            # The largest of the best three: a distant object covers only a few features.
            subject = found[int(found.pred_boxes[:3].area().argmax())]
            heat = grad_cam(model, pyramid, subject, images.tensor.shape[2:])[:height, :width]
            explanation = Explanation(subject.to("cpu"), heat.cpu().numpy())
        pixels = resize(pixels, cfg.INPUT.MIN_SIZE_TEST, cfg.INPUT.MAX_SIZE_TEST)
        picture = Picture(record["file_name"], pixels, found.to("cpu"), explanation)
    return Sight(scene.cpu().numpy(), objects.float().cpu().numpy(), picture)


def grad_cam(model: Any, pyramid: Pyramid, detection: Instances, size: Sequence[int]) -> Tensor:
    """ReLU(Σₖ mean(∂y/∂Aᵏ) Aᵏ), scaled to a peak of 1 (Selvaraju et al. 2017, Equations 1 and 2).

    y is the logit of the detection's class on its box, and A the level that the box is pooled
    from: the other levels have no gradient.
    """
    levels = [level.detach().requires_grad_() for level in pyramid]
    logits, _ = model.roi_heads.box_predictor(_head(model, levels, detection.pred_boxes))
    logit = logits[0, detection.pred_classes[0]]
    gradients = torch.autograd.grad(logit, levels, materialize_grads=True)
    maps = [
        (gradient.mean((2, 3), keepdim=True) * level).sum(1, keepdim=True).relu()
        for gradient, level in zip(gradients, pyramid, strict=True)
    ]
    heat = torch.cat([F.interpolate(cam, tuple(size), mode="bilinear") for cam in maps]).sum((0, 1))
    return heat / heat.max().clamp(min=torch.finfo(heat.dtype).tiny)


def _head(model: Any, pyramid: Pyramid, boxes: Boxes) -> Tensor:
    heads = model.roi_heads
    return heads.box_head(heads.box_pooler(pyramid, [boxes])).flatten(1)
