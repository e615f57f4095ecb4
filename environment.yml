# `make env` builds .conda/ from this file, and asks for Detectron2's CUDA build where there is a GPU.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13  # the newest with a build of Detectron2
  - detectron2=0.6
  - torchvision
  - py-opencv
  - timm
  - jinja2
  - matplotlib-base
  - onnx
  - onnxruntime
  - scikit-learn
  - tqdm
  - pip
  - hypothesis
  - mypy
  - pytest
  - pytest-xdist
  - ruff
  - types-pyyaml
  - types-tabulate
  - pip:
      - av>=19
      - simplejpeg
