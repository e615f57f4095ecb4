"""Gradient reversal (Ganin et al. 2016), with which features learn to fool a discriminator."""

import torch
from torch import Tensor


def reverse(x: Tensor, strength: Tensor | float) -> Tensor:
    """x itself, through which the gradient returns multiplied by −strength."""
    return x.detach() - strength * (x - x.detach())


def ramp(progress: Tensor) -> Tensor:
    """2 / (1 + e^(−10 progress)) − 1: features ignore the discriminator while it knows nothing."""
    return torch.tanh(5 * progress)
