"""Finding initial weights, and loading them whole or not at all."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import timm
from detectron2.config import CfgNode
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from gnas.modeling.backbone import below_fpn
from gnas.modeling.baselines.variants import fit_to_variant
from gnas.modeling.box_head import cell_kinds, genotype_of
from gnas.modeling.head_weights import copy_predictor_rows
from gnas.modeling.timm_models import TimmFeatures
from gnas.modeling.timm_stages import TimmStages
from gnas.nas.genotype import parse
from recipnorm.common.errors import UserError
from recipnorm.common.log import logger
from recipnorm.common.storage import load_tensors

State = dict[str, Tensor]

# From the names in torchvision's and timm's ResNets to Detectron2's, in this order.
_RENAMES = [
    (r"^(conv1|bn1)\.", r"stem.\1."),
    *((f"^layer{stage}", f"res{stage + 1}") for stage in range(1, 5)),
    (r"bn(\d)\.", r"conv\1.norm."),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
]


def load_initial_weights(model: nn.Module, cfg: CfgNode, class_names: Sequence[str] = ()) -> None:
    """``MODEL.WEIGHTS`` and, unless those are a whole detector's, ``MODEL.TIMM.WEIGHTS``.

    Args:
        class_names: the model's. A detector's predictor is matched to them by name.
    """
    body, state = below_fpn(model.backbone), {}
    unused = isinstance(body, TimmStages) and cfg.MODEL.WEIGHTS.startswith("timm/")
    if cfg.MODEL.WEIGHTS and not unused:
        contents = _read_file(find_weights(cfg.MODEL.WEIGHTS))
        state = _get_state_dict(contents)
        initialize(model, cfg, state, cfg.MODEL.WEIGHTS)
        if is_detector(state):
            _initialize_roi_heads(model.get_submodule("roi_heads"), cfg, contents, class_names)
    if hasattr(body, "timm") and cfg.MODEL.TIMM.WEIGHTS and not is_detector(state):
        _initialize_timm(body.timm, cfg.MODEL.TIMM.WEIGHTS)


def _initialize_timm(features: TimmFeatures, origin: str) -> None:
    if origin == "hub":
        origin = getattr(timm.get_pretrained_cfg(features.name), "hf_hub_id", None) or ""
        if not origin.startswith("timm/"):
            raise UserError(f"timm hosts no weights of {features.name}: set MODEL.TIMM.WEIGHTS")
    stored = read_weights(find_weights(origin, "MODEL.TIMM.WEIGHTS"))
    state = features.pretrained_state(stored, origin)
    for name, value in features.net.state_dict().items():
        if ".parametrizations." in name:  # LoRA's own factors, or the weight that they add to
            plain = name.replace("parametrizations.", "").removesuffix(".original")
            state[name] = state.pop(plain, value)
    load_whole(features.net, state, origin)


def find_weights(name: str, key: str = "MODEL.WEIGHTS") -> Path:
    """A local file, or that of "timm/<model>" on the Hugging Face hub, fetched once."""
    if (path := Path(name).expanduser()).is_file():
        return path
    if not name.startswith("timm/"):
        raise UserError(f"{key}: {name} is neither a file nor a name like timm/resnet50")
    try:
        cached = try_to_load_from_cache(name, "model.safetensors")
        return Path(
            cached if isinstance(cached, str) else hf_hub_download(name, "model.safetensors")
        )
    except Exception as error:  # the hub's client passes on those of its HTTP library
        raise UserError(
            f"{key}: cannot fetch {name} from huggingface.co ({type(error).__name__}); "
            "check the name and the network, or give a local file"
        ) from None


def read_weights(path: Path) -> State:
    return _get_state_dict(_read_file(path))


def _read_file(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        try:
            return load_file(path)
        except SafetensorError as error:
            raise UserError(f"{path}: damaged: {error}") from None
    return load_tensors(path)


def _get_state_dict(contents: dict[str, Any]) -> State:
    state = contents.get("model", contents.get("state_dict", contents))
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def initialize(model: nn.Module, cfg: CfgNode, state: State, origin: str) -> None:
    """Start a detector from an ImageNet ResNet, or from another detector's backbone and RPN."""
    if is_detector(state):
        for name in ("backbone", "proposal_generator"):
            load_whole(model.get_submodule(name), _select_prefix(state, name), origin)
        return
    body = below_fpn(model.backbone)
    if isinstance(body, TimmStages):
        raise UserError(f"{origin} is no detector: give a timm model's file as MODEL.TIMM.WEIGHTS")
    resnet = getattr(body, "resnet", body)
    if "conv1.weight" in state:
        _check_torchvision_conventions(cfg, origin)
    renamed = {}
    for name, value in state.items():
        for pattern, replacement in _RENAMES:
            name = re.sub(pattern, replacement, name)
        # The classifier, and any stage after the last one that the detector uses, are left out.
        if name.split(".")[0] in dict(resnet.named_children()):
            renamed[name] = value
    load_whole(resnet, fit_to_variant(resnet, renamed), origin)


def is_detector(state: State) -> bool:
    return any(name.startswith("backbone.") for name in state)


def _select_prefix(state: State, prefix: str) -> State:
    return {k.removeprefix(f"{prefix}."): v for k, v in state.items() if k.startswith(f"{prefix}.")}


def _initialize_roi_heads(
    heads: nn.Module, cfg: CfgNode, contents: dict[str, Any], class_names: Sequence[str]
) -> None:
    """Keep the box head if it is the same network, and the predictor's rows by class name."""
    origin, stored = cfg.MODEL.WEIGHTS, _select_prefix(_get_state_dict(contents), "roi_heads")

    def without_predictor(state: State) -> State:
        return {name: x for name, x in state.items() if not name.startswith("box_predictor.")}

    def get_shapes(state: State) -> dict[str, Any]:
        return {name: x.shape for name, x in without_predictor(state).items()}

    # Cells with other edges can have the same shapes.
    genotype, stored_genotype = genotype_of(cfg, cell_kinds(cfg)), contents.get("genotype")
    is_same_genotype = not stored_genotype or parse(stored_genotype, stored_genotype) == genotype
    if not is_same_genotype or get_shapes(stored) != get_shapes(heads.state_dict()):
        logger.info(f"The box head is not that of {origin}, and starts afresh.")
        return
    heads.load_state_dict(without_predictor(stored), strict=False)
    kept = []
    for name, predictor in heads.named_modules():  # a cascade has several
        if name.startswith("box_predictor") and hasattr(predictor, "cls_score"):
            state, stored_names = _select_prefix(stored, name), contents.get("class_names", ())
            kept = copy_predictor_rows(predictor, state, stored_names, class_names)
    new = [name for name in class_names if name not in kept]
    logger.info(f"Keeping the box head of {origin}. New classes: {', '.join(new) or 'none'}.")


def _check_torchvision_conventions(cfg: CfgNode, origin: str) -> None:
    """Under Detectron2's defaults these weights would load, and give wrong features."""
    resnet = cfg.MODEL.RESNETS
    if resnet.STRIDE_IN_1X1 and resnet.DEPTH >= 50:
        raise UserError(f"{origin} needs MODEL.RESNETS.STRIDE_IN_1X1 False")
    if cfg.INPUT.FORMAT != "RGB" or min(cfg.MODEL.PIXEL_STD) < 2:
        raise UserError(f"{origin} needs INPUT.FORMAT RGB, and ImageNet's PIXEL_MEAN and PIXEL_STD")


def load_whole(module: nn.Module, state: Mapping[str, Tensor], origin: str) -> None:
    """Load every tensor of the module from the state, and leave none of the state unused."""
    own = module.state_dict()
    problems = [
        f"{name} is {list(value.shape)} there and {list(own[name].shape)} here"
        for name, value in state.items()
        if name in own and value.shape != own[name].shape
    ]
    if not problems:
        missing, unexpected = module.load_state_dict(state, strict=False)
        problems += [f"{name} is missing" for name in missing]
        # A frozen norm has no use for BatchNorm's step count.
        problems += [f"{name} is left over" for name in unexpected if "num_batches" not in name]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise UserError(f"{origin} does not fit the model: {problems[0]}{more}")
