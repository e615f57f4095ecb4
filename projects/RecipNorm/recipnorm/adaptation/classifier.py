"""The network that is adapted, and the one file that holds it when it is trained."""

from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from textwrap import shorten
from typing import Any

import timm
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from ..common.bit_depth import PixelRange
from ..common.errors import UserError
from ..common.files import StrPath
from ..common.storage import load_tensors, save_tensors
from ..conversion import convert, to_batchnorm
from .batches import Pictures
from .settings import Recipe

FORMAT_VERSION = 1
FEATURES = 256


def linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.xavier_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class Classifier(nn.Module):
    """A timm backbone, a bottleneck of Linear, norm and ReLU, and a linear head.

    Args:
        backbone: a timm name.
        weights: the backbone's: "pretrained" for timm's, "none", or a file.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, backbone: str, class_names: Sequence[str], image_size: int, weights: str = "none"
    ) -> None:
        super().__init__()
        self.class_names, self.image_size = list(class_names), image_size
        self.pixel_range: PixelRange = ()  # of `predict`'s images of more than 8 bits
        self.backbone = _backbone(backbone, image_size, weights)
        width = getattr(self.backbone, "head_hidden_size", self.backbone.num_features)
        self.bottleneck = nn.Sequential(
            linear(width, FEATURES), nn.BatchNorm1d(FEATURES), nn.ReLU()
        )
        self.head = linear(FEATURES, len(class_names))
        for name in "mean", "std":
            values = torch.tensor(self.backbone.pretrained_cfg[name])
            self.register_buffer(name, 255 * values.view(3, 1, 1))

    @classmethod
    def for_training(cls, recipe: Recipe, class_names: Sequence[str]) -> "Classifier":
        model = cls(recipe.backbone, class_names, recipe.image_size, recipe.weights)
        try:
            if recipe.norm != "bn":
                convert(model, recipe.norm, **recipe.layer_options)
        except ValueError as error:
            raise UserError(f"{recipe.backbone}: {error}") from None
        return model

    def features(self, images: Tensor) -> Tensor:
        """(N, 256), from (N, 3, H, W) RGB values between 0 and 255."""
        return self.bottleneck(self.backbone((images - self.mean) / self.std))

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    @torch.no_grad()
    def infer(self, batches: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
        """Features and class probabilities in evaluation mode, on the CPU."""
        was_training = self.training
        self.eval()
        features = torch.cat([self.features(batch.to(self.mean.device)) for batch in batches])
        self.train(was_training)
        return features.float().cpu(), self.head(features).float().softmax(1).cpu()

    def predict(self, files: Iterable[StrPath]) -> Tensor:
        """(N, classes) probabilities for image files, cropped as in a run's evaluation."""
        if not (paths := [Path(file) for file in files]):
            return torch.empty(0, len(self.class_names))
        return self.infer(Pictures(self.image_size, 0, self.pixel_range).centre_crops(paths))[1]

    def save(self, path: Path, recipe: Recipe) -> None:
        """With every norm folded into the BatchNorm that it is for the target."""
        weights = to_batchnorm(deepcopy(self)).state_dict()
        state = {
            "format_version": FORMAT_VERSION,
            "model": {name: value.cpu().contiguous() for name, value in weights.items()},
            "class_names": self.class_names,
            "protocol": recipe.protocol,
            "recipe": asdict(recipe),
        }
        save_tensors(state, path)

    @classmethod
    def load(cls, path: StrPath) -> "Classifier":
        """A run's `model_final.pth`, on the CPU and in evaluation mode. It runs no code."""
        if not Path(path).is_file():
            raise UserError(f"{path}: no such model file")
        state = load_tensors(Path(path))
        try:
            if (version := state["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{path}: saved in the later format {version}; please upgrade")
            recipe = state["recipe"]
            model = cls(recipe["backbone"], state["class_names"], recipe["image_size"])
            model.load_state_dict(state["model"])
            model.pixel_range = recipe.get("pixel_range", ())
        except (KeyError, TypeError, RuntimeError):
            raise UserError(f"{path}: not a classifier that recipnorm train saved") from None
        return model.eval()


def _backbone(name: str, image_size: int, weights: str) -> Any:
    if not timm.is_model(name):
        raise UserError(f"--backbone: timm has no model named {name}")
    try:
        options: dict[str, Any] = {"pretrained": weights == "pretrained", "num_classes": 0}
        if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
            options["img_size"] = image_size
        backbone = timm.create_model(name, **options)
        if weights not in ("pretrained", "none"):
            _load_whole(backbone, Path(weights))
    except UserError:
        raise
    except Exception as error:  # timm passes on those of the hub's client and its HTTP library
        cause = shorten(str(error), 300, placeholder=" …")
        raise UserError(f"cannot build {name} with --weights {weights}: {cause}") from None
    return backbone


def _load_whole(backbone: Any, path: Path) -> None:
    """All but the classifier. timm's own loading would leave what is missing random."""
    if not path.is_file():
        raise UserError(f"--weights: {path} is not a file, nor one of pretrained and none")
    state = load_file(path) if path.suffix == ".safetensors" else load_tensors(path)
    head = backbone.pretrained_cfg.get("classifier", ())
    backbone.load_state_dict({k: v for k, v in state.items() if not k.startswith(head)})
