"""Reciprocal compensation: each channel borrows from the other domain's most similar channels."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _differences(own: Tensor, other: Tensor) -> Tensor:
    return own.mean(1, keepdim=True) - other.mean(1).unsqueeze(2)


# E[j, i], how alike the other domain's group j and our group i are, from two (B, size, groups).
CORRELATIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "l2": lambda own, other: -_differences(own, other).square(),
    "l1": lambda own, other: -_differences(own, other).abs(),
    # Not normalized, as in the authors' code: the cosine of two scalars is only a sign.
    "cosine": lambda own, other: other.mT @ own,
}


def default_group_size(channels: int) -> int:
    """⌊C / 512⌋ as in the authors' code, or the largest divisor of C below that."""
    return max(size for size in range(1, max(channels // 512, 1) + 1) if channels % size == 0)


def compensate(stats: Tensor, distance: str = "l2", group_size: int = 1) -> Tensor:
    """z_cc = ρ · z_other, where ρ = softmax_j E[i, j] and E[i, j] = −(z[i] − z_other[j])².

    Args:
        stats: (2, 2, C), the mean and variance of the source and target. All four go in one batch.
        distance: a name in `CORRELATIONS`.
        group_size: this many neighbouring channels share a row of ρ, found from their average.
            The k-th channel of a group borrows from the k-th channels of the other domain's groups.
    """
    if distance == "l2" and not torch.compiler.is_compiling():
        return _CompensateL2.apply(stats, group_size)
    own, other = _group(stats, group_size), _group(stats.flip(1), group_size)
    with torch.autocast(stats.device.type, enabled=False):
        return _ungroup(other @ CORRELATIONS[distance](own, other).softmax(1))


def _group(z: Tensor, size: int) -> Tensor:
    """(2, 2, C) → (4, size, groups). Groups come last: rows times a matrix is the fast product."""
    return z.reshape(4, -1, size).mT


def _ungroup(z: Tensor) -> Tensor:
    return z.mT.reshape(2, 2, -1)


class _CompensateL2(torch.autograd.Function):
    """`compensate` for ℓ2, with ρ computed again in the backward pass.

    Autograd would keep two C×C matrices for each of the four statistics, which outweigh the
    activations of a small batch.
    """

    @staticmethod
    def forward(ctx: Any, stats: Tensor, size: int) -> Tensor:
        other = _group(stats.flip(1), size)
        # In these units exp(−d²) is 2^(−d²), and exp2 is several times as fast as exp.
        keys = other.mean(1, keepdim=True).mul_(math.sqrt(math.log2(math.e)))
        queries = keys.view(2, 2, -1).flip(1).view_as(keys)
        squares = (queries - keys.mT).square_()
        nearest = squares.amin(1, keepdim=True)
        # A row of ones makes the same product give the softmax's denominator.
        values = torch.nn.functional.pad(other, (0, 0, 0, 1), value=1.0)
        sums, total = _product(values, _kernel(squares, nearest)).split_with_sizes([size, 1], 1)
        borrowed = sums / total
        ctx.save_for_backward(queries, keys, nearest, values, total, borrowed)
        return _ungroup(borrowed)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        queries, keys, nearest, values, total, borrowed = ctx.saved_tensors
        size = borrowed.shape[1]
        # One allocation: given two, malloc returns the pages to the system after every call.
        differences, squares = keys.new_empty(2, 4, keys.shape[2], keys.shape[2]).unbind()
        torch.sub(queries, keys.mT, out=differences)
        kernel = _kernel(torch.square(differences, out=squares), nearest)
        grad = _group(grad, size) / total
        d_other = _product(grad, kernel.mT)

        # dE[j, i] = kernel[j, i] · Σ_k values[k, j] · factors[k, i], which is never built.
        factors = torch.cat([grad, (grad * borrowed).sum(1, keepdim=True).neg_()], 1)
        # A one-hot softmax has no gradient, only rounding errors that large distances magnify.
        factors.mul_(total > 1)
        kernel.mul_(differences)
        d_queries = (_product(values, kernel) * factors).sum(1, keepdim=True)
        d_keys = (_product(factors, kernel.mT) * values).sum(1, keepdim=True)
        d_keys.sub_(d_queries.view(2, 2, -1).flip(1).view_as(d_keys))
        d_other.add_(d_keys, alpha=2 * math.sqrt(math.log(2)) / size)
        return _ungroup(d_other).flip(1), None


def _kernel(squares: Tensor, nearest: Tensor) -> Tensor:
    """The softmax's numerator, in place. The floor keeps out subnormal numbers, which are slow."""
    return torch.sub(nearest, squares, out=squares).clamp_min_(-64).exp2_()


def _product(rows: Tensor, matrices: Tensor) -> Tensor:
    """A batched product that autocast leaves in float32, because it names its output."""
    return torch.bmm(rows, matrices, out=rows.new_empty(rows.shape))
