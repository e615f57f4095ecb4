"""A run's initial model, and what it takes over from a detector in ``MODEL.WEIGHTS``."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import nn

from gnas.config import Settings, default_config, flatten, is_same_value, read_layered_settings
from gnas.modeling.box_head import cell_kinds
from gnas.modeling.weights import State, initialize, is_detector, load_initial_weights, read_weights
from gnas.nas.genotype import Genotype, parse
from recipnorm.common.errors import UserError
from recipnorm.common.storage import load_tensors

WEIGHT_KEYS = ("MODEL.WEIGHTS", "MODEL.TIMM.WEIGHTS")
# A detector's weights are only right under these, and no tensor's shape shows a difference.
_CONVENTION_KEYS = (
    "INPUT.FORMAT",
    "MODEL.PIXEL_MEAN",
    "MODEL.PIXEL_STD",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS",
    "MODEL.ANCHOR_GENERATOR.OFFSET",
    "MODEL.ANCHOR_GENERATOR.SIZES",
    "MODEL.FPN.FUSE_TYPE",
    "MODEL.RESNETS.RES5_DILATION",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.TIMM.NAME",
    "MODEL.TIMM.STRIDE",
)


def read_weights_metadata(weights: str) -> dict[str, Any]:
    """What a local PyTorch file holds beside its state dict. Empty for any other weights."""
    path = Path(weights).expanduser()
    state = load_tensors(path) if path.is_file() and path.suffix != ".safetensors" else {}
    return {key: value for key, value in state.items() if key != "model" and "model" in state}


def check_weight_conventions(cfg: CfgNode) -> None:
    """Reject a detector in ``MODEL.WEIGHTS`` that was trained under other conventions."""
    path = Path(cfg.MODEL.WEIGHTS).expanduser()
    if not path.is_file() or not is_detector(read_weights(path)):
        return
    stored, current = flatten(default_config()) | _read_training_settings(path), flatten(cfg)
    changed = [key for key in _CONVENTION_KEYS if not is_same_value(stored[key], current[key])]
    if cfg.MODEL.RESNETS.DEPTH < 50:  # basic blocks have no 1×1 convolution
        changed = [key for key in changed if key != "MODEL.RESNETS.STRIDE_IN_1X1"]
    if changed:
        overrides = " ".join(f"{key} {_format_value(stored[key])}" for key in changed)
        raise UserError(
            f"{path} was trained with other conventions than the config's: set {overrides}"
        )


def _read_training_settings(path: Path) -> Settings:
    if isinstance(settings := read_weights_metadata(str(path)).get("config"), dict):
        return flatten(settings)
    # Detectron2 writes config.yaml beside its checkpoints. Ours is above a phase's.
    directory = path.resolve().parents[1 if path.match("step_*.pth") else 0]
    if not (directory / "config.yaml").is_file():
        raise UserError(
            f"{path} does not say which channel order, pixel statistics and anchors it was trained "
            f"with: save its training config as {directory / 'config.yaml'}"
        )
    return read_layered_settings(directory / "config.yaml")


def _format_value(value: Any) -> str:
    return f"'{value if isinstance(value, str) else json.dumps(value)}'"


def read_parent_genotype(cfg: CfgNode) -> Genotype | None:
    """The cells of the detector in ``MODEL.WEIGHTS``, if it has the config's box head."""
    parent, key = read_weights_metadata(cfg.MODEL.WEIGHTS), "MODEL.ROI_BOX_HEAD.NAME"
    if parent.get("genotype") and parent["config"][key] == cfg.MODEL.ROI_BOX_HEAD.NAME:
        return parse(parent["genotype"], cell_kinds(cfg))
    return None


def build_initial_model(
    cfg: CfgNode, class_names: Sequence[str] = (), last_round: State | None = None
) -> nn.Module:
    model = build_model(cfg)
    if last_round:
        initialize(model, cfg, last_round, "the last round's detector")
    else:
        load_initial_weights(model, cfg, class_names)
    return model
