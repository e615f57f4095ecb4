"""G-NAS for Detectron2: detectors that are trained in clear weather and used in any."""

import warnings
from importlib import import_module
from typing import Any

# Detectron2 sets these off on every run, the last as it is imported, and no user can mend them.
warnings.filterwarnings("ignore", "torch.meshgrid|TypedStorage|`torch.jit.script` is")
# DDP also compares the strides of axes of length 1, which mean nothing.
warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*, 1, 1\], strides")
# The torch that conda-forge's Detectron2 is built for lacks this argument's new name.
warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")

# Imported on first use, so that `gnas --help` and `gnas check` start without torch.
_HOMES = {
    "Detections": "gnas.deploy.detector",
    "Detector": "gnas.deploy.detector",
    "UserError": "recipnorm.common.errors",
    "VOCEvaluator": "gnas.evaluation.evaluator",
    "add_gnas_config": "gnas.defaults",
    "get_norm": "gnas.modeling.norms",
    "load_config": "gnas.config",
    "register_voc": "gnas.data.catalog",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gnas' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
