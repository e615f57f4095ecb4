"""Box predictors, for ``MODEL.ROI_BOX_HEAD.PREDICTOR``."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec, cross_entropy
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.structures import Instances
from detectron2.utils.registry import Registry
from torch import Tensor

from gnas.modeling.boxes import regression_loss, vote
from gnas.modeling.g_loss import bounded_g_loss, correct_scores, printed_g_loss

BOX_PREDICTOR_REGISTRY = Registry("BOX_PREDICTOR")
BOX_PREDICTOR_REGISTRY.register(FastRCNNOutputLayers)

FORMS = ("bounded", "printed")


@BOX_PREDICTOR_REGISTRY.register()
class GLossPredictor(FastRCNNOutputLayers):
    """Detectron2's predictor, with ``loss_g`` in its losses and its scores corrected for that.

    Args:
        g_weight: λ of Equation 16.
        g_form: "bounded", or "printed" for Equation 7 as it stands.
        objectness_power: scores are multiplied by the RPN's, to this power.
        vote_iou: above 0, the boxes that overlap a detection by more than this vote on its place.
    """

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        g_weight: float = 1.0,
        g_form: str = "bounded",
        objectness_power: float = 0.0,
        vote_iou: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(input_shape, **kwargs)
        if g_form not in FORMS:
            raise ValueError(f"G-loss's form is one of {FORMS}, not {g_form!r}")
        self.g_weight, self.g_form = g_weight, g_form
        self.objectness_power, self.vote_iou = objectness_power, vote_iou

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return super().from_config(cfg, input_shape) | {
            "g_weight": cfg.MODEL.G_LOSS.WEIGHT,
            "g_form": cfg.MODEL.G_LOSS.FORM,
            "objectness_power": cfg.TEST.OBJECTNESS_POWER,
            "vote_iou": cfg.TEST.VOTE_IOU,
        }

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        # In half precision, scores would tie and boxes would snap to a grid.
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x.to(self.cls_score.weight.dtype))

    def losses(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> dict[str, Tensor]:
        """Masks stand in for Detectron2's indexing, so that the host never waits for a GPU."""
        logits, all_deltas = predictions
        classes = torch.cat([p.gt_classes for p in proposals])
        boxes = torch.cat([p.proposal_boxes.tensor for p in proposals])
        truth = torch.cat(
            [(p.gt_boxes if p.has("gt_boxes") else p.proposal_boxes).tensor for p in proposals]
        )
        foreground = (classes >= 0) & (classes < self.num_classes)
        by_class = all_deltas.unflatten(1, (-1, 4))
        column = classes.clamp(0, by_class.shape[1] - 1)
        deltas = by_class.gather(1, column.view(-1, 1, 1).expand(-1, 1, 4)).squeeze(1)

        if self.box_reg_loss_type == "smooth_l1":
            box_loss = regression_loss(
                deltas, boxes, truth, foreground, self.box2box_transform, self.smooth_l1_beta
            ) / max(len(classes), 1)
        else:
            box_loss = self.box_reg_loss(boxes, truth, all_deltas, classes)
        losses = {"loss_cls": cross_entropy(logits, classes), "loss_box_reg": box_loss}
        if self.g_weight and self.g_form == "bounded":
            losses["loss_g"] = self.g_weight * bounded_g_loss(logits, deltas, foreground)
        elif self.g_weight:
            losses["loss_g"] = self.g_weight * printed_g_loss(logits, all_deltas)
        return {name: loss * self.loss_weight.get(name, 1.0) for name, loss in losses.items()}

    def predict_probs(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> tuple[Tensor, ...]:
        logits = predictions[0]
        penalty = self.g_weight / (logits.shape[1] if self.g_form == "bounded" else 1)
        scores = correct_scores(logits.softmax(1), penalty)
        if self.objectness_power:
            objectness = torch.cat([p.objectness_logits for p in proposals]).float().sigmoid()
            scores = scores * objectness[:, None] ** self.objectness_power
        return scores.split([len(p) for p in proposals])

    def inference(
        self, predictions: tuple[Tensor, Tensor], proposals: list[Instances]
    ) -> tuple[list[Instances], list[Tensor]]:
        found, rows = super().inference(predictions, proposals)
        if self.vote_iou:
            boxes = self.predict_boxes(predictions, proposals)
            scores = self.predict_probs(predictions, proposals)
            for image, all_boxes, all_scores in zip(found, boxes, scores, strict=True):
                corner = all_boxes.new_tensor(image.image_size[::-1] * 2)
                by_class = all_boxes.unflatten(1, (-1, 4)).relu().minimum(corner).transpose(0, 1)
                voters = by_class.expand(self.num_classes, -1, -1)[image.pred_classes]
                weights = all_scores.T[image.pred_classes]
                image.pred_boxes.tensor = vote(
                    image.pred_boxes.tensor, voters, weights, self.vote_iou
                )
        return found, rows
