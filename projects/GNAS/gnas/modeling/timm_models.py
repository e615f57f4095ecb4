"""Any of timm's models as a list of feature maps."""

import inspect
from collections.abc import Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

import timm
import torch
from detectron2.config import CfgNode
from torch import Tensor, nn

from recipnorm.common.errors import UserError

# timm's transformers insist on their training size unless they are told otherwise.
_ANY_SIZE = {"dynamic_img_size": True, "strict_img_size": False}


def check_name(name: str) -> None:
    if not timm.is_model(name) or ("." in name and not timm.list_pretrained(name)):
        close = get_close_matches(name, timm.list_pretrained(), n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise UserError(f"MODEL.TIMM.NAME: timm has no model {name!r}{hint}")


class Outline(NamedTuple):
    """What must be known of a model before its features can be asked for."""

    strides: list[int]  # of each map that it can give
    options: dict[str, Any]  # those that let it take any size
    statistics: list[Sequence[float]]  # the mean and deviation of its input


@cache
def outline(name: str) -> Outline:
    check_name(name)
    with torch.random.fork_rng(devices=[]):  # so that the cache changes no seeded weights
        model: Any = timm.create_model(name)
    if not (levels := getattr(model, "feature_info", None)):
        raise UserError(f"MODEL.TIMM.NAME: timm gives no feature maps of {name}")
    accepted = {key for cls in type(model).__mro__ for key in inspect.signature(cls).parameters}
    return Outline(
        [level["reduction"] for level in getattr(levels, "info", levels)],
        {key: value for key, value in _ANY_SIZE.items() if key in accepted},
        [model.pretrained_cfg[key] for key in ("mean", "std")],
    )


def is_flat(name: str) -> bool:
    """Whether all of the model's feature maps have one stride, as a ViT's do."""
    return len(set(outline(name).strides)) == 1


class TimmFeatures(nn.Module):
    """The detector's normalised images [B, 3, H, W] → a list of [B, C, H / stride, W / stride].

    A flat model gives its tokens half, three quarters and all of the way up. Another gives its
    last map at each of ``strides``.
    """

    net: Any

    def __init__(self, cfg: CfgNode, strides: Sequence[int] = ()) -> None:
        super().__init__()
        self.name = cfg.MODEL.TIMM.NAME
        levels, any_size, statistics = outline(self.name)
        if strides:
            last = {stride: index for index, stride in enumerate(levels)}
            if missing := set(strides) - last.keys():
                raise UserError(f"MODEL.TIMM.NAME: {self.name} has no map of stride {min(missing)}")
            indices = [last[stride] for stride in strides]
        else:
            indices = sorted({-(-len(levels) * quarters // 4) - 1 for quarters in (2, 3, 4)})
        self._options: dict[str, Any] = any_size | {"features_only": True, "out_indices": indices}
        self.net = timm.create_model(self.name, **self._options)
        self.channels: list[int] = self.net.feature_info.channels()
        self.strides: list[int] = self.net.feature_info.reduction()

        self.is_bgr = cfg.INPUT.FORMAT == "BGR"
        ours = torch.tensor([cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD]) / 255
        mean, std = (ours.flip(1) if self.is_bgr else ours)[..., None, None]
        own_mean, own_std = torch.tensor(statistics)[..., None, None]
        self.scale = nn.Buffer(std / own_std, persistent=False)
        self.shift = nn.Buffer((mean - own_mean) / own_std, persistent=False)
        self._check_any_size()

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = self.net((x.flip(1) if self.is_bgr else x) * self.scale + self.shift)
        if getattr(self.net, "output_fmt", None) == "NHWC":
            return [level.permute(0, 3, 1, 2) for level in maps]
        return maps

    def pretrained_state(self, stored: dict[str, Tensor], origin: str) -> dict[str, Tensor]:
        """The state of ``net`` for the weights of timm's whole model."""
        overlay = {"state_dict": stored}
        try:
            # With features_only, timm passes over missing weights. The whole model does not.
            with torch.random.fork_rng(devices=[]):
                timm.create_model(self.name, True, None, overlay)
            net = timm.create_model(self.name, True, None, overlay, **self._options)
        except (RuntimeError, KeyError, AssertionError):
            raise UserError(f"{origin} does not hold the weights of {self.name}") from None
        return net.state_dict()

    @torch.no_grad()
    def _check_any_size(self) -> None:
        side = max(self.strides)
        try:
            self.eval()(torch.zeros(1, 3, 3 * side, 5 * side))
        except (RuntimeError, AssertionError):
            raise UserError(f"MODEL.TIMM.NAME: {self.name} takes images of one size only") from None
        self.train()
