"""Tying an image's predictions to its corrupted twin's (DivAlign; Danish et al. 2024)."""

from torch import Tensor
from torch.nn import functional as F


def consistency_loss(logits: Tensor, deltas: Tensor) -> Tensor:
    """L = KL(p ‖ p′) + mean smooth L1(δ − δ′) per ROI, averaged over the ROIs.

    Args:
        logits, deltas: [2R, …], for R ROIs of the images and then the same ROIs of their twins.
    """
    clean, twin = logits.log_softmax(1).tensor_split(2)
    divergence = (clean.exp() * (clean - twin)).sum(1)
    clean_deltas, twin_deltas = deltas.tensor_split(2)
    distance = F.smooth_l1_loss(twin_deltas, clean_deltas, reduction="none").mean(1)
    return (divergence + distance).sum() / max(len(clean), 1)
