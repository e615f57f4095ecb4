# The plain baseline of gnas_search.yaml: Faster R-CNN with ResNet-101, FPN and two FC layers.
MODEL:
  META_ARCHITECTURE: TwoDomainRCNN
  WEIGHTS: timm/resnet101.tv_in1k
  PIXEL_MEAN: [123.675, 116.28, 103.53]
  PIXEL_STD: [58.395, 57.12, 57.375]
  BACKBONE:
    NAME: build_gnas_resnet_fpn_backbone
    FREEZE_AT: 2
  RESNETS:
    DEPTH: 101
    NORM: FrozenStatsBN
    STRIDE_IN_1X1: False
    OUT_FEATURES: [res2, res3, res4, res5]
  FPN:
    IN_FEATURES: [res2, res3, res4, res5]
  ANCHOR_GENERATOR:
    SIZES: [[32], [64], [128], [256], [512]]
  PROPOSAL_GENERATOR:
    NAME: SparseRPN
  RPN:
    IN_FEATURES: [p2, p3, p4, p5, p6]
    PRE_NMS_TOPK_TRAIN: 2000
    POST_NMS_TOPK_TRAIN: 1000
    PRE_NMS_TOPK_TEST: 1000
    POST_NMS_TOPK_TEST: 1000
  ROI_HEADS:
    NAME: GNASROIHeads
    IN_FEATURES: [p2, p3, p4, p5]
    NUM_CLASSES: 7
  ROI_BOX_HEAD:
    NAME: FastRCNNConvFCHead
    NUM_FC: 2
    POOLER_RESOLUTION: 7
DATASETS:
  TRAIN: [daytime_clear_train]
  TEST:
    - daytime_clear_test
    - daytime_foggy_train
    - dusk_rainy_train
    - night_sunny_train
    - night_rainy_train
DATALOADER:
  FILTER_EMPTY_ANNOTATIONS: True  # as in the authors' code
INPUT:
  FORMAT: RGB
  MIN_SIZE_TRAIN: [600, 800]
  MIN_SIZE_TRAIN_SAMPLING: range
  MAX_SIZE_TRAIN: 1333
  MIN_SIZE_TEST: 600
  MAX_SIZE_TEST: 1000
SOLVER:
  # 12 epochs of 19,395 images, with the rate cut after the 8th and the 11th.
  IMS_PER_BATCH: 4
  SCALE_WITH_BATCH: True
  BASE_LR: 0.02
  MAX_ITER: 58188
  STEPS: [38792, 53339]
  WARMUP_ITERS: 500
  WEIGHT_DECAY_NORM: 0.0001
  CHECKPOINT_PERIOD: 2000
  AMP:
    ENABLED: True
VERSION: 2
