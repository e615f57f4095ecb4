"""Instance Selective Whitening (RobustNet; Choi et al. 2021)."""

from collections.abc import Callable
from typing import Any

import torch
from detectron2.utils import comm
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.transforms import ColorJitter

from gnas.modeling.baselines.moments import Moments, to_maps, to_rows
from gnas.modeling.baselines.whitening import EPS

WEIGHT = 0.6
CLUSTERS = 3
MOST_MEASURED_STEPS = 250

_jitter = ColorJitter(0.8, 0.8, 0.8, 0.3)


class InstanceWhitening(nn.Module):
    """InstanceNorm, which in training leaves the covariance [B, C, C] of x̂ for the loss.

    Attributes:
        sensitivity: how much each entry of the covariance has varied with colour, summed.
        mask: the entries that the loss removes.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.sensitivity = nn.Buffer(torch.zeros(channels, channels))
        self.mask = nn.Buffer(torch.zeros(channels, channels, dtype=torch.bool))
        self.covariance: Tensor | None = None

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return F.group_norm(x, self.weight.numel(), self.weight, self.bias, EPS)
        with torch.autocast(x.device.type, enabled=False):
            rows = to_rows(x, self.weight.dtype)
            mean, covariance = Moments.of(rows)
            inv_std = torch.rsqrt(covariance.diagonal(dim1=1, dim2=2)[:, None] + EPS)
            self.covariance = covariance * inv_std * inv_std.mT
            scale = self.weight * inv_std
            return to_maps(torch.addcmul(self.bias - mean * scale, rows, scale), like=x)

    def take_covariance(self) -> Tensor:
        covariance, self.covariance = self.covariance, None
        assert covariance is not None
        return covariance


class SelectiveWhiteningLoss:
    """L = 0.6 · mean |Σ| over the entries of the covariances that colour jitter moves most.

    The first eighth of the steps are a warm-up. The next ones measure each entry's variance
    between an image and its jittered twin. Until that is done the mask is empty and the loss 0.
    """

    def __init__(self, backbone: nn.Module, steps: int) -> None:
        self.backbone = backbone
        self.layers = [m for m in backbone.modules() if isinstance(m, InstanceWhitening)]
        self.measured = range(steps // 8, steps // 8 + min(-(-steps // 16), MOST_MEASURED_STEPS))

    def __call__(self, step: int, twins: Callable[[], Tensor]) -> Tensor:
        """Call after the backbone's forward pass. ``twins`` gives its input again, jittered."""
        covariances = [layer.take_covariance() for layer in self.layers]
        if step in self.measured:
            self._measure(covariances, twins())
        if step == self.measured[-1]:
            for layer in self.layers:
                layer.mask.copy_(sensitive_entries(layer.sensitivity))
        terms = [
            (covariance.abs().mean(0) * layer.mask).sum() / layer.mask.sum().clamp(min=1)
            for covariance, layer in zip(covariances, self.layers, strict=True)
        ]
        return WEIGHT * torch.stack(terms).mean()

    @torch.no_grad()
    def _measure(self, covariances: list[Tensor], twins: Tensor) -> None:
        self.backbone.eval()  # the twins must not reach any running statistics
        for layer in self.layers:
            layer.train()
        self.backbone(twins)
        self.backbone.train()
        for layer, covariance in zip(self.layers, covariances, strict=True):
            variance = F.mse_loss(covariance, layer.take_covariance(), reduction="none").sum(0) / 2
            if comm.get_world_size() > 1:
                torch.distributed.all_reduce(variance)
            layer.sensitivity.add_(variance)


def sensitive_entries(variance: Tensor) -> Tensor:
    """The entries above the diagonal that k-means puts outside the lowest cluster."""
    from sklearn.cluster import KMeans  # slow to load, and needed once

    upper = torch.ones_like(variance, dtype=torch.bool).triu(1)
    values = variance[upper].double().nan_to_num(0, 0).cpu().numpy()[:, None]
    clusters = KMeans(CLUSTERS, n_init=10, random_state=0).fit(values)
    return upper & (variance > values[clusters.labels_ == clusters.labels_[values.argmin()]].max())


def jittered(sample: dict[str, Any]) -> dict[str, Any]:
    return sample | {"image": 255 * _jitter(sample["image"] / 255)}
