"""The candidate operations of an edge (DARTS's), grouped into families that run together.

A family takes every branch of its kind that leaves one node, and computes them all at once.
To add an operation, add a row to ``OPERATIONS``, and a family if none of these can compute it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gnas.nas.layers import ConvNorm, Depthwise, Kernel, Norm, strided


class Site(NamedTuple):
    """Where a family sits: the shape of its input, its stride, and whether its norms learn γ, β."""

    channels: int
    side: int
    stride: int
    affine: bool


class Family(nn.Module):
    """Built from the arguments of its branches, and a site.

    ``forward`` maps one node [1, C, H, W, N] to a list of blocks [rows, C, H', W', N].
    ``places[i]`` is the (block, row) that holds the output of branch i.
    """

    places: list[tuple[int, int]]

    def __init__(self, arguments: Sequence[Any], site: Site) -> None:
        super().__init__()


class Separable(NamedTuple):
    """A depthwise-separable convolution. DARTS applies the undilated ones twice."""

    kernel: Kernel
    twice: bool


class Convolutions(Family):
    def __init__(self, arguments: Sequence[Separable], site: Site) -> None:
        super().__init__(arguments, site)
        once = [i for i, conv in enumerate(arguments) if not conv.twice]
        twice = [i for i, conv in enumerate(arguments) if conv.twice]

        def layer(branches: list[int], side: int, stride: int) -> ConvNorm:
            width = site.channels
            depthwise = Depthwise([arguments[i].kernel for i in branches], width, side, stride)
            return ConvNorm(len(branches), width, width, site.affine, depthwise)

        self.first = layer(once + twice, site.side, site.stride)
        self.second = layer(twice, strided(site.side, site.stride), 1) if twice else None
        self.sizes = [len(once), len(twice)]
        self.places = [
            (1, twice.index(i)) if conv.twice else (0, once.index(i))
            for i, conv in enumerate(arguments)
        ]

    def forward(self, x: Tensor) -> list[Tensor]:
        done, halfway = self.first(x).split(self.sizes)
        return [done, self.second(halfway)] if self.second else [done]


class Pools(Family):
    """3×3 pooling and a norm. They have no weights, so the edges from one node share them."""

    def __init__(self, arguments: Sequence[Callable[..., Tensor]], site: Site) -> None:
        super().__init__(arguments, site)
        self.pools = list(dict.fromkeys(arguments))
        self.stride = site.stride
        self.norm = Norm(len(self.pools), site.channels, affine=False)
        self.places = [(0, self.pools.index(pool)) for pool in arguments]

    def forward(self, x: Tensor) -> list[Tensor]:
        images = x.squeeze(0).movedim(3, 1)  # C channels-last images, whose channels are the ROIs
        y = torch.stack([pool(images, 3, self.stride, 1).movedim(1, 3) for pool in self.pools])
        return [self.norm(y.flatten(2)).view_as(y)]


class Skips(Family):
    """The identity or, where the grid halves, DARTS's factorized reduction."""

    def __init__(self, arguments: Sequence[None], site: Site) -> None:
        super().__init__(arguments, site)
        self.reduce = None
        if site.stride > 1:
            self.reduce = FactorizedReduce(
                len(arguments), site.channels, site.channels, site.affine
            )
        self.places = [(0, i if self.reduce else 0) for i in range(len(arguments))]

    def forward(self, x: Tensor) -> list[Tensor]:
        return [self.reduce(x.relu()) if self.reduce else x]


class FactorizedReduce(nn.Module):
    """Halves the grid: half of the channels read its even positions, and half its odd ones.

    An odd grid has one odd row and column too few, and reads zeros there.
    """

    def __init__(self, branches: int, in_channels: int, out_channels: int, affine: bool) -> None:
        super().__init__()
        self.branches = branches
        self.halves = ConvNorm(2, in_channels, branches * out_channels // 2, affine)

    def forward(self, x: Tensor) -> Tensor:
        """[1, C, H, W, N] → [B, C', H', W', N]"""
        odd = x.shape[2] % 2
        x = F.pad(x, (0, 0, 0, odd, 0, odd)).squeeze(0)
        blocks = x.unflatten(1, (-1, 2)).unflatten(3, (-1, 2))  # [C, H', 2, W', 2, N]
        y = self.halves(blocks.diagonal(dim1=2, dim2=4).movedim(4, 0).contiguous())
        return y.unflatten(1, (self.branches, -1)).transpose(0, 1).flatten(1, 2)


class Operation(NamedTuple):
    family: type[Family]
    argument: Any = None


OPERATIONS = {
    "max_pool_3x3": Operation(Pools, F.max_pool2d),
    "avg_pool_3x3": Operation(Pools, partial(F.avg_pool2d, count_include_pad=False)),
    "skip_connect": Operation(Skips),
    "sep_conv_3x3": Operation(Convolutions, Separable(Kernel(3), twice=True)),
    "sep_conv_5x5": Operation(Convolutions, Separable(Kernel(5), twice=True)),
    "dil_conv_3x3": Operation(Convolutions, Separable(Kernel(3, dilation=2), twice=False)),
    "dil_conv_5x5": Operation(Convolutions, Separable(Kernel(5, dilation=2), twice=False)),
}
# The columns of an alpha table. "none" computes nothing: it only takes its share of the softmax.
CANDIDATES = (*OPERATIONS, "none")
