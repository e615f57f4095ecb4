"""Mistakes in a config, found before any work."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from detectron2 import modeling
from detectron2.config import CfgNode

from gnas.config import flatten
from gnas.data.corruptions import FAMILIES
from gnas.engine.phase import CLIP_TYPES
from gnas.engine.solver import OPTIMIZERS, SCHEDULES
from gnas.modeling.baselines.variants import VARIANTS
from gnas.modeling.box_head import cell_kinds, genotype_of
from gnas.modeling.norms import NORMS, TWO_DOMAIN_NORMS
from gnas.modeling.predictor import BOX_PREDICTOR_REGISTRY, FORMS
from gnas.modeling.rcnn import has_second_domain
from gnas.modeling.timm_models import is_flat
from recipnorm.common.bit_depth import check_pixel_range
from recipnorm.common.errors import UserError
from recipnorm.common.runtime import CPU_BUILD_MESSAGE, has_gpu_without_cuda_build

_BOX_LOSS_KEYS = ("BBOX_REG_LOSS_WEIGHT", "SMOOTH_L1_BETA")
_POSITIVE = (
    "INPUT.MAX_SIZE_TEST",
    "INPUT.MAX_SIZE_TRAIN",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.FPN.OUT_CHANNELS",
    "MODEL.GNAS.AUTHORS_HEAD.NODE_CHANNELS",
    "MODEL.GNAS.CHANNELS",
    "MODEL.PIXEL_STD",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION",
    "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE",
    "MODEL.RPN.BATCH_SIZE_PER_IMAGE",
    *(f"MODEL.RPN.{nms}_NMS_TOPK_{use}" for nms in ("PRE", "POST") for use in ("TRAIN", "TEST")),
    "MODEL.TIMM.STRIDE",
    "SEARCH.MAX_ITER",
    "SEARCH.ROUNDS",
    "SOLVER.BASE_LR",
    "SOLVER.CLIP_GRADIENTS.CLIP_VALUE",
    "SOLVER.CLIP_GRADIENTS.NORM_TYPE",
    "SOLVER.IMS_PER_BATCH",
    "SOLVER.MAX_ITER",
    "TEST.IMS_PER_BATCH",
)
_NOT_NEGATIVE = (
    "DATALOADER.NUM_WORKERS",
    "DATALOADER.RARE_CLASS_POWER",
    "INPUT.MIN_BOX_AREA",
    "INPUT.MIN_SIZE_TEST",
    "MODEL.BACKBONE.FREEZE_AT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PROPOSAL_GENERATOR.MIN_SIZE",
    *(f"MODEL.{part}.{key}" for part in ("RPN", "ROI_BOX_HEAD") for key in _BOX_LOSS_KEYS),
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO",
    "MODEL.RPN.LOSS_WEIGHT",
    "MODEL.CONSISTENCY.WEIGHT",
    "MODEL.DANN.WEIGHT",
    "MODEL.G_LOSS.WEIGHT",
    "MODEL.TIMM.LORA_RANK",
    "SEARCH.ALPHA_LR_FACTOR",
    "SOLVER.BACKBONE_LR_FACTOR",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.WARMUP_ITERS",
    "SOLVER.BIAS_LR_FACTOR",
    "SOLVER.STEPS",
    "SOLVER.WEIGHT_DECAY_BIAS",
    "TEST.OBJECTNESS_POWER",
)
_BELOW_ONE = (
    "MODEL.ANCHOR_GENERATOR.OFFSET",
    "MODEL.TIMM.DROPOUT",
    "SOLVER.AVERAGE_DECAY",
    "SOLVER.MOMENTUM",
    "SOLVER.WEIGHT_DECAY",
    "SOLVER.WEIGHT_DECAY_NORM",
    "TEST.VOTE_IOU",
)
_FRACTIONS = (
    *(
        f"MODEL.{part}.{key}"
        for part in ("RPN", "ROI_HEADS")
        for key in ("IOU_THRESHOLDS", "POSITIVE_FRACTION")
    ),
    "MODEL.ROI_HEADS.NMS_THRESH_TEST",
    "MODEL.RPN.NMS_THRESH",
    "SOLVER.GAMMA",
)
# The keys, the condition on each of their numbers, and that condition in words.
_RANGES = [
    (_POSITIVE, lambda x: x > 0, "must be above 0"),
    (_NOT_NEGATIVE, lambda x: x >= 0, "cannot be negative"),
    (_BELOW_ONE, lambda x: (x >= 0) & (x < 1), "must be in [0, 1)"),
    (_FRACTIONS, lambda x: (x > 0) & (x <= 1), "must be in (0, 1]"),
    (
        ("MODEL.ROI_HEADS.SCORE_THRESH_TEST", "SOLVER.WARMUP_FACTOR"),
        lambda x: (x >= 0) & (x <= 1),
        "must be in [0, 1]",
    ),
    (("MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"), lambda x: x <= 255, "must be at most 255"),
    (("MODEL.PIXEL_STD",), lambda x: x >= 1, "is for pixels of 0 to 255, and must be at least 1"),
    (("TEST.DETECTIONS_PER_IMAGE",), lambda x: (x > 0) | (x == -1), "must be above 0, or -1"),
]
# Detectron2's features that this trainer does not have. Passing over them would mislead.
_UNSUPPORTED = (
    "INPUT.CROP.ENABLED",
    "MODEL.KEYPOINT_ON",
    "MODEL.LOAD_PROPOSALS",
    "MODEL.MASK_ON",
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS",  # these two are on Detectron2's main branch only
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE",
    "SOLVER.REFERENCE_WORLD_SIZE",
    "TEST.AUG.ENABLED",
    "TEST.EVAL_PERIOD",
    "TEST.PRECISE_BN.ENABLED",
)


def check_config(cfg: CfgNode, training: bool, processes: int, machines: int = 1) -> None:
    """Raises a UserError for the first mistake. ``processes`` is the number on each machine."""
    problems = [_values(flatten(cfg)), _device(cfg, processes), _predictor(cfg)]
    if training:
        problems += [_parts(cfg), _backbone(cfg), _twins(cfg), _training(cfg, processes * machines)]
    for problem in (problem for group in problems for problem in group):
        raise UserError(problem)
    if training and (kinds := cell_kinds(cfg)):
        genotype_of(cfg, kinds)


def _choices() -> dict[str, Collection[str]]:
    registries = {
        "MODEL.META_ARCHITECTURE": [
            (name, kind)
            for name, kind in modeling.META_ARCH_REGISTRY
            if issubclass(kind, modeling.GeneralizedRCNN)
        ],
        "MODEL.BACKBONE.NAME": modeling.BACKBONE_REGISTRY,
        "MODEL.PROPOSAL_GENERATOR.NAME": modeling.PROPOSAL_GENERATOR_REGISTRY,
        "MODEL.ROI_HEADS.NAME": modeling.ROI_HEADS_REGISTRY,
        "MODEL.ROI_BOX_HEAD.NAME": modeling.ROI_BOX_HEAD_REGISTRY,
        "MODEL.ROI_BOX_HEAD.PREDICTOR": BOX_PREDICTOR_REGISTRY,
    }
    return {key: [name for name, _ in registry] for key, registry in registries.items()} | {
        "DATALOADER.SAMPLER_TRAIN": ["TrainingSampler"],
        "INPUT.FORMAT": ["RGB", "BGR"],
        "INPUT.MIN_SIZE_TRAIN_SAMPLING": ["choice", "range"],
        "INPUT.RANDOM_FLIP": ["horizontal", "none"],
        "MODEL.G_LOSS.FORM": FORMS,
        "MODEL.RESNETS.NORM": NORMS,
        "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE": ["smooth_l1", "giou", "diou", "ciou"],
        "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": CLIP_TYPES,
        "SOLVER.LR_SCHEDULER_NAME": SCHEDULES,
        "SOLVER.OPTIMIZER": OPTIMIZERS,
        "SOLVER.WARMUP_METHOD": ["linear", "constant"],
    }


def _values(settings: dict[str, Any]) -> Iterator[str]:
    for key, choices in _choices().items():
        if settings[key] not in choices:
            yield f"{key} is {settings[key]!r}, but must be one of {', '.join(choices)}"
    for keys, is_valid, requirement in _RANGES:
        for key in keys:
            if not is_valid(_flatten_numbers(settings[key])).all():
                yield f"{key} {requirement}, but is {settings[key]}"
    check_pixel_range(settings["INPUT.PIXEL_RANGE"], "INPUT.PIXEL_RANGE")
    if settings["MODEL.RESNETS.VARIANT"] not in ("", *VARIANTS):
        yield f"MODEL.RESNETS.VARIANT must be empty, or one of {', '.join(VARIANTS)}"
    yield from (f"{key} is not supported" for key in _UNSUPPORTED if settings.get(key))
    for key in ("MODEL.PIXEL_MEAN", "MODEL.PIXEL_STD"):
        if len(settings[key]) != 3:
            yield f"{key} takes three values"
    if min(settings["INPUT.MIN_SIZE_TRAIN"], default=-1) < 0:
        yield "INPUT.MIN_SIZE_TRAIN needs at least one size, and none below 0"
    size = settings["SEARCH.IMAGE_SIZE"]
    if size and not (len(size) == 2 and all(type(side) is int and side > 0 for side in size)):
        yield "SEARCH.IMAGE_SIZE takes two sizes: the short side, and the longest long side"


def _flatten_numbers(value: Any) -> np.ndarray:
    """The numbers in a config value. Anything else but None is NaN, which no range contains."""
    if isinstance(value, list | tuple):
        return np.concatenate([[], *map(_flatten_numbers, value)])
    return np.array([] if value is None else [value if type(value) in (int, float) else np.nan])


def _device(cfg: CfgNode, processes: int) -> Iterator[str]:
    device, gpus = cfg.MODEL.DEVICE, torch.cuda.device_count()
    kind, _, index = device.partition(":")
    if processes < 1:
        yield "--num-gpus must be at least 1; to use no GPU, set MODEL.DEVICE cpu"
    if device == "cpu":
        return
    if has_gpu_without_cuda_build():
        yield f"{CPU_BUILD_MESSAGE} MODEL.DEVICE cpu"
    if kind != "cuda" or not (index or "0").isdigit() or (index and processes > 1):
        yield f"MODEL.DEVICE is {device!r}, but must be cpu, cuda, or cuda:N for one process"
    if (needed := int(index or 0) + processes) > gpus:
        yield (
            f"{needed} GPU(s) asked for, and this machine has {gpus}; "
            "add MODEL.DEVICE cpu to run as many processes on the CPU"
        )


def _predictor(cfg: CfgNode) -> Iterator[str]:
    model = cfg.MODEL
    stock_heads = modeling.ROI_HEADS_REGISTRY.get(model.ROI_HEADS.NAME).__module__
    stock_predictor = model.ROI_BOX_HEAD.PREDICTOR == "FastRCNNOutputLayers"
    for key in ("MODEL.G_LOSS.WEIGHT", "TEST.OBJECTNESS_POWER", "TEST.VOTE_IOU"):
        if flatten(cfg)[key] and (stock_heads.startswith("detectron2.") or stock_predictor):
            yield f"{key} needs GNASROIHeads with the predictor GLossPredictor"


def _parts(cfg: CfgNode) -> Iterator[str]:
    """Settings that the chosen modules would pass over in silence."""
    model = cfg.MODEL
    if cell_kinds(cfg) and model.ROI_HEADS.NAME == "Res5ROIHeads":
        yield "Res5ROIHeads has no box head to search: set MODEL.ROI_HEADS.NAME GNASROIHeads"
    if model.GNAS.GENOTYPE and not cell_kinds(cfg):
        yield f"MODEL.GNAS.GENOTYPE is set, but {model.ROI_BOX_HEAD.NAME} has no cells"
    if model.RN.FIXED_GATE is not None and model.RESNETS.NORM != "RN":
        yield "MODEL.RN.FIXED_GATE needs MODEL.RESNETS.NORM RN"
    if has_second_domain(cfg) and model.META_ARCHITECTURE == "GeneralizedRCNN":
        yield "a second domain needs MODEL.META_ARCHITECTURE TwoDomainRCNN"
    norms = {model.RESNETS.NORM, model.FPN.NORM}
    listens = any(n in TWO_DOMAIN_NORMS or n == "BN" or "SyncBN" in n for n in norms)
    if cfg.DATASETS.UNLABELLED and not (listens or model.DANN.WEIGHT):
        yield (
            f"nothing would learn from DATASETS.UNLABELLED under {model.RESNETS.NORM}: "
            "set MODEL.RESNETS.NORM RN, or MODEL.DANN.WEIGHT"
        )
    if cfg.DATASETS.UNLABELLED and cfg.INPUT.CORRUPTED_VIEW:
        yield "the second domain is DATASETS.UNLABELLED or INPUT.CORRUPTED_VIEW, not both"


def _backbone(cfg: CfgNode) -> Iterator[str]:
    model, timm = cfg.MODEL, cfg.MODEL.TIMM
    if (model.BACKBONE.NAME == "build_timm_fpn_backbone") != bool(timm.NAME):
        yield "MODEL.TIMM.NAME and MODEL.BACKBONE.NAME build_timm_fpn_backbone need each other"
    has_vit = timm.NAME and is_flat(timm.NAME)
    if timm.LORA_RANK and not has_vit:
        yield "MODEL.TIMM.LORA_RANK needs a ViT as MODEL.TIMM.NAME"
    if model.RESNETS.VARIANT and not (has_vit or model.BACKBONE.NAME.startswith("build_gnas_")):
        yield "MODEL.RESNETS.VARIANT needs one of our backbones with a ResNet in it"
    if timm.STRIDE != 16 and not has_vit:
        yield "MODEL.TIMM.STRIDE needs a ViT as MODEL.TIMM.NAME"
    if timm.CACHE_DIR and has_vit and not timm.CACHE:
        yield "MODEL.TIMM.CACHE_DIR needs MODEL.TIMM.CACHE True"
    if model.RESNETS.VARIANT and model.BACKBONE.FREEZE_AT:
        yield "MODEL.RESNETS.VARIANT changes the early stages: set MODEL.BACKBONE.FREEZE_AT 0"
    if model.RESNETS.VARIANT == "ISW" and model.META_ARCHITECTURE == "GeneralizedRCNN":
        yield "ISW's loss needs MODEL.META_ARCHITECTURE TwoDomainRCNN"


def _twins(cfg: CfgNode) -> Iterator[str]:
    families = cfg.INPUT.CORRUPTIONS
    if not families or set(map(str, families)) - FAMILIES.keys():
        yield f"INPUT.CORRUPTIONS takes one or more of {', '.join(FAMILIES)}"
    if tuple(families) != ("weather",) and (cfg.DATASETS.UNLABELLED or not has_second_domain(cfg)):
        yield "INPUT.CORRUPTIONS needs corrupted views: set INPUT.CORRUPTED_VIEW True"
    heads = modeling.ROI_HEADS_REGISTRY.get(cfg.MODEL.ROI_HEADS.NAME)
    if cfg.MODEL.CONSISTENCY.WEIGHT and not hasattr(heads, "twin_losses"):
        yield "MODEL.CONSISTENCY.WEIGHT needs MODEL.ROI_HEADS.NAME GNASROIHeads"
    if cfg.MODEL.CONSISTENCY.WEIGHT and cfg.DATASETS.UNLABELLED:
        yield "MODEL.CONSISTENCY.WEIGHT needs twins, and DATASETS.UNLABELLED takes their place"


def _training(cfg: CfgNode, processes: int) -> Iterator[str]:
    if cfg.SOLVER.IMS_PER_BATCH % processes:
        yield f"SOLVER.IMS_PER_BATCH must be a multiple of {processes}, the number of processes"
    if cfg.MODEL.RESNETS.NORM in ("SyncBN", "nnSyncBN") and cfg.MODEL.DEVICE == "cpu":
        yield f"{cfg.MODEL.RESNETS.NORM} needs GPUs: use BN, or naiveSyncBN"
