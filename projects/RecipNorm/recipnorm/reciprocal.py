"""Reciprocal Normalization (Huang et al. 2021, arXiv 2112.10474)."""

from typing import Any

import torch
from torch import Tensor, nn

from .base import TwoDomainNorm
from .compensation import CORRELATIONS, compensate, default_group_size


class RecipNorm(TwoDomainNorm):
    """Each domain is normalized with its own statistics, drawn towards the other domain's.

    For z the mean and, separately, the variance of the target (the source is symmetric)::

        z_cc = softmax_j(−(z_t[i] − z_s[j])²) · z_s      reciprocal compensation
        z̃_t  = g ⊙ z_t + (1 − g) ⊙ z_cc                  reciprocal aggregation
        y    = γ (x − μ̃_t) / √(ṽ_t + ε) + β

    `gate` is g, of shape (2, 2, C): (mean, variance) by (source, target) by channel. It starts at
    1, where the layer is per-domain BatchNorm.

    Args:
        fixed_gate: a constant in [0, 1] in place of the learned gates.
        compensation: if False, z_cc is the same channel of the other domain.
        distance: "l2", "l1" or "cosine".
        group_size: neighbouring channels that share a row of the softmax. The default groups from
            1024 channels up, as the authors' code does; 1 gives the paper's full C×C.

    The other arguments are `TwoDomainNorm`'s.
    """

    def __init__(
        self,
        num_features: int,
        *args: Any,
        fixed_gate: float | None = None,
        compensation: bool = True,
        distance: str = "l2",
        group_size: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, *args, **kwargs)
        if fixed_gate is not None and not 0 <= fixed_gate <= 1:
            raise ValueError(f"fixed_gate must lie in [0, 1], not {fixed_gate}")
        if distance not in CORRELATIONS:
            raise ValueError(f"distance must be one of {', '.join(CORRELATIONS)}, not {distance!r}")
        if group_size is not None and (group_size < 1 or num_features % group_size):
            raise ValueError(f"{num_features} channels do not divide into groups of {group_size}")
        self.fixed_gate, self.compensation, self.distance = fixed_gate, compensation, distance
        self.group_size = group_size or default_group_size(num_features)
        if fixed_gate is None:
            self.gate = nn.Parameter(self.weight.new_ones(2, 2, num_features))

    def mix(self, stats: Tensor) -> Tensor:
        if self.fixed_gate == 1:
            return stats
        if self.compensation:
            borrowed = compensate(stats, self.distance, self.group_size)
        else:
            borrowed = stats.flip(1)
        if self.fixed_gate is None:
            return torch.lerp(borrowed, stats, self.gate.to(stats.dtype))
        return torch.lerp(borrowed, stats, self.fixed_gate)

    def extra_repr(self) -> str:
        options = "fixed_gate", "compensation", "distance", "group_size"
        return ", ".join([super().extra_repr(), *(f"{k}={getattr(self, k)}" for k in options)])


class RecipNorm1d(RecipNorm):
    """`RecipNorm` for (N, C) or (N, C, L)."""

    dims = 1


class RecipNorm2d(RecipNorm):
    """`RecipNorm` for (N, C, H, W)."""

    dims = 2


class RecipNorm3d(RecipNorm):
    """`RecipNorm` for (N, C, D, H, W)."""

    dims = 3
