"""Convolutions and BatchNorm on small grids, as matrix products.

Features are laid out as [B, C, H, W, N]: B parallel branches, C channels, and the N ROIs innermost.
A depthwise convolution is then one HW × HW matrix per channel, a pointwise convolution is one
C × C matrix per branch, and the values that BatchNorm reduces are one contiguous row per channel.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gnas.nas.lean import EPS, LeanProduct, Standardize
from gnas.nas.products import fast_products

MOMENTUM = 0.1
# The matrices grow with the fourth power of the grid's side. Past this, convolutions are cheaper.
MAX_MATRIX_SIDE = 12


class Kernel(NamedTuple):
    size: int
    dilation: int = 1


def strided(side: int, stride: int) -> int:
    """The side of a grid after a padded operation with this stride."""
    return (side - 1) // stride + 1


def _uniform(*shape: int, fan_in: int) -> Tensor:
    """Weights drawn as ``nn.Conv2d`` draws them."""
    return torch.empty(shape).uniform_(-(fan_in**-0.5), fan_in**-0.5)


class Depthwise(nn.Module):
    """One depthwise convolution per branch, each with its own kernel size and dilation.

    ``weight`` is [B, C, taps], where a branch uses the first size² taps and the rest stay 0.
    """

    basis: Tensor

    def __init__(self, kernels: Sequence[Kernel], channels: int, side: int, stride: int) -> None:
        super().__init__()
        self.kernels, self.stride, self.out_side = kernels, stride, strided(side, stride)
        taps = max(k.size**2 for k in kernels)

        def padded(x: Tensor) -> Tensor:
            return F.pad(x, (0, taps - x.shape[1]))

        self.weight = nn.Parameter(
            torch.stack([padded(_uniform(channels, k.size**2, fan_in=k.size**2)) for k in kernels])
        )
        if side <= MAX_MATRIX_SIDE:
            # basis[b, t, (q, p)] is 1 where tap t of output position q reads input position p.
            basis = torch.stack([padded(self._reads(k, side)).T for k in kernels])
            self.register_buffer("basis", basis, persistent=False)

    def _reads(self, kernel: Kernel, side: int) -> Tensor:
        impulses = torch.eye(side * side).view(-1, 1, side, side)
        patches = F.unfold(impulses, kernel.size, **self._geometry(kernel))  # [p, t, q]
        return patches.permute(2, 0, 1).flatten(0, 1)

    def _geometry(self, kernel: Kernel) -> dict[str, Any]:
        size, dilation = kernel
        return {"stride": self.stride, "dilation": dilation, "padding": size // 2 * dilation}

    def forward(self, x: Tensor, weight: Tensor) -> Tensor:
        """[B or 1, C, H, W, N] → [B, C, H', W', N]. The caller passes ``self.weight`` back in."""
        if x.shape[2] > MAX_MATRIX_SIDE:
            return self._convolve(x, weight.to(x.dtype))
        matrices = torch.bmm(weight, self.basis).unflatten(2, (self.out_side**2, -1))
        y = torch.einsum("bcqp,bcpn->bcqn", matrices.to(x.dtype), x.flatten(2, 3))
        return y.contiguous().unflatten(2, (self.out_side, self.out_side))

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        images = x.permute(0, 4, 2, 3, 1).contiguous().movedim(4, 2)
        outputs = []
        for i, k in enumerate(self.kernels):
            filters = weight[i, :, : k.size**2].reshape(-1, 1, k.size, k.size)
            source = images[i % len(images)]
            y = F.conv2d(source, filters, groups=len(filters), **self._geometry(k))
            outputs.append(y.movedim(0, 3))
        return torch.stack(outputs)


class Norm(nn.Module):
    """BatchNorm for B branches of C channels, on rows [B, C, M]."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, branches: int, channels: int, affine: bool) -> None:
        super().__init__()
        self.affine = affine
        if affine:
            self.weight = nn.Parameter(torch.ones(branches, channels, 1))
            self.bias = nn.Parameter(torch.zeros(branches, channels, 1))
        self.register_buffer("running_mean", torch.zeros(branches, channels, 1))
        self.register_buffer("running_var", torch.ones(branches, channels, 1))

    def forward(self, rows: Tensor) -> Tensor:
        if not self.training:
            scale, shift = self.folded()
            return (rows * scale.to(rows.dtype)).add_(shift.to(rows.dtype))
        rows, mean, inv_std = Standardize.apply(rows)
        dtype, count = self.running_mean.dtype, rows.shape[2]
        self.running_mean.lerp_(mean.to(dtype), MOMENTUM)
        variance = inv_std.to(dtype).pow(-2).sub_(EPS).mul_(count / max(count - 1, 1))
        self.running_var.lerp_(variance, MOMENTUM)
        if not self.affine:
            return rows
        return (rows * self.weight.to(rows.dtype)).add_(self.bias.to(rows.dtype))

    def folded(self) -> tuple[Tensor, Tensor]:
        """The scale and shift, each [B, C, 1], that the layer applies at inference."""
        scale = torch.rsqrt(self.running_var + EPS)
        if not self.affine:
            return scale, -self.running_mean * scale
        scale = scale * self.weight
        return scale, self.bias - self.running_mean * scale


class ConvNorm(nn.Module):
    """[ReLU, a depthwise convolution,] a pointwise convolution and BatchNorm, for B branches.

    Every learned operation of a DARTS cell is made of one or two of these.
    """

    def __init__(
        self,
        branches: int,
        in_channels: int,
        out_channels: int,
        affine: bool,
        depthwise: Depthwise | None = None,
    ) -> None:
        super().__init__()
        self.depthwise = depthwise
        self.weight = nn.Parameter(
            _uniform(branches, out_channels, in_channels, fan_in=in_channels)
        )
        self.norm = Norm(branches, out_channels, affine)

    @fast_products()
    def forward(self, x: Tensor) -> Tensor:
        """[B, C, H, W, N] → [B, C', H', W', N]. With a depthwise part, x may be shared (B = 1)."""
        kernel = [self.depthwise.weight] if self.depthwise else []
        if self.training:
            y = self.norm(LeanProduct.apply(self.weight.to(x.dtype), self._rows, x, *kernel))
        else:
            scale, shift = self.norm.folded()
            y = torch.bmm((self.weight * scale).to(x.dtype), self._rows(x, *kernel))
            y = y.add_(shift.to(x.dtype))
        side = self.depthwise.out_side if self.depthwise else x.shape[2]
        return y.unflatten(2, (side, side, x.shape[4]))

    def _rows(self, x: Tensor, *kernel: Tensor) -> Tensor:
        """What the pointwise convolution reads, [B, C, M]."""
        if self.depthwise:
            return self.depthwise(x.relu(), *kernel).flatten(2)
        rows = x.flatten(2)
        # The same view, with the batch stride that lets oneDNN read a transposed matrix in place.
        return rows[0].T[None].transpose(1, 2) if rows.stride(1) == 1 and len(x) == 1 else rows
