"""The detector as one graph of tensors, from pixels to boxes, for tracing into ONNX.

The networks, anchors, box decoding and scores are the model's own modules. Only the steps between
them are written again here, because Detectron2's decide in Python what a trace would freeze.
"""

from typing import Any

import torch
from detectron2.modeling import GeneralizedRCNN, StandardROIHeads
from detectron2.modeling.poolers import assign_boxes_to_levels
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, Instances
from torch import Tensor, nn
from torch.nn import functional as F
from torch.onnx.operators import shape_as_tensor
from torchvision.ops import nms

from gnas.deploy.detector import Detector
from gnas.deploy.resizing import Resize
from gnas.modeling.boxes import vote
from recipnorm.common.errors import UserError


class DetectorGraph(nn.Module):
    """[H, W, 3] uint8 RGB → boxes [N, 4] in that image's pixels, scores [N] and classes [N]."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        model: Any = detector.model
        if not (
            isinstance(model, GeneralizedRCNN)
            and isinstance(model.proposal_generator, RPN)
            and getattr(type(model.roi_heads), "_forward_box", None)
            is StandardROIHeads._forward_box
        ):
            raise UserError(
                "only a Faster R-CNN with an RPN and standard ROI heads can be exported"
            )
        settings = detector.cfg.INPUT
        self.model, self.is_bgr = model, settings.FORMAT == "BGR"
        self.resize = Resize(settings.MIN_SIZE_TEST, settings.MAX_SIZE_TEST)
        threshold = model.roi_heads.box_predictor.test_score_thresh
        self.register_buffer("threshold", torch.tensor([threshold]))

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        """The backbone's feature maps follow the three outputs, for the check of the export."""
        pixels = self.resize(image)
        original, size = shape_as_tensor(image)[:2], shape_as_tensor(pixels)[1:]
        features = self.model.backbone(self._normalized(pixels, size))
        boxes, scores = self._classify(features, *self._propose(features, size))
        boxes, scores, classes = self._select(_clip(boxes, size), scores)
        boxes = _clip(boxes * (_corner(original) / _corner(size)), original)
        kept = _larger_than(boxes, 0)
        return boxes[kept], scores[kept], classes[kept], *features.values()

    def _normalized(self, pixels: Tensor, size: Tensor) -> Tensor:
        """[3, H, W] → [1, 3, H', W'], padded as the backbone needs."""
        pixels = pixels[[2, 1, 0]] if self.is_bgr else pixels
        pixels = (pixels[None] - self.model.pixel_mean) / self.model.pixel_std
        stride = max(1, self.model.backbone.size_divisibility)
        extra: Any = (stride - size % stride) % stride
        # The reshape tells a runtime the number of channels again, which its fast kernels need.
        padded = F.pad(pixels, (0, extra[1], 0, extra[0]))
        return padded.reshape(1, 3, *(size + extra).unbind())

    def _propose(self, features: dict[str, Tensor], size: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [R, 4] and logits [R], as ``find_top_rpn_proposals`` chooses them."""
        rpn = self.model.proposal_generator
        levels = [features[name] for name in rpn.in_features]
        before, after = rpn.pre_nms_topk[False], rpn.post_nms_topk[False]
        all_boxes, all_scores = [], []
        outputs = zip(rpn.anchor_generator(levels), *rpn.rpn_head(levels), strict=True)
        for anchors, logits, deltas in outputs:
            scores, index = _top(logits.permute(0, 2, 3, 1).reshape(-1), before)
            deltas = deltas.permute(0, 2, 3, 1).reshape(-1, 4)[index]
            boxes = _clip(rpn.box2box_transform.apply_deltas(deltas, anchors.tensor[index]), size)
            large = _larger_than(boxes, rpn.min_box_size)
            boxes, scores = boxes[large], scores[large]
            lowest = torch.tensor([-torch.inf])
            kept = _NMS.apply(boxes[None], scores[None, None], after, rpn.nms_thresh, lowest)[:, 2]
            all_boxes.append(boxes[kept])
            all_scores.append(scores[kept])
        logits, best = _top(torch.cat(all_scores), after)
        return torch.cat(all_boxes)[best], logits

    def _classify(
        self, features: dict[str, Tensor], proposals: Tensor, logits: Tensor
    ) -> tuple[Tensor, Tensor]:
        """[R, 4] → boxes [K, R', 4] and scores [K, R'] for each class.

        The head always gets R' ROIs, the most that there can be, so its shapes are constants and
        an image with no proposal is no special case. Those that fill it up score 0.
        """
        heads = self.model.roi_heads
        pooler, count = heads.box_pooler, self.model.proposal_generator.post_nms_topk[False]
        rule = pooler.min_level, pooler.max_level, pooler.canonical_box_size, pooler.canonical_level
        level = assign_boxes_to_levels([Boxes(proposals)], *rule)
        # The boxes are put in the order of their levels, so that no features need be moved.
        members = [(level == i).nonzero()[:, 0] for i in range(len(pooler.level_poolers))]
        by_level = [proposals[rows] for rows in members]
        pooled = [
            align(features[name], F.pad(boxes, (1, 0)))
            for align, name, boxes in zip(
                pooler.level_poolers, heads.box_in_features, by_level, strict=True
            )
        ]
        found = shape_as_tensor(proposals)[0]

        def filled(parts: list[Tensor]) -> Tensor:
            shape = [int(side) for side in parts[0].shape[1:]]
            return torch.cat([*parts, torch.zeros(count - found, *shape)]).reshape(count, *shape)

        predictions = heads.box_predictor(heads.box_head(filled(pooled)))
        rois = [Instances((0, 0), proposal_boxes=Boxes(filled(by_level)))]
        rois[0].objectness_logits = filled([logits[rows] for rows in members])
        [boxes] = heads.box_predictor.predict_boxes(predictions, rois)
        [scores] = heads.box_predictor.predict_probs(predictions, rois)
        scores = scores[:, :-1].T * (torch.arange(count) < found)
        return boxes.reshape(count, -1, 4).transpose(0, 1).expand(len(scores), count, 4), scores

    def _select(self, boxes: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As ``fast_rcnn_inference``: NMS within each class, then the best of all classes."""
        predictor = self.model.roi_heads.box_predictor
        most = predictor.test_topk_per_image if predictor.test_topk_per_image >= 0 else 2**31
        kept = _NMS.apply(boxes, scores[:, None], most, predictor.test_nms_thresh, self.threshold)
        classes = kept[:, 0]
        rows = classes * scores.shape[1] + kept[:, 2]
        best, order = _top(scores.reshape(-1)[rows], most)
        found, classes = boxes.reshape(-1, 4)[rows[order]], classes[order]
        if overlap := getattr(predictor, "vote_iou", 0):
            found = vote(found, boxes[classes], scores[classes], overlap)
        return found, best, classes


class _NMS(torch.autograd.Function):
    """ONNX's NonMaxSuppression, which unlike torchvision's stops once it has enough boxes.

    Boxes [B, R, 4] and scores [B, 1, R] give rows of (batch, 0, box).
    """

    @staticmethod
    def forward(
        ctx: Any, boxes: Tensor, scores: Tensor, most: int, overlap: float, lowest: Tensor
    ) -> Tensor:
        rows = []
        for batch, (b, [s]) in enumerate(zip(boxes, scores, strict=True)):
            kept = nms(b, s, overlap)
            rows += [[batch, 0, index] for index in kept[s[kept] > lowest][:most].tolist()]
        return torch.tensor(rows, dtype=torch.long).reshape(-1, 3)

    @staticmethod
    def symbolic(g: Any, boxes: Any, scores: Any, most: int, overlap: float, lowest: Any) -> Any:
        limits = [g.op("Constant", value_t=torch.tensor([value])) for value in (most, overlap)]
        return g.op("NonMaxSuppression", boxes, scores, *limits, lowest)


def _top(scores: Tensor, most: int) -> tuple[Tensor, Tensor]:
    count: Any = shape_as_tensor(scores)[0].clamp(max=most)
    return scores.topk(count, dim=0)


def _corner(size: Tensor) -> Tensor:
    """(height, width) → the bounds of (x1, y1, x2, y2)."""
    return size[[1, 0, 1, 0]].float()


def _clip(boxes: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(boxes.relu(), _corner(size))


def _larger_than(boxes: Tensor, side: float) -> Tensor:
    """The indices of the boxes with both sides above ``side``."""
    sides = boxes[:, 2:] - boxes[:, :2]
    return ((sides[:, 0] > side) & (sides[:, 1] > side)).nonzero()[:, 0]
