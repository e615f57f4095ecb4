_BASE_: gnas_search.yaml
MODEL:
  BACKBONE:
    NAME: build_timm_fpn_backbone
  TIMM:
    NAME: vit_large_patch14_reg4_dinov2.lvd142m
