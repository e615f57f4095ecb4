# The head in the authors' code: two FC layers, then two reduction cells on a 4x4 grid.
_BASE_: gnas_search.yaml
MODEL:
  ROI_BOX_HEAD:
    NAME: AuthorsCellHead
