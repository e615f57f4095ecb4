# The paper's Table 5: λ. Each row searches for itself, unless MODEL.GNAS.GENOTYPE is given.
title: The weight of G-loss
config: {mini: gnas_mini.yaml, full: gnas_search.yaml}
published: table5
rows:
  - {name: "0", MODEL.G_LOSS.WEIGHT: 0}
  - {name: "0.01", MODEL.G_LOSS.WEIGHT: 0.01}
  - {name: "0.1", MODEL.G_LOSS.WEIGHT: 0.1}
  - {name: "1", MODEL.G_LOSS.WEIGHT: 1}
  - {name: "2", MODEL.G_LOSS.WEIGHT: 2}
  - {name: "5", MODEL.G_LOSS.WEIGHT: 5}
  - {name: "10", MODEL.G_LOSS.WEIGHT: 10}
