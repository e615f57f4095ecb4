"""IterNorm (Huang et al. 2019) and Switchable Whitening (Pan et al. 2019)."""

import torch
from torch import Tensor, nn

from gnas.modeling.baselines.moments import Affine, Moments, to_maps, to_rows

MOMENTUM = 0.1
EPS = 1e-5


def inverse_root(covariance: Tensor, iterations: int = 5) -> Tensor:
    """Σ^(−½) ≈ P_T / √(tr Σ), where P₀ = I, Pₖ = (3Pₖ₋₁ − Pₖ₋₁³ Σ / tr Σ) / 2."""
    p = torch.eye(int(covariance.shape[-1]), dtype=covariance.dtype, device=covariance.device)
    covariance = covariance + EPS * p
    trace = (covariance * p).sum((-2, -1), keepdim=True)
    normalized = covariance / trace
    for _ in range(iterations):
        p = 1.5 * p - 0.5 * p @ p @ p @ normalized
    return p * trace.rsqrt()


class IterNorm(nn.Module):
    """y = γ Σ^(−½) (x − μ) + β in groups of channels, with the batch's μ and Σ."""

    def __init__(self, channels: int, group: int = 64) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.running_centre = nn.Buffer(torch.zeros(channels // group, group, 1))
        self.running_covariance = nn.Buffer(torch.eye(group).repeat(channels // group, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        groups, group = self.running_centre.shape[:2]
        with torch.autocast(x.device.type, enabled=False):
            rows = to_rows(x, self.weight.dtype)
            own_mean, own_covariance = Moments.of(rows)
            # One wide product is faster than many narrow ones. This picks its diagonal blocks.
            same = torch.eye(groups, dtype=rows.dtype, device=rows.device)[:, None, :, None]
            mean, covariance = self.statistics(
                own_mean.view(-1, groups, group, 1),
                (own_covariance.view(-1, groups, group, groups, group) * same).sum(3),
            )
            blocks = self.weight.view(-1, group, 1) * inverse_root(covariance)
            shift = self.bias.view(-1, group, 1) - blocks @ mean
            matrix = (blocks.unsqueeze(-2) * same).view(-1, groups * group, groups * group)
            # Copied for each image: a broadcast product would miss the fast kernel.
            matrix = matrix.transpose(1, 2).expand_as(own_covariance).contiguous()
            y = Affine.of(rows, matrix, shift.view(-1, 1, groups * group))
        return to_maps(y, like=x)

    def statistics(self, own_mean: Tensor, own_covariance: Tensor) -> tuple[Tensor, Tensor]:
        """The μ and Σ to whiten with, from each image's own: [B, G, g, 1] and [B, G, g, g]."""
        if not self.training:
            return self.running_centre, self.running_covariance
        mean = own_mean.mean(0)
        between = own_mean - mean
        covariance = (own_covariance + between @ between.mT).mean(0)
        self.running_centre.lerp_(mean.detach(), MOMENTUM)
        self.running_covariance.lerp_(covariance.detach(), MOMENTUM)
        return mean, covariance


class SwitchableWhitening(IterNorm):
    """μ and Σ are each a learned softmax mix of the batch's and the image's own."""

    def __init__(self, channels: int, group: int = 16) -> None:
        super().__init__(channels, group)
        self.gate = nn.Parameter(torch.zeros(2, 2))  # (μ, Σ) × (batch, image)

    def statistics(self, own_mean: Tensor, own_covariance: Tensor) -> tuple[Tensor, Tensor]:
        mean, covariance = super().statistics(own_mean, own_covariance)
        w = self.gate.softmax(1)
        return w[0, 0] * mean + w[0, 1] * own_mean, w[1, 0] * covariance + w[1, 1] * own_covariance
