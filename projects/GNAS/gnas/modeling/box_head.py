"""The searchable box heads, for ``MODEL.ROI_BOX_HEAD.NAME``."""

from collections.abc import Collection
from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY
from torch import Tensor, nn

from gnas.nas.genotype import Genotype, load_genotype, parse, random_genotype
from gnas.nas.network import CellNetwork

# A node sums two normalised branches, and the predictor reads thousands of them. At their own
# scale its first updates would overshoot.
OUTPUT_SCALE = 0.25


def genotype_of(cfg: CfgNode, kinds: Collection[str]) -> Genotype | None:
    """The cells that ``MODEL.GNAS.GENOTYPE`` stands for, or None where they are to be searched."""
    value = cfg.MODEL.GNAS.GENOTYPE
    if isinstance(value, dict):
        return parse(value, kinds)
    if value == "random":
        return parse(random_genotype(max(cfg.SEED, 0)), kinds)
    return load_genotype(value, kinds) if value not in ("", "search") else None


def with_genotype(cfg: CfgNode, genotype: Genotype | None) -> CfgNode:
    """A copy of the config that builds this genotype, with no file in between."""
    cfg = cfg.clone()
    cfg.MODEL.GNAS["GENOTYPE"] = genotype or ""
    return cfg


@ROI_BOX_HEAD_REGISTRY.register()
class CellHead(nn.Module):
    """The paper's head: a stem, a normal cell and a reduction cell on the pooled ROI.

    Args:
        channels: C. The stem has 3C channels, the cells' nodes C and 2C.
        genotype: None gives the supernet.
    """

    kinds: tuple[str, ...] = ("normal", "reduction")

    @configurable
    def __init__(
        self, input_shape: ShapeSpec, *, channels: int = 36, genotype: Genotype | None = None
    ) -> None:
        super().__init__()
        cells = [("normal", channels), ("reduction", 2 * channels)]
        self.network = CellNetwork(
            input_shape.channels, input_shape.height, 3 * channels, cells, genotype
        )
        width, side = self.network.output_shape
        self.output_shape = ShapeSpec(channels=width * side * side)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "input_shape": input_shape,
            "channels": cfg.MODEL.GNAS.CHANNELS,
            "genotype": genotype_of(cfg, cls.kinds),
        }

    def forward(self, x: Tensor) -> Tensor:
        """[N, C, H, W] → [N, features]"""
        return self.network(x).flatten(1) * OUTPUT_SCALE


@ROI_BOX_HEAD_REGISTRY.register()
class AuthorsCellHead(nn.Module):
    """The head in the authors' code, which is not the paper's.

    Two FC layers, whose output is read as 64×4×4; a stem; two reduction cells that share their
    alphas; and a 3×3 convolution to 256 channels.

    Args:
        channels: C. The stem has 3C channels.
        node_channels: of the first cell's nodes. The second cell's have twice as many.
        conv_bias: whether the last convolution has a bias.
    """

    kinds = ("reduction",)

    @configurable
    def __init__(
        self,
        input_shape: ShapeSpec,
        *,
        channels: int = 36,
        node_channels: int = 128,
        conv_bias: bool = False,
        genotype: Genotype | None = None,
    ) -> None:
        super().__init__()
        self.fc = nn.Sequential(
            nn.Flatten(),
            nn.Linear(input_shape.channels * input_shape.height * input_shape.width, 1024),
            nn.ReLU(),
            nn.Linear(1024, 1024),
            nn.ReLU(),
            nn.Unflatten(1, (64, 4, 4)),
        )
        cells = [("reduction", node_channels), ("reduction", 2 * node_channels)]
        self.network = CellNetwork(64, 4, 3 * channels, cells, genotype)
        self.conv = nn.Conv2d(self.network.output_shape.channels, 256, 3, padding=1, bias=conv_bias)
        self.output_shape = ShapeSpec(channels=256)

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: ShapeSpec) -> dict[str, Any]:
        return {
            "input_shape": input_shape,
            "channels": cfg.MODEL.GNAS.CHANNELS,
            "node_channels": cfg.MODEL.GNAS.AUTHORS_HEAD.NODE_CHANNELS,
            "conv_bias": cfg.MODEL.GNAS.AUTHORS_HEAD.CONV_BIAS,
            "genotype": genotype_of(cfg, cls.kinds),
        }

    def forward(self, x: Tensor) -> Tensor:
        """[N, C, H, W] → [N, 256]"""
        return self.conv(self.network(self.fc(x))).flatten(1)


def cell_kinds(cfg: CfgNode) -> tuple[str, ...]:
    """The kinds of cell in the config's head: none for a head that cannot be searched."""
    return getattr(ROI_BOX_HEAD_REGISTRY.get(cfg.MODEL.ROI_BOX_HEAD.NAME), "kinds", ())
