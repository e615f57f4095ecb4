"""Two autograd functions that keep less for the backward pass than autograd would.

For ReLU → depthwise → pointwise → BatchNorm, autograd keeps four tensors. With these, only the
chain's input and output are kept, and the neighbouring layers keep those anyway.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gnas.nas.products import fast_products

EPS = 1e-5


class Standardize(torch.autograd.Function):
    """ŷ = (y − μ) / σ along the rows of [B, C, M], with μ and 1/σ. It keeps ŷ in place of y."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # On contiguous rows, this is what LayerNorm's kernel does, and it does it fastest.
        standardized, mean, inv_std = torch.native_layer_norm(rows, rows.shape[2:], None, None, EPS)
        ctx.save_for_backward(standardized, inv_std)
        ctx.mark_non_differentiable(mean, inv_std)
        ctx.set_materialize_grads(False)
        return standardized, mean, inv_std

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: None) -> Tensor:
        """dy = (dŷ − mean(dŷ) − ŷ mean(dŷ ŷ)) / σ: BatchNorm's, at μ = 0, σ = 1 and γ = 1/σ."""
        standardized, inv_std = ctx.saved_tensors
        gamma, shape = inv_std.flatten(), (1, inv_std.numel(), -1)
        return torch.ops.aten.native_batch_norm_backward(
            grad.contiguous().view(shape),
            standardized.view(shape),
            gamma,
            running_mean=None,
            running_var=None,
            save_mean=torch.zeros_like(gamma),
            save_invstd=torch.ones_like(gamma),
            train=True,
            eps=EPS,
            output_mask=[True, False, False],
        )[0].view_as(standardized)


class LeanProduct(torch.autograd.Function):
    """W · f(*inputs), batched. It keeps the inputs, and computes f again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, f: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        ctx.f = f
        ctx.save_for_backward(weight, *inputs)
        return torch.bmm(weight, f(*inputs))

    @staticmethod
    @once_differentiable
    @fast_products()
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, *inputs = ctx.saved_tensors
        with torch.autocast(grad.device.type, enabled=False):
            with torch.enable_grad():
                inputs = [x.detach().requires_grad_() for x in inputs]
                rows = ctx.f(*inputs)
            grad_weight = torch.bmm(grad, rows.mT)
            return grad_weight, None, *torch.autograd.grad(rows, inputs, torch.bmm(weight.mT, grad))
