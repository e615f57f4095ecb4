"""The precision that a config asks for."""

import torch
from detectron2.config import CfgNode

from recipnorm.common.runtime import fast_half


def half_precision(cfg: CfgNode) -> torch.dtype | None:
    """The type that ``SOLVER.AMP.ENABLED`` stands for here. None where float32 is faster."""
    return fast_half(cfg.MODEL.DEVICE) if cfg.SOLVER.AMP.ENABLED else None


def autocast(cfg: CfgNode) -> torch.autocast:
    dtype = half_precision(cfg)
    return torch.autocast(torch.device(cfg.MODEL.DEVICE).type, dtype, enabled=dtype is not None)
