"""The layers that the Reciprocal Normalization paper compares itself with."""

from typing import Any

import torch
from torch import Tensor, nn

from .base import TwoDomainNorm
from .functional import pool


class PooledBN(TwoDomainNorm):
    """BatchNorm over both domains at once. Unlike `nn.SyncBatchNorm`, it syncs on CPUs too."""

    def _sizes(self, x: Tensor) -> tuple[int, ...]:
        return (x.shape[0],)


class DomainBN(TwoDomainNorm):
    """Each domain has its own statistics, and both share γ and β."""


class AutoDIAL(TwoDomainNorm):
    """Each domain is normalized as a mixture of both, in a learned proportion a ∈ [0.5, 1].

    For the source (the target swaps roles), with a = `gate`::

        μ̃ = a μ_s + (1 − a) μ_t
        ṽ = a v_s + (1 − a) v_t + a (1 − a) (μ_s − μ_t)²
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gate = nn.Parameter(self.weight.new_ones(1))

    def mix(self, stats: Tensor) -> Tensor:
        share = torch.cat([self.gate, 1 - self.gate]).view(2, 1, 1)
        return pool(torch.stack([stats, stats.flip(1)], 1), share)


class DSBN(TwoDomainNorm):
    """Domain-specific BatchNorm: each domain has its own statistics, γ and β."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.affine:
            self.source_weight = nn.Parameter(torch.ones_like(self.weight))
            self.source_bias = nn.Parameter(torch.zeros_like(self.bias))

    def affine_for(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        if not self.affine:
            return self.weight, self.bias
        weight = torch.stack([self.source_weight, self.weight])
        return weight, torch.stack([self.source_bias, self.bias])


class TransNorm(TwoDomainNorm):
    """Per-domain BatchNorm z, with more weight on the channels in which the domains agree::

        d = |μ_s / √(v_s + ε) − μ_t / √(v_t + ε)|
        α = C (1 + d)⁻¹ / Σ_k (1 + d_k)⁻¹            not differentiated
        y = (1 + α) z

    Where the domains agree everywhere, as they do after loading a BatchNorm, 1 + α is 2. So that
    the output stays what it was, a BatchNorm's γ and β are halved as they are loaded, and without
    `affine` γ is a constant ½.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.affine:
            self.weight.fill_(0.5)

    def affine_for(self, stats: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = stats.detach().unbind()
        source, target = (mean * torch.rsqrt(var + self.eps)).unbind()
        closeness = 1 / (1 + (source - target).abs())
        gain = 1 + closeness / closeness.mean()
        return gain * self.weight, gain * self.bias

    def inference_affine(self) -> tuple[Tensor, Tensor]:
        means = self.source_running_mean, self.running_mean
        variances = self.source_running_var, self.running_var
        return self.affine_for(torch.stack(means + variances).view(2, 2, -1))

    def _from_batchnorm(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        halved = {name: state[name] / 2 for name in ("weight", "bias") if name in state}
        return super()._from_batchnorm(state | halved)
