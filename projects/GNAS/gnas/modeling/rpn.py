"""Detectron2's RPN, computed only where its results are used.

The loss reads a few hundred sampled anchors of the tens of thousands, and the proposals come from
the best few of each level. So the dense head runs without a graph, the sampled anchors go through
it again as 3×3 patches, and only the best anchors are decoded.
"""

from itertools import zip_longest
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.modeling.proposal_generator.proposal_utils import find_top_rpn_proposals
from detectron2.structures import Boxes, ImageList, Instances
from torch import Tensor
from torch.nn import functional as F

from gnas.modeling.boxes import is_in_ignore_region, regression_loss
from gnas.modeling.pyramid import as_rows, row_numbers
from recipnorm.common.errors import UserError


@PROPOSAL_GENERATOR_REGISTRY.register()
class SparseRPN(RPN):
    """The losses, gradients, proposals and weights are those of ``RPN``."""

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        rpn = cfg.MODEL.RPN
        standard = ("StandardRPNHead", 1, "smooth_l1")
        if standard != (rpn.HEAD_NAME, len(rpn.CONV_DIMS), rpn.BBOX_REG_LOSS_TYPE):
            raise UserError(
                "SparseRPN needs the standard head with one convolution, and smooth_l1: "
                "set MODEL.PROPOSAL_GENERATOR.NAME RPN for others"
            )
        return super().from_config(cfg, input_shape)

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
        ignore_boxes: list[Boxes] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """As ``RPN.forward``. No anchor in an image's ``ignore_boxes`` is sampled as negative."""
        levels = [features[name] for name in self.in_features]
        anchors = self.anchor_generator(levels)
        losses = {}
        if self.training:
            assert gt_instances is not None
            losses = self._sampled_losses(levels, Boxes.cat(anchors), gt_instances, ignore_boxes)
        return self._propose(levels, anchors, images.image_sizes), losses

    @torch.no_grad()
    def _propose(
        self, levels: list[Tensor], anchors: list[Boxes], image_sizes: list[tuple[int, int]]
    ) -> list[Instances]:
        keep = self.pre_nms_topk[self.training]
        boxes, scores = [], []
        for level_anchors, logits, deltas in zip(anchors, *self.rpn_head(levels), strict=True):
            logits = logits.permute(0, 2, 3, 1).flatten(1).float()
            deltas = deltas.permute(0, 2, 3, 1).reshape(len(logits), -1, 4)
            best, index = logits.topk(min(keep, logits.shape[1]))
            deltas = deltas.gather(1, index[..., None].expand(-1, -1, 4))
            decoded = self.box2box_transform.apply_deltas(
                deltas.flatten(0, 1), level_anchors.tensor[index.flatten()]
            )
            boxes.append(decoded.view_as(deltas))
            scores.append(best)
        after_nms = self.post_nms_topk[self.training]
        # Boxes that are not finite are dropped, as at inference: the trainer reports divergence.
        return find_top_rpn_proposals(
            boxes, scores, image_sizes, self.nms_thresh, keep, after_nms, self.min_box_size, False
        )

    def _sampled_losses(
        self,
        levels: list[Tensor],
        anchors: Boxes,
        gt_instances: list[Instances],
        ignore_boxes: list[Boxes] | None,
    ) -> dict[str, Tensor]:
        images = zip_longest(gt_instances, ignore_boxes or ())
        samples = [self.sample_anchors(anchors, *image) for image in images]
        index, labels, truth = (torch.stack(parts) for parts in zip(*samples, strict=True))
        logits, deltas = self._head_at(levels, index)
        labels = labels.flatten()
        losses = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits, (labels == 1).to(logits), (labels >= 0).to(logits), reduction="sum"
            ),
            "loss_rpn_loc": regression_loss(
                deltas,
                anchors.tensor[index.flatten()],
                truth.flatten(0, 1),
                labels == 1,
                self.box2box_transform,
                self.smooth_l1_beta,
            ),
        }
        count = self.batch_size_per_image * len(gt_instances)
        return {name: loss * self.loss_weight.get(name, 1) / count for name, loss in losses.items()}

    @torch.no_grad()
    def sample_anchors(
        self, anchors: Boxes, instances: Instances, ignore_boxes: Boxes | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A sample of fixed size S: anchors [S], labels [S] (1, 0 or −1 for none), boxes [S, 4]."""
        # An empty box overlaps nothing, and gives an image without objects something to match.
        truth = F.pad(instances.gt_boxes.tensor, (0, 0, 0, 1))
        iou = _pairwise_iou(truth, anchors.tensor)
        labels = self._label(iou)
        if ignore_boxes:
            is_ignored = is_in_ignore_region(anchors.tensor, ignore_boxes.tensor)
            labels = labels.masked_fill(is_ignored & (labels == 0), -1)
        if self.anchor_boundary_thresh >= 0:
            inside = anchors.inside_box(instances.image_size, self.anchor_boundary_thresh)
            labels = labels.where(inside, -1)

        # The largest random keys are a uniform sample: positives first, then negatives to fill up.
        size = min(self.batch_size_per_image, len(anchors))
        keys = torch.rand(len(anchors), device=labels.device)
        quota = min(int(self.batch_size_per_image * self.positive_fraction), size)
        drawn, positives = keys.where(labels == 1, -1).topk(quota)
        keys = keys.where(labels == 0, -1).index_add(0, positives, (drawn >= 0) * 3.0)
        keys, index = keys.topk(size)
        return index, labels[index].where(keys >= 0, -1), truth[iou[:, index].argmax(0)]

    def _label(self, iou: Tensor) -> Tensor:
        """[boxes, anchors] → [anchors], as Detectron2's ``Matcher`` labels them."""
        best = iou.amax(0)
        labels = torch.empty_like(best, dtype=torch.int8)
        matcher = self.anchor_matcher
        for label, low in zip(matcher.labels, matcher.thresholds, strict=False):
            labels.masked_fill_(best >= low, label)
        # Each box's best anchors are positive, however small their overlap.
        shortfall = iou - iou.amax(1, keepdim=True).clamp(min=1e-12)
        return labels.masked_fill_(shortfall.amax(0) >= 0, 1)

    def _head_at(self, levels: list[Tensor], index: Tensor) -> tuple[Tensor, Tensor]:
        """The head's logits [BS] and deltas [BS, 4] for the anchors ``index`` [B, S]."""
        head = self.rpn_head
        per_position = head.objectness_logits.out_channels
        windows = [
            F.pad(numbers, (1, 1, 1, 1), value=-1).unfold(1, 3, 1).unfold(2, 3, 1).flatten(1, 2)
            for numbers in row_numbers(levels)
        ]
        position = (index // per_position)[..., None].expand(-1, -1, 9)
        rows = torch.cat(windows, dim=1).flatten(2).gather(1, position).flatten()
        patches = as_rows(levels).index_select(0, rows.clamp(min=0)) * (rows >= 0)[:, None]

        kernel = head.conv.weight.permute(0, 2, 3, 1).flatten(1)
        hidden = F.linear(patches.view(index.numel(), -1), kernel, head.conv.bias).relu()
        anchor = (index % per_position).view(-1, 1, 1)

        def read(conv: torch.nn.Conv2d) -> Tensor:
            outputs = F.linear(hidden, conv.weight.flatten(1), conv.bias).to(conv.weight.dtype)
            outputs = outputs.unflatten(1, (per_position, -1))
            return outputs.gather(1, anchor.expand(-1, 1, outputs.shape[2])).squeeze(1)

        return read(head.objectness_logits).squeeze(1), read(head.anchor_deltas)


def _pairwise_iou(boxes: Tensor, anchors: Tensor) -> Tensor:
    """[G, 4] × [A, 4] → [G, A], one coordinate at a time so that every pass is contiguous."""
    left, top, right, bottom = boxes.T[..., None]
    x1, y1, x2, y2 = anchors.T.contiguous()
    width = torch.minimum(right, x2).sub_(torch.maximum(left, x1)).clamp_(min=0)
    height = torch.minimum(bottom, y2).sub_(torch.maximum(top, y1)).clamp_(min=0)
    overlap = width.mul_(height)
    return overlap.div_(((right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)).sub_(overlap))
