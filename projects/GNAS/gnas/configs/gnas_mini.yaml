# G-NAS at a size that two CPU cores train in minutes: 400 steps of search, 2,000 of retraining.
_BASE_: faster_rcnn_mini.yaml
MODEL:
  ROI_BOX_HEAD:
    NAME: CellHead
  G_LOSS:
    WEIGHT: 1.0
