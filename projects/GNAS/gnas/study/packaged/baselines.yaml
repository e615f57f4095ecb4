# The baselines of the paper's Table 1, all on one detector. New norms need the early stages to
# learn, so the row "unfrozen" shows what that alone does.
title: The paper's baselines
config: {mini: faster_rcnn_mini.yaml, full: faster_rcnn.yaml}
published: table1
rows:
  - {name: plain}
  - {name: unfrozen, MODEL.BACKBONE.FREEZE_AT: 0}
  - {name: IBN-Net, MODEL.BACKBONE.FREEZE_AT: 0, MODEL.RESNETS.VARIANT: IBN}
  - {name: SW, MODEL.BACKBONE.FREEZE_AT: 0, MODEL.RESNETS.VARIANT: SW}
  - {name: IterNorm, MODEL.BACKBONE.FREEZE_AT: 0, MODEL.RESNETS.VARIANT: IterNorm}
  - {name: ISW, MODEL.BACKBONE.FREEZE_AT: 0, MODEL.RESNETS.VARIANT: ISW}
