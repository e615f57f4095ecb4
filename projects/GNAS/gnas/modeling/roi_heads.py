"""The ROI heads that join any box head to any box predictor."""

from typing import Any

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_HEADS_REGISTRY, StandardROIHeads
from detectron2.structures import Instances
from torch import Tensor

from gnas.modeling.consistency import consistency_loss
from gnas.modeling.pooler import MatrixROIPooler
from gnas.modeling.predictor import BOX_PREDICTOR_REGISTRY


@ROI_HEADS_REGISTRY.register()
class GNASROIHeads(StandardROIHeads):
    """``StandardROIHeads`` with the predictor that ``MODEL.ROI_BOX_HEAD.PREDICTOR`` names."""

    @classmethod
    def _init_box_head(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        parts = super()._init_box_head(cfg, input_shape)
        head = cfg.MODEL.ROI_BOX_HEAD
        predictor = BOX_PREDICTOR_REGISTRY.get(head.PREDICTOR)
        parts["box_predictor"] = predictor(cfg, parts["box_head"].output_shape)
        parts["box_pooler"] = MatrixROIPooler(
            head.POOLER_RESOLUTION,
            [1 / input_shape[name].stride for name in parts["box_in_features"]],
            head.POOLER_SAMPLING_RATIO,
            head.POOLER_TYPE,
        )
        return parts

    def twin_losses(
        self, features: dict[str, Tensor], proposals: list[Instances], truth: list[Instances]
    ) -> dict[str, Tensor]:
        """The losses of images and then their twins, where each twin gets its image's ROIs."""
        half = len(truth) // 2
        rois = 2 * self.label_and_sample_proposals(proposals[:half], truth[:half])
        levels = [features[name] for name in self.box_in_features]
        pooled = self.box_pooler(levels, [image.proposal_boxes for image in rois])
        predictions = self.box_predictor(self.box_head(pooled))
        losses = self.box_predictor.losses(predictions, rois)
        return losses | {"loss_consistency": consistency_loss(*predictions)}
