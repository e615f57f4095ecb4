"""The detector's parts. Importing this package puts them in Detectron2's registries."""

from gnas.modeling import backbone, box_head, predictor, rcnn, roi_heads, rpn

__all__ = ["backbone", "box_head", "predictor", "rcnn", "roi_heads", "rpn"]
