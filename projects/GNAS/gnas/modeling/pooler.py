"""ROIAlign on channels-last features, in float32 whatever precision they come in."""

from collections.abc import Sequence

import torch
from detectron2.modeling.poolers import (
    ROIPooler,
    assign_boxes_to_levels,
    convert_boxes_to_pooler_format,
)
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from gnas.modeling.pyramid import as_rows


class MatrixROIPooler(ROIPooler):
    """``ROIPooler``, which on the CPU is one sparse product over the whole pyramid.

    Each bin is a weighted sum of a few rows of features. torchvision's CPU kernel finds the weights
    again for every channel, on one thread.
    """

    def __init__(
        self, output_size: int, scales: Sequence[float], sampling_ratio: int, pooler_type: str
    ) -> None:
        super().__init__(output_size, scales, sampling_ratio, pooler_type)
        self.sampling_ratio, self.pooler_type = sampling_ratio, pooler_type

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        # Detectron2 casts the boxes to the features' type, and bfloat16 moves them by pixels.
        dtype = torch.promote_types(x[0].dtype, torch.float32)
        with torch.autocast(x[0].device.type, enabled=False):
            if not x[0].is_cpu or self.pooler_type != "ROIAlignV2":
                return super().forward([level.to(dtype) for level in x], box_lists)
            rows, starts, weights = self._taps(x, box_lists)
            bins = F.embedding_bag(
                rows, as_rows(x).to(dtype), starts, mode="sum", per_sample_weights=weights.to(dtype)
            )
        return bins.view(-1, *self.output_size, x[0].shape[1]).permute(0, 3, 1, 2)

    def _taps(self, x: list[Tensor], box_lists: list[Boxes]) -> tuple[Tensor, Tensor, Tensor]:
        """The rows that all bins read, where each bin's rows start, and the rows' weights."""
        side = self.output_size[0]
        image, boxes = convert_boxes_to_pooler_format(box_lists).split([1, 4], dim=1)
        level = assign_boxes_to_levels(
            box_lists, self.min_level, self.max_level, self.canonical_box_size, self.canonical_level
        )
        # From here on, a leading axis of 2 is (y, x).
        extents = torch.tensor([features.shape[2:] for features in x]).T
        areas = extents.prod(0)
        first_row = (areas.cumsum(0) - areas)[level] * len(x[0]) + image[:, 0].long() * areas[level]
        start, end = (boxes.T * 0.5 ** (level + self.min_level) - 0.5)[[1, 0, 3, 2]].chunk(2)
        bin_size = (end - start) / side
        grid = bin_size.ceil().clamp(min=1).long()  # of the samples in a bin
        if self.sampling_ratio > 0:
            grid.fill_(self.sampling_ratio)

        # One entry for each sample, by ROI and then by bin.
        samples = grid.prod(0).repeat_interleave(side * side)
        first_sample = samples.cumsum(0) - samples
        bin_ = torch.repeat_interleave(samples)
        roi = bin_ // (side * side)
        grid, extents = grid[:, roi], extents[:, level[roi]]
        within = _unravel(torch.arange(len(bin_)) - first_sample[bin_], grid[1])
        position = _unravel(bin_ - roi * side * side, side) + (within + 0.5) / grid
        position = start[:, roi] + position * bin_size[:, roi]

        # Bilinear interpolation. A sample more than a pixel outside counts as 0.
        inside = (position >= -1) & (position <= extents)
        position = torch.minimum(position.clamp(min=0), extents - 1)
        low = position.long()
        y, x_ = torch.stack([low, torch.minimum(low + 1, extents - 1)], dim=1)
        fraction = position - low
        weight_y, weight_x = torch.stack([1 - fraction, fraction], dim=1) * (inside / grid)[:, None]
        rows = (first_row[roi] + y * extents[1])[:, None] + x_
        weights = weight_y[:, None] * weight_x
        return rows.permute(2, 0, 1).flatten(), 4 * first_sample, weights.permute(2, 0, 1).flatten()


def _unravel(index: Tensor, width: Tensor | int) -> Tensor:
    row = index // width
    return torch.stack([row, index - row * width])
