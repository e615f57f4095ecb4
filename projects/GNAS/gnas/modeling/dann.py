"""The image-level domain-adversarial loss (Ganin et al. 2016)."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from recipnorm.reversal import ramp, reverse


class ImageLevelDANN(nn.Module):
    """L = mean BCE(D(reverse(f)), domain), where a feature map's D classifies each position.

    D always learns at full rate. Its gradient returns to the features reversed, at the strength
    weight · (2 / (1 + e^(−10 progress)) − 1).

    Args:
        channels: of each feature map, by name.
        steps: the number of calls in which progress goes from 0 to 1.
    """

    progress: Tensor

    def __init__(self, channels: Mapping[str, int], weight: float, steps: int) -> None:
        super().__init__()
        self.strength, self.steps = weight, steps
        self.discriminators = nn.ModuleDict(
            {
                name: nn.Sequential(nn.Conv2d(width, 256, 1), nn.ReLU(), nn.Conv2d(256, 1, 1))
                for name, width in channels.items()
            }
        )
        self.register_buffer("progress", torch.zeros(()))

    def forward(self, features: dict[str, Tensor]) -> Tensor:
        """The first half of each map's batch is the source."""
        strength = self.strength * ramp(self.progress)
        self.progress += 1 / self.steps
        losses = []
        for name, discriminator in self.discriminators.items():
            source, target = discriminator(reverse(features[name], strength)).float().chunk(2)
            losses += [F.softplus(-source).mean(), F.softplus(target).mean()]
        return torch.stack(losses).mean()
