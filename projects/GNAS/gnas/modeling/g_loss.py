"""G-loss (Equation 7), and the correction of the scores that it flattens."""

import math
from functools import cache

import torch
from torch import Tensor


def bounded_g_loss(logits: Tensor, deltas: Tensor, foreground: Tensor) -> Tensor:
    """L_g = ½ mean(ŷ₁²) − ½ mean(min(ŷ₂², 1)) per ROI, averaged over the ROIs.

    Theorem 1 holds for |ŷ₂| ≤ 1 only, so that is as far as the second term reaches.

    Args:
        logits: ŷ₁, [R, K + 1].
        deltas: ŷ₂ of each ROI's true class, [R, 4].
        foreground: [R]. Only these ROIs have a second term.
    """
    per_roi = logits.square().mean(1) - deltas.square().clamp(max=1).mean(1) * foreground
    return 0.5 * per_roi.sum() / max(len(logits), 1)


def printed_g_loss(logits: Tensor, deltas: Tensor) -> Tensor:
    """L_g = ½‖ŷ₁‖² − ½‖ŷ₂‖² per ROI, averaged over the ROIs. It has no minimum."""
    return 0.5 * (logits.square().sum() - deltas.square().sum()) / max(len(logits), 1)


def correct_scores(probabilities: Tensor, penalty: float) -> Tensor:
    """Undo the flattening of softmax scores p [R, K + 1] by a loss of ½ penalty ‖z‖².

    Where the cross-entropy and that loss balance, the true posterior is q = p + penalty · z, with
    z = log p + c. Taking c from a certain ROI makes q 1 for its class and 0 for the others.
    The result is strictly increasing in p, so the ranking of detections stays as it was.
    """
    if not penalty:
        return probabilities
    p = probabilities.double().clamp(min=1e-300)
    q = p + penalty * (p.log() + _log_partition(p.shape[1], penalty))
    # A smooth clamp to (0, 1). A hard one would tie every score beyond its ends.
    softness = min(0.08 * penalty, 0.01)
    squashed = 0.5 * (1 + torch.sqrt(q**2 + softness**2) - torch.sqrt((q - 1) ** 2 + softness**2))
    return squashed.to(probabilities.dtype)


@cache
def _log_partition(outputs: int, penalty: float) -> float:
    """c = z − log p at the optimum of a certain ROI, by bisection on a wrong class's score.

    That score p has z = −p / penalty, and the right class has 1 − Kp with z = Kp / penalty.
    """
    low, high = 0.0, 1 / outputs
    for _ in range(200):
        p = (low + high) / 2
        if math.log((1 - (outputs - 1) * p) / p) > outputs * p / penalty:
            low = p
        else:
            high = p
    return -p / penalty - math.log(p)
