"""Where each baseline puts its layers, and how ImageNet weights carry over to them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from detectron2.layers import Conv2d
from detectron2.modeling import ResNet
from torch import Tensor, nn

from gnas.modeling.baselines.isw import InstanceWhitening
from gnas.modeling.baselines.whitening import IterNorm, SwitchableWhitening
from gnas.modeling.norms import GroupNorm

VARIANTS = ("IBN", "SW", "IterNorm", "ISW")


class IBN(nn.Module):
    """InstanceNorm on half of the channels, and the usual norm on the rest (Pan et al. 2018)."""

    def __init__(self, channels: int, norm: Callable[[int], Any]) -> None:
        super().__init__()
        self.instance = GroupNorm(channels // 2, channels // 2)
        self.batch = norm(channels // 2)

    def forward(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=1)
        first = first.contiguous(memory_format=torch.channels_last)
        return torch.cat([self.instance(first).to(x.dtype), self.batch(second)], dim=1)


def apply_variant(resnet: ResNet, variant: str, norm: Callable[[int], Any]) -> None:
    """``norm`` makes the backbone's usual one."""
    stem = resnet.stem.conv1
    if variant == "IBN":
        for _, block in _early_blocks(resnet):
            block.conv1.norm = IBN(block.conv1.out_channels, norm)
    elif variant == "ISW":
        stem.norm = InstanceWhitening(stem.out_channels)
        for stage in resnet.stages[:2]:
            stage.extend([InstanceWhitening(stage[-1].out_channels), nn.ReLU()])
    else:
        whitening = {"SW": SwitchableWhitening, "IterNorm": IterNorm}[variant]
        convs: list[Conv2d] = [b.conv2 for index, b in _early_blocks(resnet) if index % 2]
        for conv in [stem, *convs]:
            conv.norm = whitening(conv.out_channels)


def _early_blocks(resnet: ResNet) -> Iterator[tuple[int, Any]]:
    """Those of res2 to res4, each with its number in its stage."""
    for stage in resnet.stages[:3]:
        yield from enumerate(stage)


def fit_to_variant(resnet: nn.Module, plain: dict[str, Tensor]) -> dict[str, Tensor]:
    """A plain ResNet's state, in which each new layer has the γ and β of the norm it replaced."""
    state = dict(plain)
    for name, layer in resnet.named_modules():
        if not isinstance(layer, IBN | IterNorm | InstanceWhitening):
            continue
        old = {
            key.removeprefix(f"{name}."): state.pop(key)
            for key in plain
            if key.startswith(f"{name}.")
        }
        affine = {key: old[key] for key in ("weight", "bias") if key in old}
        if isinstance(layer, IBN):
            new = {f"instance.{key}": value.chunk(2)[0] for key, value in affine.items()}
            new |= {f"batch.{key}": value.chunk(2)[1] for key, value in old.items() if value.dim()}
        else:
            new = layer.state_dict() | affine
        state |= {f"{name}.{key}": value for key, value in new.items()}
    return state
