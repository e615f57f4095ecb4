"""A feature pyramid as one table with a row for each position, to read scattered places from."""

from collections.abc import Sequence

import torch
from torch import Tensor


def as_rows(features: Sequence[Tensor]) -> Tensor:
    """Levels of [B, C, H, W] → [Σ BHW, C], by level, image, row and column."""
    return torch.cat([level.permute(0, 2, 3, 1).flatten(0, 2) for level in features])


def row_numbers(features: Sequence[Tensor]) -> list[Tensor]:
    """For each level, [B, H, W]: the row of ``as_rows`` that holds each position."""
    shapes = [level[:, 0].shape for level in features]
    sizes = [shape.numel() for shape in shapes]
    numbers = torch.arange(sum(sizes), device=features[0].device).split(sizes)
    return [part.view(shape) for part, shape in zip(numbers, shapes, strict=True)]
