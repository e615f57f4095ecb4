"""A stem and a stack of cells, on a batch of ROIs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from gnas.nas.cell import FixedCell, SearchCell, Shape
from gnas.nas.genotype import Genotype, initial_alphas
from gnas.nas.layers import Norm


class Stem(nn.Module):
    """A 3×3 convolution, BatchNorm and ReLU, which also move the ROIs innermost."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        self.norm = Norm(1, out_channels, affine=True)

    def forward(self, x: Tensor) -> Tensor:
        """[N, C, H, W] → [1, C', H, W, N]"""
        x = x.contiguous(memory_format=torch.channels_last)
        if self.training:
            rows = _by_position(self.conv(x)).T.contiguous()
            with torch.autocast(x.device.type, enabled=False):
                rows = self.norm(rows.unsqueeze(0)).relu()
        else:
            # The next products read a transposed matrix in place, so it is left as it comes.
            scale, shift = self.norm.folded()
            weight = self.conv.weight * scale.view(-1, 1, 1, 1)
            rows = _by_position(F.conv2d(x, weight, shift.flatten(), padding=1)).relu_().T
        return rows.view(1, -1, *x.shape[2:], x.shape[0])


def _by_position(x: Tensor) -> Tensor:
    """[N, C, H, W] → [HWN, C]"""
    return x.permute(2, 3, 0, 1).flatten(0, 2)


class CellNetwork(nn.Module):
    """The supernet, or with a genotype the network that it describes.

    Args:
        in_channels, side: the input is [N, in_channels, side, side].
        stem_channels: the stem's width.
        cells: the kind ("normal" or "reduction") and width of each cell. Cells of one kind share
            their table of alphas.
    """

    def __init__(
        self,
        in_channels: int,
        side: int,
        stem_channels: int,
        cells: Sequence[tuple[str, int]],
        genotype: Genotype | None = None,
    ) -> None:
        super().__init__()
        self.kinds = [kind for kind, _ in cells]
        self.stem = Stem(in_channels, stem_channels)
        self.cells = nn.ModuleList()
        inputs = (Shape(stem_channels, side),) * 2
        for kind, width in cells:
            layout = (inputs, width, 2 if kind == "reduction" else 1)
            cell = FixedCell(genotype[kind], *layout) if genotype else SearchCell(*layout)
            self.cells.append(cell)
            inputs = (inputs[1], cell.output_shape)
        self.output_shape = inputs[1]
        searched = () if genotype else dict.fromkeys(self.kinds)
        self.alphas = nn.ParameterDict({kind: initial_alphas() for kind in searched})

    def forward(self, x: Tensor) -> Tensor:
        """[N, C, H, W] → [N, C', H', W']"""
        if not len(x):
            channels, side = self.output_shape
            return x.new_zeros(0, channels, side, side)
        inputs = [self.stem(x)] * 2
        # The cells keep the precision that the stem gives them: autocast would undo that on a GPU.
        with torch.autocast(x.device.type, enabled=False):
            for kind, cell in zip(self.kinds, self.cells, strict=True):
                y = cell(inputs, self.alphas[kind]) if self.alphas else cell(inputs)
                inputs = [inputs[1], y]
        return inputs[1].squeeze(0).movedim(3, 0)


def alphas_of(model: nn.Module) -> dict[str, Tensor]:
    """The alpha tables of the supernet inside a model, by kind of cell. Empty if it has none."""
    networks = (module for module in model.modules() if isinstance(module, CellNetwork))
    return {kind: table for network in networks for kind, table in network.alphas.items()}
