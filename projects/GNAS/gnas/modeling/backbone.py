"""The backbones, for ``MODEL.BACKBONE.NAME``."""

from functools import partial
from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import Conv2d, FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, ResNet, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool

from gnas.modeling.baselines.variants import apply_variant
from gnas.modeling.norms import fold_frozen_norms, get_norm, norm_options
from gnas.modeling.timm_models import is_flat
from gnas.modeling.timm_stages import TimmStages
from gnas.modeling.vit import ViTPyramid


@BACKBONE_REGISTRY.register()
def build_gnas_resnet_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> ResNet:
    """A ResNet whose ``MODEL.RESNETS.NORM`` is any name that ``gnas.get_norm`` knows."""
    cfg = cfg.clone()
    cfg.MODEL.RESNETS["NORM"] = partial(get_norm, cfg.MODEL.RESNETS.NORM, **norm_options(cfg))
    resnet = build_resnet_backbone(cfg, input_shape)
    for conv in resnet.modules():
        # FREEZE_AT stops only BatchNorm's statistics. Those of other norms would go on moving.
        frozen = isinstance(conv, Conv2d) and not conv.weight.requires_grad
        if frozen and hasattr(conv.norm, "running_mean"):
            conv.norm = FrozenBatchNorm2d(conv.out_channels)
    if cfg.MODEL.RESNETS.VARIANT:
        apply_variant(resnet, cfg.MODEL.RESNETS.VARIANT, cfg.MODEL.RESNETS.NORM)
    fold_frozen_norms(resnet)
    return resnet


@BACKBONE_REGISTRY.register()
def build_gnas_resnet_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    return _with_fpn(cfg, build_gnas_resnet_backbone(cfg, input_shape))


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """The model ``MODEL.TIMM.NAME``: a ViT beside the ResNet, or another in its place."""
    if not is_flat(cfg.MODEL.TIMM.NAME):
        return _with_fpn(cfg, TimmStages(cfg))
    branch = cfg.clone()
    branch.MODEL.RESNETS["OUT_FEATURES"] = ["res2", "res3"]
    fpn = _with_fpn(cfg, ViTPyramid(cfg, build_gnas_resnet_backbone(branch, input_shape)))
    fpn._size_divisibility = 32  # also where the FPN itself ends at a finer map
    return fpn


def _with_fpn(cfg: CfgNode, bottom_up: Backbone) -> FPN:
    in_features = cfg.MODEL.FPN.IN_FEATURES
    return FPN(
        bottom_up=bottom_up,
        in_features=in_features,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=partial(get_norm, cfg.MODEL.FPN.NORM) if cfg.MODEL.FPN.NORM else "",
        top_block=LastLevelMaxPool() if "res5" in in_features else None,
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )


def below_fpn(backbone: Any) -> Any:
    """The network whose maps are called res2 to res5."""
    return getattr(backbone, "bottom_up", backbone)
