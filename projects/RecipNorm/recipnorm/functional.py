"""Normalization of a batch that holds several domains, at close to BatchNorm's cost.

A layer is three steps, and only the first and last touch the activations::

    batch, stats, count = measure(x, sizes)      # each domain's mean and variance
    stats = anything_differentiable(stats)       # what tells one layer from another
    y = normalize(batch, stats, weight, bias, eps)

Left to autograd, each path from x to y would write a gradient of x's size, to be added up
afterwards. Together they are dx = a·dy + b·(x − μ) + c with per-channel a, b and c. So
`normalize` hands dy and a back untouched, and `measure`, whose backward runs last, writes dx once.
The only activation that is saved is x.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

_CHUNK = 2**19  # Elements in a temporary that stays in a CPU's cache.


class Batch(NamedTuple):
    """A measured batch, for one call of `normalize` and nothing else."""

    x: Tensor
    sizes: tuple[int, ...]
    slope: Tensor  # A placeholder: its gradient carries a from `normalize` back to `measure`.


def measure(
    x: Tensor, sizes: tuple[int, ...], group: "dist.ProcessGroup | None" = None
) -> tuple[Batch, Tensor, Tensor]:
    """Take each domain's statistics, in float32 or better.

    Args:
        x: (N, C, ...), the domains one after another.
        sizes: the number of samples in each of the D domains.
        group: processes whose batches count as one, at one collective in each direction.

    Returns:
        The batch; its means and biased variances, (2, D, C); and the values per channel, (D, 1).
    """
    x, slope, stats, count = _Measure.apply(x, sizes, group)
    # Other processes may make up for this one. Reading `count` waits for a GPU, so it comes second.
    if min(sizes) * math.prod(x.shape[2:]) < 2 and count.min() < 2:
        raise ValueError(
            f"Each domain needs two values per channel for a variance, but a batch of "
            f"{tuple(x.shape)} has domains of {' and '.join(map(str, sizes))} samples"
        )
    return Batch(x, sizes, slope), stats, count


def normalize(batch: Batch, stats: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """y = γ (x − μ) / √(v + ε) + β, with (μ, v) = `stats`, and γ and β of shape (C,) or (D, C)."""
    return _Normalize.apply(*batch, stats, weight.to(stats.dtype), bias.to(stats.dtype), eps)


class _Measure(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, ...], group: Any) -> tuple[Tensor, ...]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        count = x.new_empty((len(sizes), 1), dtype=dtype)
        means, variances = [], []
        for domain, part in enumerate(x.split_with_sizes(sizes)):
            count[domain].fill_(part.numel() // x.shape[1])
            mean, var = _moments(part, dtype)
            means.append(mean)
            variances.append(var)
        stats = torch.stack(means + variances).view(2, len(sizes), -1)
        if group is not None:
            stats, count = _gather(stats, count, group)
        ctx.save_for_backward(x, stats, count)
        ctx.sizes, ctx.group = sizes, group
        ctx.mark_non_differentiable(count)
        return x.view_as(x), stats.new_empty(stats.shape[1:]), stats, count

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, a: Tensor, d_stats: Tensor, _: Tensor) -> tuple[Any, ...]:
        x, stats, count = ctx.saved_tensors
        d_stats = d_stats / count
        if ctx.group is not None:
            dist.all_reduce(d_stats, group=ctx.group)
        d_mean, d_var = d_stats.unbind()
        dx = _affine(x, ctx.sizes, stats[0], d_var + d_var, d_mean)
        slopes = a.to(x.dtype).view(*a.shape, *[1] * (x.dim() - 2)).unbind()
        parts = dx.split_with_sizes(ctx.sizes), dy.split_with_sizes(ctx.sizes)
        for dx_part, dy_part, slope in zip(*parts, slopes, strict=True):
            dx_part.addcmul_(dy_part, slope)
        return dx, None, None


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        sizes: tuple[int, ...],
        slope: Tensor,
        stats: Tensor,
        weight: Tensor,
        bias: Tensor,
        eps: float,
    ) -> Tensor:
        mean, var = stats.unbind()
        invstd = torch.rsqrt(var + eps)
        a = weight * invstd
        ctx.save_for_backward(x, mean, invstd, a)
        ctx.sizes, ctx.shapes = sizes, (weight.shape, bias.shape)
        return _affine(x, sizes, mean, a, bias.expand_as(a))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        x, mean, invstd, a = ctx.saved_tensors
        if dy.stride() != x.stride():  # The kernels are only fast where the layouts agree.
            dy = torch.empty_like(x).copy_(dy)
        parts = dy.split_with_sizes(ctx.sizes), x.split_with_sizes(ctx.sizes)
        sums = map(_sums, *parts, mean.unbind(), invstd.unbind())
        d_weight, d_bias = (torch.stack(rows) for rows in zip(*sums, strict=True))
        d_stats = torch.stack([d_bias, d_weight * invstd / 2]).mul_(a.neg())
        d_weight, d_bias = d_weight.sum_to_size(ctx.shapes[0]), d_bias.sum_to_size(ctx.shapes[1])
        return dy, None, a, d_stats, d_weight, d_bias, None


def _moments(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Per-channel mean and biased variance, never as E[x²] − μ², which cancels."""
    zeros = x.new_zeros(x.shape[1], dtype=dtype)
    if x.numel() == 0:  # With shared statistics, one process may lack a domain.
        return zeros, zeros
    if torch.compiler.is_compiling():  # BatchNorm's kernel cannot be traced with dynamic shapes.
        var, mean = torch.var_mean(x.to(dtype), [0, *range(2, x.dim())], correction=0)
        return mean, var
    if x.is_cpu and x.dtype == dtype and x.is_contiguous() and math.prod(x.shape[2:]) >= 16:
        # The one case in which BatchNorm's own kernel is several times slower than this.
        rows = x.flatten(2)
        mean = rows.mean((0, 2), keepdim=True)
        chunks = rows.split(max(1, _CHUNK // x[0].numel()))
        norms = torch.cat([torch.linalg.vector_norm(chunk - mean, dim=2) for chunk in chunks])
        return mean.view(-1), norms.square_().mean(0).div_(rows.shape[2])
    # The running statistics are thrown away: their dtype is what sets the result's.
    return torch.batch_norm_update_stats(x, zeros, zeros, 0.0)


def _sums(dy: Tensor, x: Tensor, mean: Tensor, invstd: Tensor) -> tuple[Tensor, Tensor]:
    """Σ dy·x̂ and Σ dy per channel, in one pass."""
    if x.numel() == 0:
        return torch.zeros_like(mean), torch.zeros_like(mean)
    # The weight (any vector will do) is only read for dx, which is not asked for.
    return torch.ops.aten.native_batch_norm_backward.default(
        dy, x, invstd, None, None, mean, invstd, True, 0.0, [False, True, True]
    )[1:]


def _affine(x: Tensor, sizes: tuple[int, ...], mean: Tensor, a: Tensor, c: Tensor) -> Tensor:
    """a·(x − mean) + c, in x's dtype and layout, from coefficients of shape (D, C).

    BatchNorm's inference kernel does it in one pass, with float32 arithmetic for half inputs.
    """
    ones = mean.new_ones(x.shape[1])
    domains = zip(x.split_with_sizes(sizes), a.unbind(), c.unbind(), mean.unbind(), strict=True)
    calls = [(*domain, ones, False, 0.0, 0.0) for domain in domains]
    if torch.compiler.is_compiling():  # It cannot trace a strided `out`, and fuses the copy away.
        return torch.cat([torch.native_batch_norm(*call)[0] for call in calls if len(call[0])])
    y = torch.empty_like(x)
    for out, call in zip(y.split_with_sizes(sizes), calls, strict=True):
        if out.numel():
            torch.native_batch_norm(*call, out=(out, ones.new_empty(0), ones.new_empty(0)))
    return y


def pool(stats: Tensor, share: Tensor) -> Tensor:
    """The mean and variance of a mixture, by the law of total variance.

    Args:
        stats: (2, K, ...), the means and variances of K components.
        share: the components' weights, which sum to 1 over the first axis of (K, ...).
    """
    means, variances = stats.unbind()
    mean = (share * means).sum(0)
    return torch.stack([mean, (share * (variances + (means - mean).square())).sum(0)])


def _gather(stats: Tensor, count: Tensor, group: "dist.ProcessGroup") -> tuple[Tensor, Tensor]:
    """The statistics and counts of all processes' batches together."""
    local = torch.cat([stats, count.expand_as(stats[:1])])
    gathered = local.new_empty(dist.get_world_size(group) * 3, *local.shape[1:])
    dist.all_gather_into_tensor(gathered, local, group=group)
    everyone = gathered.unflatten(0, (-1, 3)).transpose(0, 1)  # (3, processes, D, C)
    counts = everyone[2, ..., :1]
    count = counts.sum(0)
    return pool(everyone[:2], counts / count), count
