# The packaged source-only recipes, at equal retraining steps.
title: The recipes
rows:
  - {name: baseline, config: {mini: faster_rcnn_mini.yaml, full: faster_rcnn.yaml}}
  - {name: robust, config: {mini: gnas_robust_mini.yaml, full: gnas_robust.yaml}}
