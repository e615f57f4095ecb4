# What `gnas demo` runs on its drawn scenes: half a ResNet-18, from scratch, on each clear
# image and a corrupted view of it.
_BASE_: gnas_mini.yaml
MODEL:
  WEIGHTS: ""
  BACKBONE:
    FREEZE_AT: 0
  RESNETS:
    NORM: BN
    OUT_FEATURES: [res2, res3]
  FPN:
    IN_FEATURES: [res2, res3]
    OUT_CHANNELS: 32
  ANCHOR_GENERATOR:
    SIZES: [[16, 28], [40, 64]]
  RPN:
    IN_FEATURES: [p2, p3]
    PRE_NMS_TOPK_TRAIN: 300
    POST_NMS_TOPK_TRAIN: 100
    PRE_NMS_TOPK_TEST: 200
    POST_NMS_TOPK_TEST: 50
  ROI_HEADS:
    IN_FEATURES: [p3]
    BATCH_SIZE_PER_IMAGE: 32
  GNAS:
    CHANNELS: 16
DATALOADER:
  RARE_CLASS_POWER: 0.0
INPUT:
  MIN_SIZE_TRAIN: [128]
  MIN_SIZE_TEST: 128
  CORRUPTED_VIEW: True
SEARCH:
  MAX_ITER: 100
SOLVER:
  IMS_PER_BATCH: 2
  BASE_LR: 0.002
  BACKBONE_LR_FACTOR: 1.0
  MAX_ITER: 700
  WARMUP_ITERS: 30
SEED: 0
