"""A whole search step against the textbook head in a stock Detectron2 step."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
from detectron2 import solver
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.layers import ShapeSpec
from detectron2.modeling import ROI_BOX_HEAD_REGISTRY, build_model
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from benchmarks.timing import race
from gnas import load_config
from gnas.data.loader import Batch, TrainingBatches
from gnas.data.scenes import write_scenes
from gnas.engine.datasets import find_datasets
from gnas.engine.phase import PhaseTrainer
from gnas.engine.trainer import search_config
from gnas.modeling.box_head import genotype_of, with_genotype
from gnas.nas.genotype import KINDS
from gnas.runtime import autocast
from tests import textbook

# Each config's overrides, and the height and width of its images.
CONFIGS = {
    "gnas_mini.yaml": ([], (360, 640)),
    "gnas_search.yaml": (["SOLVER.IMS_PER_BATCH", 1], (720, 1280)),
}
STOCK = [
    *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN"),
    *("MODEL.BACKBONE.NAME", "build_resnet_fpn_backbone"),
    *("MODEL.RESNETS.NORM", "FrozenBN"),
    *("MODEL.PROPOSAL_GENERATOR.NAME", "RPN"),
    *("MODEL.ROI_HEADS.NAME", "StandardROIHeads"),
    *("MODEL.ROI_BOX_HEAD.NAME", "TextbookHead"),
]


@ROI_BOX_HEAD_REGISTRY.register()
class TextbookHead(nn.Module):
    def __init__(self, cfg: CfgNode, shape: ShapeSpec) -> None:
        super().__init__()
        width = cfg.MODEL.GNAS.CHANNELS
        cells = [("normal", width), ("reduction", 2 * width)]
        genotype = genotype_of(cfg, KINDS)
        self.network = textbook.Network(shape.channels, shape.height, 3 * width, cells, genotype)
        self.output_shape = ShapeSpec(channels=8 * width * ((shape.height + 1) // 2) ** 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x).flatten(1)


@contextmanager
def prepare_batches(
    name: str, device: str, opts: Sequence[Any], size: tuple[int, int]
) -> Iterator[tuple[Callable[..., CfgNode], TrainingBatches]]:
    """A config factory, and batches of synthetic images of `size`. Nothing is downloaded."""
    opts = [*opts, "MODEL.DEVICE", device, "SOLVER.BASE_LR", 1e-6]

    def config(*more: Any) -> CfgNode:
        cfg = load_config(name, [*opts, *more])
        return with_genotype(search_config(cfg), genotype_of(cfg, KINDS))

    with tempfile.TemporaryDirectory() as root:
        write_scenes(Path(root), train=4, test=1, size=size)
        os.environ["DETECTRON2_DATASETS"] = root
        yield config, TrainingBatches(config(), find_datasets(config(), training=True).train, [0])


def build_finite_model(cfg: CfgNode) -> nn.Module:
    model = build_model(cfg)
    for name, value in model.state_dict().items():
        if name.endswith("conv3.norm.weight"):  # keeps 101 untrained layers finite
            value.fill_(0.1)
    return model


def build_phase_trainer(cfg: CfgNode, batches: TrainingBatches) -> PhaseTrainer:
    return PhaseTrainer(cfg, build_finite_model(cfg), batches, Path("unused"))


def _stock(cfg: CfgNode, batch: Batch) -> SimpleTrainer:
    model = build_finite_model(cfg)
    if cfg.SOLVER.OPTIMIZER == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), cfg.SOLVER.BASE_LR)
    else:
        optimizer = solver.build_optimizer(cfg, model)
    return SimpleTrainer(model, cycle([batch]), optimizer)


def search_step(device: str) -> Iterator[dict[str, Any]]:
    for name in CONFIGS:
        with prepare_batches(name, device, *CONFIGS[name]) as (config, batches), EventStorage():
            batch = batches[0]
            exact = build_phase_trainer(config("SOLVER.AMP.ENABLED", False), batches)
            times = race(
                {
                    "default": partial(build_phase_trainer(config(), batches).run_step, batch),
                    "float32": partial(exact.run_step, batch),
                    "stock": _stock(config(*STOCK), batch).run_step,
                }
            )
        yield {
            "config": name,
            "default s": times["default"],
            "float32 s": times["float32"],
            "stock s": times["stock"],
            "× default": times["stock"] / times["default"],
            "× float32": times["stock"] / times["float32"],
        }


def step_shares(device: str) -> Iterator[dict[str, Any]]:
    """Each part's percentage of a default search step, forward and backward."""
    for name in CONFIGS:
        with prepare_batches(name, device, *CONFIGS[name]) as (config, batches), EventStorage():
            trainer = build_phase_trainer(config(), batches)
            times = race(
                {**_parts(trainer, batches[0]), "loading": partial(batches.__getitem__, 0)}
            )
        step = times.pop("step") + times["loading"]
        times["rest"] = step - sum(times.values())
        yield {"config": name} | {part: 100 * seconds / step for part, seconds in times.items()}


def _parts(trainer: PhaseTrainer, batch: Batch) -> dict[str, Callable[[], object]]:
    """Each part by itself, on the inputs that it had in a step."""
    model: Any = trainer.model
    modules = {
        "backbone and FPN": model.backbone,
        "RPN": model.proposal_generator,
        "ROIAlign": model.roi_heads.box_pooler,
        "cell head": model.roi_heads.box_head,
    }
    inputs = {}
    hooks = [m.register_forward_pre_hook(inputs.__setitem__) for m in modules.values()]
    trainer.run_step(batch)
    for hook in hooks:
        hook.remove()

    def cut(value: Any) -> Any:
        return (
            value.detach().requires_grad_(value.requires_grad) if torch.is_tensor(value) else value
        )

    def run(module: nn.Module) -> None:
        with autocast(trainer.cfg):
            outputs = tree_leaves(module(*tree_map(cut, inputs[module])))
        outputs = [y for y in outputs if torch.is_tensor(y)]
        torch.autograd.backward(outputs, [torch.ones_like(y) for y in outputs])
        module.zero_grad()

    parts = {name: partial(run, module) for name, module in modules.items()}
    return parts | {"step": partial(trainer.run_step, batch)}
