"""The two products over all positions that whitening needs, on channels-last features.

Both take float32 rows. In half precision, Newton's iteration would amplify the covariance's
rounding, and the statistics' small share of the gradient would be rounded away.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gnas.nas.products import fast_products


def to_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """[B, C, H, W] → [B, HW, C]"""
    return x.permute(0, 2, 3, 1).flatten(1, 2).to(dtype)


def to_maps(rows: Tensor, like: Tensor) -> Tensor:
    """[B, HW, C] → [B, C, H, W], channels-last"""
    return rows.to(like.dtype).reshape(like.permute(0, 2, 3, 1).shape).permute(0, 3, 1, 2)


class _Product(torch.autograd.Function):
    @classmethod
    def of(cls, *inputs: Tensor) -> Any:
        """Without gradients, plain operations: those are what ONNX export can follow."""
        return (cls.apply if torch.is_grad_enabled() else cls.forward)(*inputs)


class Moments(_Product):
    """Each image's μ [B, 1, C] and Σ [B, C, C], from its rows x [B, N, C]."""

    @staticmethod
    @fast_products()
    def forward(rows: Tensor) -> tuple[Tensor, Tensor]:
        mean = rows.mean(1, keepdim=True)
        centred = rows - mean
        return mean, centred.transpose(1, 2) @ centred / rows.shape[1]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(inputs[0], output[0])

    @staticmethod
    @once_differentiable
    @fast_products()
    def backward(ctx: Any, d_mean: Tensor, d_covariance: Tensor) -> Tensor:
        """dx = (dμ + (x − μ)(dΣ + dΣᵀ)) / N"""
        rows, mean = ctx.saved_tensors
        matrix = (d_covariance + d_covariance.mT) / rows.shape[1]
        return (rows @ matrix).add_(d_mean / rows.shape[1] - mean @ matrix)


class Affine(_Product):
    """y = x W + b, with W [B, C, C] and b [B or 1, 1, C]."""

    @staticmethod
    @fast_products()
    def forward(rows: Tensor, matrix: Tensor, shift: Tensor) -> Tensor:
        return (rows @ matrix).add_(shift)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    @once_differentiable
    @fast_products()
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        rows, matrix = ctx.saved_tensors
        return dy @ matrix.mT, rows.mT @ dy, dy.sum(1, keepdim=True)
