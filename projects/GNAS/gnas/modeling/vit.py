"""A pretrained ViT for what is in the image, with a ResNet's first stages for exactly where."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone, ResNet
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils import parametrize

from gnas.modeling.attention import AttentionByHead
from gnas.modeling.norms import get_norm
from gnas.modeling.timm_models import TimmFeatures

WIDTH = 256  # of res4 and res5
FINE_WIDTH = 128  # of res3

Encoder = Callable[[Tensor], Tensor]


class LowRank(nn.Module):
    """W ↦ W + BA (LoRA; Hu et al. 2022). B starts at 0, so training starts at the pretrained W."""

    def __init__(self, linear: nn.Linear, rank: int) -> None:
        super().__init__()
        self.a = nn.Parameter(torch.randn(rank, linear.in_features) * linear.in_features**-0.5)
        self.b = nn.Parameter(torch.zeros(linear.out_features, rank))

    def forward(self, weight: Tensor) -> Tensor:
        with torch.autocast(weight.device.type, enabled=False):
            return torch.addmm(weight, self.b, self.a)


class ViTPyramid(Backbone):
    """res2 is the ResNet's. res3 joins the ResNet's to the tokens, and res4 and res5 are tokens.

    Attributes:
        cache: if set, ``cache(encode, images)`` stands in for ``encode(images)``.
    """

    def __init__(self, cfg: CfgNode, resnet: ResNet) -> None:
        super().__init__()
        self.resnet, self.timm = resnet, TimmFeatures(cfg).requires_grad_(False)
        self.stride, self.rank = cfg.MODEL.TIMM.STRIDE, cfg.MODEL.TIMM.LORA_RANK
        self.cache: Callable[[Encoder, Tensor], Tensor] | None = None
        for linear in list(self.timm.modules()) if self.rank else ():
            if isinstance(linear, nn.Linear):
                parametrize.register_parametrization(linear, "weight", LowRank(linear, self.rank))

        branch = resnet.output_shape()
        self.dropout = nn.Dropout2d(cfg.MODEL.TIMM.DROPOUT)
        self.project = _block(sum(self.timm.channels), WIDTH, 1)
        # A token also knows where things are inside its patch: it gives 2×2 positions.
        self.spread = nn.Conv2d(WIDTH, 4 * FINE_WIDTH, 1)
        self.lateral = nn.Conv2d(branch["res3"].channels, FINE_WIDTH, 1)
        self.norms = nn.ModuleList(get_norm("GN", FINE_WIDTH) for _ in range(2))  # type: ignore[misc]
        self.join = _block(FINE_WIDTH, FINE_WIDTH, 3)

        self._out_features = list(cfg.MODEL.RESNETS.OUT_FEATURES)
        self._out_feature_strides = {f"res{stage}": 2**stage for stage in range(2, 6)}
        widths = branch["res2"].channels, FINE_WIDTH, WIDTH, WIDTH
        self._out_feature_channels = dict(zip(self._out_feature_strides, widths, strict=True))

    def pretrained_parameters(self) -> Iterator[nn.Parameter]:
        yield from self.resnet.parameters()
        yield from self.timm.parameters()

    def train(self, mode: bool = True) -> "ViTPyramid":
        super().train(mode)
        self.timm.eval()
        return self

    def encode(self, images: Tensor) -> Tensor:
        """[B, 3, H, W] → three blocks' tokens, each normalised: [B, H/stride, W/stride, 3C]."""
        patch = self.timm.strides[0]
        size = [(side + self.stride - 1) // self.stride * patch for side in images.shape[2:]]
        with AttentionByHead():
            blocks = self.timm(F.interpolate(images, size, mode="bilinear"))
        tokens = zip(blocks, self.timm.channels, strict=True)
        joined = torch.cat([F.layer_norm(x.movedim(1, 3), [width]) for x, width in tokens], dim=3)
        # The next convolution would cast them anyway, and a cache holds half as much.
        device = images.device.type
        half = torch.is_autocast_enabled(device)
        return joined.to(torch.get_autocast_dtype(device)) if half else joined

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        maps = self.resnet(x)
        tokens = self.cache(self.encode, x) if self.cache else self.encode(x)
        coarse = self.project(self.dropout(tokens.movedim(3, 1)))
        fine = self._resized(F.pixel_shuffle(self.spread(coarse), 2), maps["res3"].shape[2:])
        mixed = self.norms[0](fine) + self.norms[1](self.lateral(maps["res3"]))
        maps["res3"] = mixed + self.join(F.gelu(mixed))
        maps["res4"] = self._resized(coarse, [side // 16 for side in x.shape[2:]])
        maps["res5"] = F.max_pool2d(maps["res4"], 2)
        return {name: maps[name] for name in self._out_features}

    def _resized(self, x: Tensor, size: Any) -> Tensor:
        return x if self.stride == 16 else F.interpolate(x, size, mode="bilinear")


def _block(in_channels: int, out_channels: int, kernel: int) -> Conv2d:
    options = {"bias": False, "norm": get_norm("GN", out_channels), "activation": F.gelu}
    return Conv2d(in_channels, out_channels, kernel, padding=kernel // 2, **options)
