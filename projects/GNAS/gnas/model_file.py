"""``model_final.pth``: a detector's weights with everything that is needed to rebuild it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.modeling import build_model
from torch import Tensor, nn

from gnas.config import Settings, assign
from gnas.evaluation.limits import DEFAULT_LIMIT, fit_limits_to_data
from gnas.modeling.box_head import cell_kinds, with_genotype
from gnas.modeling.weights import load_whole
from gnas.nas.genotype import Genotype, parse
from recipnorm.common.errors import UserError
from recipnorm.common.storage import load_tensors, save_tensors

FORMAT_VERSION = 2
# These give the weights their meaning without changing any shape, so a config that differed in
# them would score a wrong model without complaint. They always come from the model's file.
_TRAINED_WITH = (
    "INPUT.FORMAT",
    "MODEL.ANCHOR_GENERATOR.",
    "MODEL.DANN.",
    "MODEL.FPN.FUSE_TYPE",
    "MODEL.FPN.NORM",
    "MODEL.G_LOSS.",
    "MODEL.GNAS.AUTHORS_HEAD.",
    "MODEL.PIXEL_",
    "MODEL.RESNETS.NORM",
    "MODEL.RESNETS.RES5_DILATION",
    "MODEL.RESNETS.STRIDE_IN_1X1",
    "MODEL.RESNETS.VARIANT",
    "MODEL.BACKBONE.FREEZE_AT",
    "MODEL.RN.",
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS",
    "MODEL.ROI_BOX_HEAD.POOLER_",
    "MODEL.ROI_HEADS.IN_FEATURES",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    "MODEL.RPN.BBOX_REG_WEIGHTS",
    "MODEL.RPN.IN_FEATURES",
    "MODEL.TIMM.NAME",
    "MODEL.TIMM.STRIDE",
)


def migrate_settings(settings: Settings) -> Settings:
    """Add the keys that a stored config lacks, where it ran with other than their defaults."""
    if settings.get("MODEL.ROI_BOX_HEAD.NAME") != "AuthorsCellHead":
        return settings
    prefix = "MODEL.GNAS.AUTHORS_HEAD"
    return {f"{prefix}.NODE_CHANNELS": 32, f"{prefix}.CONV_BIAS": True} | settings


@dataclass
class ModelFile:
    """Each field is a key of the file, beside "format_version". Format 1 lacks those with defaults.

    Attributes:
        model: the state dict.
        config: by full key, such as "SOLVER.BASE_LR".
        trained_on: the labelled datasets behind the weights, a parent model's included.
        adapted_on: likewise, a digest of each unlabelled target image.
        training_fingerprint: recognises the labelled images' names and their boxes.
        training_images: a hash of the pixels of each labelled image, a parent model's included.
        unlabelled_images: likewise, of each unlabelled target image.
        input_hashes: of the "labelled" data, the "unlabelled" data and each file of initial
            weights, by its config key.
        training_version: of the training code. See ``TRAINING_VERSION``.
        ignored_classes: those that the run's datasets have, and that it left out.
        dataset_paths: the absolute path of each evaluation dataset that the config gives by path.
        detection_limit: the detections per image that the training data needs.
    """

    model: dict[str, Tensor]
    config: Settings
    genotype: Genotype | None
    class_names: list[str]
    trained_on: list[str]
    adapted_on: list[str]
    training_fingerprint: str
    training_images: list[str] = field(default_factory=list)
    unlabelled_images: list[str] = field(default_factory=list)
    input_hashes: dict[str, str] = field(default_factory=dict)
    training_version: int = 1
    ignored_classes: list[str] = field(default_factory=list)
    dataset_paths: dict[str, str] = field(default_factory=dict)
    detection_limit: int = DEFAULT_LIMIT

    @property
    def protocol(self) -> str:
        return "adaptation" if self.adapted_on else "source-only"

    def build(self, cfg: CfgNode, origin: str = "the model") -> tuple[CfgNode, nn.Module]:
        """The detector, ready for inference under this config, and the config as completed."""
        if set(cell_kinds(cfg)) != set(self.genotype or ()):
            theirs, ours = self.config["MODEL.ROI_BOX_HEAD.NAME"], cfg.MODEL.ROI_BOX_HEAD.NAME
            raise UserError(f"{origin} does not fit the model: its head is {theirs}, not {ours}")
        cfg = with_genotype(cfg, self.genotype)
        for key, value in self.config.items():
            if key.startswith(_TRAINED_WITH):
                assign(cfg, key, value)
        fit_limits_to_data(cfg, self.detection_limit)
        model = build_model(cfg)
        load_whole(model, self.model, origin)
        return cfg, model.eval()

    def save(self, path: Path) -> None:
        save_tensors({"format_version": FORMAT_VERSION, **vars(self)}, path)

    @classmethod
    def load(cls, path: Path) -> "ModelFile":
        if not path.is_file():
            raise UserError(f"{path}: no such model file")
        state: dict[str, Any] = load_tensors(path)
        version = state.pop("format_version", None)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise UserError(f"{path}: saved in format {version} by a later gnas; please upgrade")
        try:
            file = cls(**state)
            file.config = migrate_settings(file.config)
            file.genotype = file.genotype and parse(file.genotype, file.genotype)
        except (TypeError, ValueError, AttributeError):
            raise UserError(f"{path}: not a trained detector, such as model_final.pth") from None
        return file
