# Our best source-only recipe at CPU size: G-NAS on a frozen DINOv2, for the baseline's 2,000 steps.
_BASE_: gnas_mini.yaml
MODEL:
  BACKBONE:
    NAME: build_timm_fpn_backbone
  TIMM:
    NAME: vit_base_patch14_reg4_dinov2.lvd142m
    DROPOUT: 0.1
    CACHE: True
  G_LOSS:
    WEIGHT: 0.1  # at 1 it costs the rare classes
  RPN:
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TEST: 500
  ROI_HEADS:
    SCORE_THRESH_TEST: 0.003
    NMS_THRESH_TEST: 0.4
SEARCH:
  MAX_ITER: 200
  ALPHA_LR_FACTOR: 30.0  # at 1, so short a search hardly moves the alphas
SOLVER:
  AVERAGE_DECAY: 0.998
  CHECKPOINT_PERIOD: 500
TEST:
  OBJECTNESS_POWER: 0.4
  VOTE_IOU: 0.5
