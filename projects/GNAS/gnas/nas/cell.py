"""DARTS cells, for the search (every operation on every edge) and for one genotype."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gnas.nas.genotype import EDGES, INPUTS, NODES, Nodes
from gnas.nas.layers import ConvNorm, strided
from gnas.nas.operations import CANDIDATES, OPERATIONS, FactorizedReduce, Family, Site


class Branch(NamedTuple):
    """One operation on the edge from a state to a node."""

    node: int
    source: int
    name: str


class Shape(NamedTuple):
    channels: int
    side: int


class Bundle(nn.Module):
    """The branches of one family that leave one state."""

    def __init__(self, family: type[Family], branches: list[Branch], site: Site) -> None:
        super().__init__()
        self.branches = branches
        self.family = family([OPERATIONS[branch.name].argument for branch in branches], site)

    def placed(self) -> list[tuple[Branch, tuple[int, int]]]:
        return list(zip(self.branches, self.family.places, strict=True))


class Cell(nn.Module):
    """What both kinds of cell share: two inputs brought to one width, and bundles of branches.

    As soon as a state is complete, all of the branches that leave it are computed together.
    Whatever reads a cell starts with ReLU, so a cell's output has had it, as have its inputs.
    """

    def __init__(
        self,
        branches: Sequence[Branch],
        inputs: tuple[Shape, Shape],
        channels: int,
        stride: int,
        affine: bool,
    ) -> None:
        super().__init__()
        side = inputs[1].side
        self.output_shape = Shape(NODES * channels, strided(side, stride))
        self.preprocess = nn.ModuleList(
            (ConvNorm if x.side == side else FactorizedReduce)(1, x.channels, channels, affine)
            for x in inputs
        )
        self.leaving = nn.ModuleList()
        for source in range(INPUTS + NODES - 1):
            site = Site(channels, side, stride, affine)
            if source >= INPUTS:
                site = site._replace(side=self.output_shape.side, stride=1)
            families = defaultdict(list)
            for branch in branches:
                if branch.source == source:
                    families[OPERATIONS[branch.name].family].append(branch)
            self.leaving.append(nn.ModuleList(Bundle(*item, site) for item in families.items()))

    def bundles(self, source: int) -> list[Bundle]:
        return list(self.leaving[source].children())  # type: ignore[arg-type]


class FixedCell(Cell):
    """The cell of a genotype: each node is the sum of its two branches (Equation 1)."""

    def __init__(
        self, nodes: Nodes, inputs: tuple[Shape, Shape], channels: int, stride: int
    ) -> None:
        branches = [
            Branch(node, source, name) for node, pair in enumerate(nodes) for name, source in pair
        ]
        super().__init__(branches, inputs, channels, stride, affine=True)

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        """Two of [1, C, H, W, N] → [1, 4C', H', W', N]"""
        terms: list[list[Tensor]] = [[] for _ in range(NODES)]
        nodes: list[Tensor] = []
        for source in range(INPUTS + NODES - 1):
            x = self.preprocess[source](inputs[source]) if source < INPUTS else nodes[-1]
            for bundle in self.bundles(source):
                blocks = [block.split(1) for block in bundle.family(x)]
                for branch, (block, row) in bundle.placed():
                    terms[branch.node].append(blocks[block][row])
            if source >= INPUTS - 1:
                nodes.append(torch.add(*terms[len(nodes)]))
        return torch.cat(nodes, dim=1).relu_()


class SearchCell(Cell):
    """The relaxed cell: n_j = Σ_i Σ_k α_k^(i,j) o_k(n_i) (Equation 3).

    The sum is a matrix product too: [open nodes, rows] × [rows, features] for each block of
    outputs, where the small matrix holds the α of the branch that joins each row to each node.
    """

    alpha_index: Tensor

    def __init__(self, inputs: tuple[Shape, Shape], channels: int, stride: int) -> None:
        branches = [Branch(*edge, name) for edge in EDGES for name in OPERATIONS]
        # No γ or β, which would blur what the alphas mean.
        super().__init__(branches, inputs, channels, stride, affine=False)
        tables = [
            table
            for source in range(len(self.leaving))
            for bundle in self.bundles(source)
            for table in self._alpha_tables(bundle)
        ]
        self.table_sizes = [table.numel() for table in tables]
        self.register_buffer("alpha_index", torch.cat([t.flatten() for t in tables]), False)

    @staticmethod
    def _alpha_tables(bundle: Bundle) -> list[Tensor]:
        """For each block, [open nodes, rows]: 1 + the flat index of the α there, or 0 for none."""
        first = min(branch.node for branch in bundle.branches)
        rows: dict[int, int] = defaultdict(int)
        for block, row in bundle.family.places:
            rows[block] = max(rows[block], row + 1)
        tables = [torch.zeros(NODES - first, rows[b], dtype=torch.long) for b in sorted(rows)]
        for (node, source, name), (block, row) in bundle.placed():
            index = EDGES.index((node, source)) * len(CANDIDATES) + CANDIDATES.index(name)
            tables[block][node - first, row] = 1 + index
        return tables

    def forward(self, inputs: Sequence[Tensor], alphas: Tensor) -> Tensor:
        """Two of [1, C, H, W, N], and alphas [14, 8] before the softmax → [1, 4C', H', W', N]"""
        weights = F.pad(alphas.softmax(1).flatten(), (1, 0)).gather(0, self.alpha_index)
        tables = iter(weights.to(inputs[0].dtype).split(self.table_sizes))
        nodes: list[Tensor] = []
        sums = None  # of the nodes that are still open, [nodes, features]
        for source in range(len(self.leaving)):
            x = self.preprocess[source](inputs[source]) if source < INPUTS else nodes[-1]
            for bundle in self.bundles(source):
                for block in bundle.family(x):
                    table, rows = next(tables).view(-1, len(block)), block.flatten(1)
                    sums = table @ rows if sums is None else torch.addmm(sums, table, rows)
            if source >= INPUTS - 1:
                assert sums is not None
                node, sums = sums.split([1, len(sums) - 1])
                nodes.append(node.view(1, *block.shape[1:]))
        return torch.cat(nodes, dim=1).relu_()
