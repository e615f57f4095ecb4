"""Float32 matrix products at full speed on AMD's CPUs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch


@contextmanager
def fast_products() -> Iterator[None]:
    """Send float32 products to oneDNN, where that is faster than MKL and as exact."""
    with _through_onednn(_onednn_is_better()):
        yield


@contextmanager
def _through_onednn(enabled: bool) -> Iterator[None]:
    # torch has no switch for this, but it calls oneDNN whenever bfloat16 arithmetic is *allowed*.
    # oneDNN makes use of that permission on AMX only, and computes in float32 elsewhere.
    if not enabled:
        yield
        return
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@cache
def _onednn_is_better() -> bool:
    """MKL leaves AVX-512 unused on AMD's Zen 4 and later: the CPUs with bfloat16 and no AMX."""
    if not torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported():
        return False
    # In case a later oneDNN does round: this value does not survive bfloat16.
    x = torch.full((2, 64, 64), 1 + 2**-20, dtype=torch.float32, device="cpu")
    identity = torch.eye(64, dtype=torch.float32, device="cpu").repeat(2, 1, 1)
    with _through_onednn(True), torch.autocast("cpu", enabled=False):
        return torch.equal(torch.bmm(identity, x), x)
