# The parts of the robust recipe, each changed alone. To be affordable on a CPU, the rows are short,
# start from the small DINOv2, keep the cells that the seed draws, and score two domains.
title: The parts of the robust recipe
config: {mini: gnas_mini.yaml}
seeds: [0]
MODEL:
  BACKBONE.NAME: build_timm_fpn_backbone
  TIMM: {NAME: vit_small_patch14_reg4_dinov2.lvd142m, DROPOUT: 0.1, CACHE: True}
  GNAS.GENOTYPE: random
  G_LOSS.WEIGHT: 0.1
SEARCH.ALPHA_LR_FACTOR: 30.0
SOLVER.MAX_ITER: 600
DATASETS.TEST: [daytime_foggy_train, night_rainy_train]
rows:
  - {name: DINOv2-S}
  - {name: DINOv2-B, MODEL.TIMM.NAME: vit_base_patch14_reg4_dinov2.lvd142m}
  - {name: finer grid, MODEL.TIMM.STRIDE: 11}
  - {name: averaged weights, SOLVER.AVERAGE_DECAY: 0.998}
  - name: voting and objectness
    MODEL.RPN: {PRE_NMS_TOPK_TEST: 1000, POST_NMS_TOPK_TEST: 500}
    MODEL.ROI_HEADS: {SCORE_THRESH_TEST: 0.003, NMS_THRESH_TEST: 0.4}
    TEST: {OBJECTNESS_POWER: 0.4, VOTE_IOU: 0.5}
  - {name: several scales, INPUT.MIN_SIZE_TRAIN: [288, 360, 432], INPUT.MAX_SIZE_TRAIN: 768}
  - {name: twins, MODEL.CONSISTENCY.WEIGHT: 1, INPUT.CORRUPTIONS: [weather, divalign, physaug]}
  - {name: LoRA, MODEL.TIMM.LORA_RANK: 16}
