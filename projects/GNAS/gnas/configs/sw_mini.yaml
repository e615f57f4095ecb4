# The plain mini detector with Switchable Whitening.
_BASE_: faster_rcnn_mini.yaml
MODEL:
  BACKBONE:
    FREEZE_AT: 0  # the early stages must adapt to their new norms
  RESNETS:
    VARIANT: SW
