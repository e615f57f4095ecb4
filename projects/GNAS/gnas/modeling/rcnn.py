"""Faster R-CNN on channels-last images, from one domain or two."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.modeling import META_ARCH_REGISTRY, GeneralizedRCNN
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from detectron2.utils.events import get_event_storage

from gnas.modeling.backbone import below_fpn
from gnas.modeling.baselines.isw import SelectiveWhiteningLoss, jittered
from gnas.modeling.boxes import is_in_ignore_region
from gnas.modeling.dann import ImageLevelDANN
from gnas.modeling.norms import TWO_DOMAIN_NORMS
from gnas.modeling.rpn import SparseRPN
from recipnorm.common.errors import UserError


def has_second_domain(cfg: CfgNode) -> bool:
    """Whether each source image of a training batch has a partner from another domain."""
    norms = {cfg.MODEL.RESNETS.NORM, cfg.MODEL.FPN.NORM}
    needed = norms.intersection(TWO_DOMAIN_NORMS) or cfg.MODEL.DANN.WEIGHT
    needed = needed or cfg.MODEL.CONSISTENCY.WEIGHT
    return bool(needed or cfg.DATASETS.UNLABELLED or cfg.INPUT.CORRUPTED_VIEW)


@META_ARCH_REGISTRY.register()
class TwoDomainRCNN(GeneralizedRCNN):
    """``GeneralizedRCNN``, whose training batch may end in images without "instances".

    With two domains, the source images come first and as many of the second domain follow. All
    go through the backbone together, and those with "instances" go on through the heads.
    An image's "ignore_boxes", if it has them, are trained neither as objects nor as background.

    Args:
        consistency: the weight of the loss that ties each image to its twin in the second half.
    """

    @configurable
    def __init__(
        self,
        *,
        dann: ImageLevelDANN | None = None,
        isw: SelectiveWhiteningLoss | None = None,
        consistency: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.dann, self.isw, self.consistency = dann, isw, consistency
        self.backbone.to(memory_format=torch.channels_last)
        self.proposal_generator.to(memory_format=torch.channels_last)

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        parts = super().from_config(cfg)
        if (dann := cfg.MODEL.DANN).WEIGHT:
            shapes = below_fpn(parts["backbone"]).output_shape()
            if not dann.IN_FEATURES or set(dann.IN_FEATURES) - set(shapes):
                raise UserError(f"MODEL.DANN.IN_FEATURES must be among {', '.join(shapes)}")
            channels = {name: shapes[name].channels for name in dann.IN_FEATURES}
            parts["dann"] = ImageLevelDANN(channels, dann.WEIGHT, cfg.SOLVER.MAX_ITER)
        if cfg.MODEL.RESNETS.VARIANT == "ISW":
            body = below_fpn(parts["backbone"])
            parts["isw"] = SelectiveWhiteningLoss(
                getattr(body, "resnet", body), cfg.SOLVER.MAX_ITER
            )
        return parts | {"consistency": cfg.MODEL.CONSISTENCY.WEIGHT}

    def preprocess_image(self, batched_inputs: list[dict[str, Any]]) -> ImageList:
        images = super().preprocess_image(batched_inputs)
        tensor = images.tensor.contiguous(memory_format=torch.channels_last)
        return ImageList(tensor, images.image_sizes)

    def forward(self, batched_inputs: list[dict[str, Any]]) -> Any:
        if not self.training:
            return self.inference(batched_inputs)
        images = self.preprocess_image(batched_inputs)
        # DANN reads the stages below the FPN: after its GroupNorm, no position shows its domain.
        stages: dict[str, torch.Tensor] = {}
        with below_fpn(self.backbone).register_forward_hook(lambda *call: stages.update(call[-1])):
            features = self.backbone(images.tensor)
        losses = {"loss_dann": self.dann(stages)} if self.dann else {}
        if self.isw:
            losses["loss_isw"] = self.isw(
                get_event_storage().iter,
                lambda: self.preprocess_image([*map(jittered, batched_inputs)]).tensor,
            )

        truth = [x["instances"].to(self.device) for x in batched_inputs if "instances" in x]
        if (labelled := len(truth)) < len(batched_inputs):
            images = ImageList(images.tensor[:labelled], images.image_sizes[:labelled])
            features = {name: level[:labelled] for name, level in features.items()}
        no_boxes = Boxes(torch.empty(0, 4))
        ignore_boxes = [x.get("ignore_boxes", no_boxes) for x in batched_inputs[:labelled]]
        ignore_boxes = [boxes.to(self.device) if boxes else boxes for boxes in ignore_boxes]
        rpn = self.proposal_generator
        options = {"ignore_boxes": ignore_boxes} if isinstance(rpn, SparseRPN) else {}
        proposals, proposal_losses = rpn(images, features, truth, **options)
        proposals = [*map(self._drop_ignored_proposals, proposals, truth, ignore_boxes)]
        if self.consistency:
            detector_losses = self.roi_heads.twin_losses(features, proposals, truth)
            detector_losses["loss_consistency"] *= self.consistency
        else:
            _, detector_losses = self.roi_heads(images, features, proposals, truth)
        return detector_losses | proposal_losses | losses

    def _drop_ignored_proposals(
        self, proposals: Instances, gt_instances: Instances, ignore_boxes: Boxes
    ) -> Instances:
        """Without the proposals in ``ignore_boxes`` that the ROI heads would label background."""
        if not ignore_boxes:
            return proposals
        boxes = proposals.proposal_boxes
        _, labels = self.roi_heads.proposal_matcher(pairwise_iou(gt_instances.gt_boxes, boxes))
        return proposals[(labels == 1) | ~is_in_ignore_region(boxes.tensor, ignore_boxes.tensor)]
