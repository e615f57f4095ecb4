# Our best source-only recipe on ImageNet's ResNet alone: the plain mini detector with corrupted
# twins, and with gnas_robust_mini.yaml's averaging and inference.
_BASE_: faster_rcnn_mini.yaml
MODEL:
  CONSISTENCY:
    WEIGHT: 1.0
  RPN:
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TEST: 500
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.003
    NMS_THRESH_TEST: 0.4
INPUT:
  CORRUPTIONS: [weather, divalign, physaug]
SOLVER:
  AVERAGE_DECAY: 0.998
TEST:
  OBJECTNESS_POWER: 0.4
  VOTE_IOU: 0.5
