# The paper's control without NAS: the cells of alphas that SEED draws and nothing trains.
_BASE_: gnas_search.yaml
MODEL:
  GNAS:
    GENOTYPE: random
