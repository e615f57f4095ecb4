"""A timm model with stages, such as a ConvNeXt or a RegNet, in the ResNet's place."""

import re
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import Backbone
from detectron2.utils import comm
from timm.layers import convert_sync_batchnorm, freeze_batch_norm_2d
from torch import Tensor, nn

import recipnorm
from gnas.modeling.norms import TWO_DOMAIN_NORMS, norm_options
from gnas.modeling.timm_models import TimmFeatures
from recipnorm.common.errors import UserError

STRIDES = {"res2": 4, "res3": 8, "res4": 16, "res5": 32}


class TimmStages(Backbone):
    """Its maps go by the ResNet's names, and its BatchNorms follow ``MODEL.RESNETS.NORM``."""

    def __init__(self, cfg: CfgNode) -> None:
        super().__init__()
        self._out_features = names = list(cfg.MODEL.RESNETS.OUT_FEATURES)
        self.timm = TimmFeatures(cfg, [STRIDES[name] for name in names])
        self._out_feature_channels = dict(zip(names, self.timm.channels, strict=True))
        self._out_feature_strides = dict(zip(names, self.timm.strides, strict=True))
        _freeze(self.timm.net, cfg.MODEL.BACKBONE.FREEZE_AT)
        _set_norms(self.timm.net, cfg)

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        return dict(zip(self._out_features, self.timm(x), strict=True))


def _freeze(net: Any, freeze_at: int) -> None:
    """As in Detectron2, 1 is the stem, 2 ends at stride 4, 3 at stride 8, and so on."""
    if not freeze_at:
        return
    ends = [info["module"] for info in net.feature_info.info if info["reduction"] <= 2**freeze_at]
    end = ends[-1] if ends else next(net.named_children())[0]
    # timm may have flattened "stages.0" to "stages_0", or put the whole under "model".
    inside = re.compile(rf"(model\.)?{end.replace('.', '[._]')}(\.|$)")
    names, modules = zip(*net.named_modules(), strict=True)
    if not (places := [i for i, name in enumerate(names) if inside.match(name)]):
        raise UserError("this model's stages cannot be frozen: set MODEL.BACKBONE.FREEZE_AT 0")
    frozen = set(modules[: places[-1] + 1])
    for name, module in list(net.named_modules()):
        if module in frozen:
            for parameter in module.parameters(recurse=False):
                parameter.requires_grad_(False)
            if isinstance(module, nn.BatchNorm2d):
                net.set_submodule(name, freeze_batch_norm_2d(module))


def _set_norms(net: Any, cfg: CfgNode) -> None:
    norm, model = cfg.MODEL.RESNETS.NORM, cfg.MODEL.TIMM.NAME
    trainable = [name for name, m in net.named_modules() if isinstance(m, nn.BatchNorm2d)]
    if norm in TWO_DOMAIN_NORMS:
        if not trainable:
            raise UserError(f"{model} has no BatchNorm for {norm} to replace: use MODEL.FPN.NORM")
        recipnorm.convert(net, norm, sync=comm.get_world_size() > 1, **norm_options(cfg))
    elif norm in ("FrozenBN", "FrozenStatsBN"):
        freeze_batch_norm_2d(net)
        for layer in map(net.get_submodule, trainable if norm == "FrozenStatsBN" else ()):
            layer.weight, layer.bias = nn.Parameter(layer.weight), nn.Parameter(layer.bias)
    elif norm in ("SyncBN", "nnSyncBN"):
        convert_sync_batchnorm(net)
    elif norm != "BN":
        raise UserError(f"MODEL.RESNETS.NORM {norm} cannot take the place of {model}'s norms")
