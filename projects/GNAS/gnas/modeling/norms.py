"""Norms by name: Detectron2's, Reciprocal Normalization and its rivals."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2 import layers
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F

import recipnorm
from recipnorm.common.errors import UserError

TWO_DOMAIN_NORMS = [name for name in recipnorm.NORMS if name != "BN"]
DETECTRON2_NORMS = ["BN", "FrozenBN", "GN", "SyncBN", "nnSyncBN", "naiveSyncBN", "naiveSyncBN_N"]
NORMS = [*DETECTRON2_NORMS, "FrozenStatsBN", *TWO_DOMAIN_NORMS]


class FrozenStatsBN(layers.FrozenBatchNorm2d):
    """BatchNorm on its pretrained statistics, whose γ and β still learn: G-NAS's choice."""

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features)
        self.weight: Tensor = nn.Parameter(self.weight)
        self.bias: Tensor = nn.Parameter(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class GroupNorm(nn.GroupNorm):
    """GroupNorm, without the slow backward pass that torch has for channels-last on the CPU."""

    def forward(self, x: Tensor) -> Tensor:
        channels_last = x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)
        if not (x.is_cpu and x.requires_grad and channels_last):
            return super().forward(x)
        return _GroupNorm.apply(x, self.weight, self.bias, self.num_groups, self.eps)


class _GroupNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float
    ) -> Tensor:
        sizes = len(x), len(weight), x.shape[2:].numel()
        y, mean, inv_std = torch.native_group_norm(x, weight, bias, *sizes, groups, eps)
        ctx.save_for_backward(x, weight, mean, inv_std)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """dx = (γ dy − mean(γ dy) − x̂ mean(γ dy x̂)) / σ, with the means over each group."""
        x, weight, mean, inv_std = ctx.saved_tensors
        per_group = len(weight) // mean.shape[1]

        def by_channel(values: Tensor) -> Tensor:
            return values.repeat_interleave(per_group, dim=1)[..., None, None]

        def group_mean(sums: Tensor) -> Tensor:
            means = (sums * weight).unflatten(1, (-1, per_group)).mean(2) / x.shape[2:].numel()
            return by_channel(means * inv_std)

        normalized = (x - by_channel(mean)).mul_(by_channel(inv_std))
        dy = dy.to(normalized.dtype, memory_format=torch.channels_last)
        d_bias, d_weight = dy.sum((2, 3)), (dy * normalized).sum((2, 3))
        dx = normalized.mul_(-group_mean(d_weight)).sub_(group_mean(d_bias))
        dx = dx.addcmul_(dy, weight[:, None, None] * by_channel(inv_std))
        return dx.to(x.dtype), d_weight.sum(0), d_bias.sum(0), None, None


def get_norm(
    norm: str | Callable[[int], nn.Module] | None, out_channels: int, **options: Any
) -> nn.Module | None:
    """As Detectron2's ``get_norm``, with our names too. ``options`` go to a two-domain norm.

    In a job of several processes, a two-domain norm takes its statistics over all of them.
    """
    if norm in TWO_DOMAIN_NORMS:
        return recipnorm.get_norm(norm, out_channels, sync=comm.get_world_size() > 1, **options)
    if norm == "FrozenStatsBN":
        return FrozenStatsBN(out_channels)
    if norm == "GN":
        return GroupNorm(32, out_channels)
    try:
        return layers.get_norm(norm, out_channels)
    except KeyError:
        raise UserError(f"unknown norm {norm!r}: use one of {', '.join(NORMS)}") from None


def norm_options(cfg: CfgNode) -> dict[str, Any]:
    """The arguments of the backbone's norm."""
    ablations = cfg.MODEL.RN.items() if cfg.MODEL.RESNETS.NORM == "RN" else ()
    return {key.lower(): value for key, value in ablations}


class FoldedConv2d(layers.Conv2d):
    """A convolution that takes its frozen norm into its weights, saving a pass over the output."""

    def forward(self, x: Tensor) -> Tensor:
        norm = self.norm
        positions = x.numel() // (self.in_channels * self.stride[0] * self.stride[1])
        if self.weight[0].numel() > positions:  # a pass over the weights would cost more
            return super().forward(x)
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        shift = norm.bias - norm.running_mean * scale
        return self._conv_forward(x, self.weight * scale.view(-1, 1, 1, 1), shift)


def fold_frozen_norms(model: nn.Module) -> None:
    """Make each convolution before a frozen norm a ``FoldedConv2d``. The state is unchanged."""
    for conv in model.modules():
        plain = type(conv) is layers.Conv2d and conv.bias is None and conv.activation is None
        if plain and isinstance(conv.norm, layers.FrozenBatchNorm2d):
            conv.__class__ = FoldedConv2d
