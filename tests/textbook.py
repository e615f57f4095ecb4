"""DARTS as its paper describes it, one ordinary PyTorch layer at a time.

The tests hold the matrix form to this twin, and the benchmarks time it against this twin.
"""

import torch
from torch import nn
from torch.nn import functional as F

NAMES = [
    "max_pool_3x3",
    "avg_pool_3x3",
    "skip_connect",
    "sep_conv_3x3",
    "sep_conv_5x5",
    "dil_conv_3x3",
    "dil_conv_5x5",
    "none",
]


def separable(c, size, stride, dilation, affine):
    return nn.Sequential(
        nn.ReLU(),
        nn.Conv2d(c, c, size, stride, size // 2 * dilation, dilation, groups=c, bias=False),
        nn.Conv2d(c, c, 1, bias=False),
        nn.BatchNorm2d(c, affine=affine),
    )


def pointwise(c_in, c_out, affine):
    conv = nn.Conv2d(c_in, c_out, 1, bias=False)
    return nn.Sequential(nn.ReLU(), conv, nn.BatchNorm2d(c_out, affine=affine))


class Reduce(nn.Module):
    def __init__(self, c_in, c_out, affine):
        super().__init__()
        self.even = nn.Conv2d(c_in, c_out // 2, 1, 2, bias=False)
        self.odd = nn.Conv2d(c_in, c_out // 2, 1, 2, bias=False)
        self.norm = nn.BatchNorm2d(c_out, affine=affine)

    def forward(self, x):
        x = x.relu()
        shifted = F.pad(x[:, :, 1:, 1:], (0, 1, 0, 1))
        return self.norm(torch.cat([self.even(x), self.odd(shifted)], 1))


def operation(name, c, stride, affine):
    size = int(name[-1]) if name[-1].isdigit() else None
    if name.startswith("sep"):
        return nn.Sequential(
            separable(c, size, stride, 1, affine), separable(c, size, 1, 1, affine)
        )
    if name.startswith("dil"):
        return nn.Sequential(separable(c, size, stride, 2, affine))
    if name == "skip_connect":
        return nn.Identity() if stride == 1 else Reduce(c, c, affine)
    if name == "max_pool_3x3":
        pool = nn.MaxPool2d(3, stride, 1)
    else:
        pool = nn.AvgPool2d(3, stride, 1, count_include_pad=False)
    return nn.Sequential(pool, nn.BatchNorm2d(c, affine=False))


class Cell(nn.Module):
    def __init__(self, c_0, c_1, c, reduction, after_reduction, nodes):
        super().__init__()
        affine = nodes is not None
        if nodes is None:  # "none" adds zeros, so a fair baseline does not compute it
            nodes = [[(name, i) for i in range(j + 2) for name in NAMES[:-1]] for j in range(4)]
        self.nodes = nodes
        first = Reduce if after_reduction else pointwise
        self.preprocess = nn.ModuleList([first(c_0, c, affine), pointwise(c_1, c, affine)])
        self.ops = nn.ModuleList(
            nn.ModuleList(
                operation(name, c, 2 if reduction and i < 2 else 1, affine) for name, i in node
            )
            for node in nodes
        )

    def forward(self, s_0, s_1, weights):
        states = [self.preprocess[0](s_0), self.preprocess[1](s_1)]
        edge = 0
        for node, ops in zip(self.nodes, self.ops, strict=True):
            total = None
            for (name, i), op in zip(node, ops, strict=True):
                y = op(states[i])
                if weights is not None:
                    y = weights[edge + i, NAMES.index(name)] * y
                total = y if total is None else total + y
            edge += len(states)
            states.append(total)
        return torch.cat(states[2:], 1)


class Network(nn.Module):
    """Takes the arguments of ``CellNetwork``."""

    def __init__(self, in_channels, side, stem_channels, cells, genotype=None):
        super().__init__()
        conv = nn.Conv2d(in_channels, stem_channels, 3, padding=1, bias=False)
        self.stem = nn.Sequential(conv, nn.BatchNorm2d(stem_channels))
        self.kinds = [kind for kind, _ in cells]
        self.cells = nn.ModuleList()
        c_0, c_1, after_reduction = stem_channels, stem_channels, False
        for kind, c in cells:
            nodes = genotype[kind] if genotype else None
            self.cells.append(Cell(c_0, c_1, c, kind == "reduction", after_reduction, nodes))
            c_0, c_1, after_reduction = c_1, 4 * c, kind == "reduction"
        self.alphas = nn.ParameterDict(
            {} if genotype else {kind: 1e-3 * torch.randn(14, 8) for kind in self.kinds}
        )

    def forward(self, x):
        s_0 = s_1 = self.stem(x)
        for kind, cell in zip(self.kinds, self.cells, strict=True):
            weights = self.alphas[kind].softmax(1) if self.alphas else None
            s_0, s_1 = s_1, cell(s_0, s_1, weights)
        return s_1.relu()


def pair_up(fast, twin):
    """Yield the matching parts of the twin and the matrix form, each as (tensor, index)."""

    def norms(plain, ours, index, part=slice(None)):
        for name in ["running_mean", "running_var"] + ["weight", "bias"] * plain.affine:
            yield (getattr(plain, name), part), (getattr(ours, name), index)

    def whole(plain, ours, index=slice(None)):
        yield (plain, slice(None)), (ours, index)

    def unit(plain, ours, row):
        if ours.depthwise:
            taps = plain[1].weight[0].numel()
            yield from whole(plain[1].weight, ours.depthwise.weight, (row, ..., slice(taps)))
        yield from whole(plain[-2].weight, ours.weight, row)
        yield from norms(plain[-1], ours.norm, row)

    def reduce(plain, ours, row):
        half = plain.even.out_channels
        for i, conv in enumerate([plain.even, plain.odd]):
            index = (i, slice(row * half, (row + 1) * half))
            yield from whole(conv.weight, ours.halves.weight, index)
            yield from norms(plain.norm, ours.halves.norm, index, slice(i * half, (i + 1) * half))

    def branch(name, plain, family, block, row):
        if "conv" in name:
            yield from unit(plain[0], family.first, row + block * family.sizes[0])
            if block:
                yield from unit(plain[1], family.second, row)
        elif "pool" in name:
            yield from norms(plain[1], family.norm, row)
        elif isinstance(plain, Reduce):
            yield from reduce(plain, family.reduce, row)

    yield from whole(twin.stem[0].weight, fast.stem.conv.weight)
    yield from norms(twin.stem[1], fast.stem.norm, 0)
    for kind in twin.alphas:
        yield from whole(twin.alphas[kind], fast.alphas[kind])
    for plain_cell, cell in zip(twin.cells, fast.cells, strict=True):
        for source in range(5):
            if source < 2:
                plain = plain_cell.preprocess[source]
                copy = reduce if isinstance(plain, Reduce) else unit
                yield from copy(plain, cell.preprocess[source], 0)
            for bundle in cell.bundles(source):
                for (node, _, name), place in bundle.placed():
                    position = plain_cell.nodes[node].index((name, source))
                    yield from branch(name, plain_cell.ops[node][position], bundle.family, *place)


@torch.no_grad()
def copy_weights(fast, twin):
    for (plain, part), (ours, index) in pair_up(fast, twin):
        plain[part] = ours[index].reshape(plain[part].shape)
