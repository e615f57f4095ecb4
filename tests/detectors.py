"""Detectors and batches at a size that takes a fraction of a second."""

import torch
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage

import gnas

SMALL = ["MODEL.GNAS.CHANNELS", 4, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 4, "MODEL.DEVICE", "cpu"]
RESNET_18 = ["MODEL.RESNETS.DEPTH", 18, "MODEL.RESNETS.RES2_OUT_CHANNELS", 64]


def batch(objects):
    instances = Instances(
        (64, 96),
        gt_boxes=Boxes(torch.tensor([[8.0, 8, 40, 50]]).repeat(objects, 1)),
        gt_classes=torch.zeros(objects, dtype=torch.long),
    )
    return [{"image": 255 * torch.rand(3, 64, 96), "instances": instances} for _ in range(2)]


def losses_of(model, inputs):
    with EventStorage():
        return model(inputs)


def small_vit(config):
    """Overrides that swap a packaged config's ViT, if it has one, for timm's tiny test model."""
    has_vit = gnas.load_config(config).MODEL.TIMM.NAME
    return ["MODEL.TIMM.NAME", "test_vit", "MODEL.TIMM.WEIGHTS", ""] if has_vit else []
