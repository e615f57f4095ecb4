# The paper's Table 4. Without NAS, the cells are those of alphas that the seed draws.
title: NAS and G-loss
config: {mini: gnas_mini.yaml, full: gnas_search.yaml}
published: table4
rows:
  - {name: neither, MODEL.GNAS.GENOTYPE: random, MODEL.G_LOSS.WEIGHT: 0}
  - {name: G-loss, MODEL.GNAS.GENOTYPE: random, MODEL.G_LOSS.WEIGHT: 1}
  - {name: NAS, MODEL.GNAS.GENOTYPE: "", MODEL.G_LOSS.WEIGHT: 0}
  - {name: both, MODEL.GNAS.GENOTYPE: "", MODEL.G_LOSS.WEIGHT: 1}
