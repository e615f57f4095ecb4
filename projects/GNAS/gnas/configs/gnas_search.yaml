# The paper's recipe: search the head for 12 epochs, then retrain with it for 12, both with G-loss.
_BASE_: faster_rcnn.yaml
MODEL:
  ROI_BOX_HEAD:
    NAME: CellHead
  G_LOSS:
    WEIGHT: 1.0
SEARCH:
  MAX_ITER: 58188
  IMAGE_SIZE: [600, 1000]
