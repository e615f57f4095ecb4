# The plain mini detector, adapted to unlabelled night images with RN and DANN.
_BASE_: faster_rcnn_mini.yaml
MODEL:
  RESNETS:
    NORM: RN
  DANN:
    WEIGHT: 0.1
DATASETS:
  UNLABELLED: [night_sunny_unlabelled]
  TEST: [night_sunny_train, night_rainy_train]
SOLVER:
  MAX_ITER: 1200
