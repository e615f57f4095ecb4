"""Reciprocal Normalization and its rivals: BatchNorm for training on two domains at once."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .base import TwoDomainNorm, split
    from .conversion import convert, to_batchnorm
    from .factory import NORMS, get_norm
    from .reciprocal import RecipNorm, RecipNorm1d, RecipNorm2d, RecipNorm3d
    from .rivals import DSBN, AutoDIAL, DomainBN, PooledBN, TransNorm

__all__ = [
    "DSBN",
    "NORMS",
    "AutoDIAL",
    "DomainBN",
    "PooledBN",
    "RecipNorm",
    "RecipNorm1d",
    "RecipNorm2d",
    "RecipNorm3d",
    "TransNorm",
    "TwoDomainNorm",
    "convert",
    "get_norm",
    "split",
    "to_batchnorm",
]


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `--help` and `gnas check` start without torch."""
    if name not in __all__:
        raise AttributeError(f"module 'recipnorm' has no attribute {name!r}")
    homes = (import_module(f"recipnorm.{home}") for home in ("base", "factory", "conversion"))
    return next(getattr(home, name) for home in homes if hasattr(home, name))
