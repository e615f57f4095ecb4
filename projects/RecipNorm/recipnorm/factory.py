"""Layers by name."""

from collections.abc import Callable
from typing import Any

from torch import nn

from .reciprocal import RecipNorm, RecipNorm1d, RecipNorm2d, RecipNorm3d
from .rivals import DSBN, AutoDIAL, DomainBN, PooledBN, TransNorm

NormFactory = Callable[..., nn.Module]

# By number of spatial axes. SyncBatchNorm is torch's only BatchNorm for any number.
BATCH_NORMS: dict[int | None, NormFactory] = {
    1: nn.BatchNorm1d,
    2: nn.BatchNorm2d,
    3: nn.BatchNorm3d,
    None: nn.SyncBatchNorm,
}
_RECIP_NORMS: dict[int | None, NormFactory] = {1: RecipNorm1d, 2: RecipNorm2d, 3: RecipNorm3d}


def _recip_norm(num_features: int, dims: int | None = 2, **kwargs: Any) -> nn.Module:
    return _RECIP_NORMS.get(dims, RecipNorm)(num_features, dims=dims, **kwargs)


def _batch_norm(
    num_features: int, dims: int | None = 2, sync: bool = False, **kwargs: Any
) -> nn.Module:
    if sync or dims not in (1, 2, 3):
        return PooledBN(num_features, dims=dims, sync=sync, **kwargs)
    return BATCH_NORMS[dims](num_features, **kwargs)


NORMS: dict[str, NormFactory] = {
    "RN": _recip_norm,
    "BN": _batch_norm,
    "DomainBN": DomainBN,
    "AutoDIAL": AutoDIAL,
    "DSBN": DSBN,
    "TransNorm": TransNorm,
}


def get_norm(
    norm: str | NormFactory, num_features: int, dims: int | None = 2, **kwargs: Any
) -> nn.Module:
    """Build a normalization layer.

    Args:
        norm: a name in `NORMS`, in any case, or a callable `norm(num_features, **kwargs)`.
        dims: for a name, whether the layer stands in for BatchNorm1d, 2d or 3d; None for any.
        kwargs: the layer's own, such as `sync=True` or `fixed_gate=1.0`.
    """
    if callable(norm):
        return norm(num_features, **kwargs)
    for name, factory in NORMS.items():
        if name.lower() == norm.lower():
            return factory(num_features, dims=dims, **kwargs)
    raise ValueError(f"Unknown norm {norm!r}: choose from {', '.join(NORMS)}")
