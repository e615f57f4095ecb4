"""Reciprocal Normalization's training cost, beside BatchNorm's and the plain equations'."""

from dataclasses import replace
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor, nn

import recipnorm
from benchmarks.timing import race
from recipnorm.adaptation.batches import Batch
from recipnorm.adaptation.settings import Recipe
from recipnorm.adaptation.trainer import Learner
from tests.costs import saved_bytes

SHAPES = [
    # A ResNet-18 detector on four small images.
    (4, 128, 48, 80),
    (4, 256, 24, 40),
    (4, 512, 12, 20),
    # A ResNet-101 detector on four images of 608×1088.
    (4, 128, 76, 136),
    (4, 1024, 38, 68),
    # A ResNet-50 classifier on the paper's 36 + 36 images.
    (72, 64, 56, 56),
    (72, 256, 14, 14),
    (72, 2048, 7, 7),
]
FORMATS = {
    "float32": (torch.float32, torch.contiguous_format),
    "bfloat16, channels-last": (torch.bfloat16, torch.channels_last),
}
CLASSIFIERS = [
    Recipe(weights="none"),  # the paper's
    Recipe(weights="none", backbone="resnet18", batch_size=16, image_size=96),  # docs/adaptation.md
]


class PlainRecipNorm(recipnorm.RecipNorm2d):
    """The same layer's training pass as one would first write it, left to autograd."""

    def forward(self, x: Tensor) -> Tensor:
        parts = x.float().chunk(2)
        stats = [[part.mean((0, 2, 3)), part.var((0, 2, 3), correction=0)] for part in parts]
        outputs = []
        for domain, part in enumerate(parts):
            pairs = stats[domain], stats[1 - domain], self.gate[:, domain]
            mean, var = (z[:, None, None] for z in map(self.aggregate, *pairs))
            normalized = (part - mean) / torch.sqrt(var + self.eps)
            outputs.append(self.weight[:, None, None] * normalized + self.bias[:, None, None])
        return torch.cat(outputs).to(x.dtype)

    def aggregate(self, own: Tensor, other: Tensor, gate: Tensor) -> Tensor:
        groups, other = own.view(-1, self.group_size), other.view(-1, self.group_size)
        rho = torch.softmax(-((groups.mean(1)[:, None] - other.mean(1)) ** 2), dim=1)
        return gate * own + (1 - gate) * (rho @ other).flatten()


def _train(layer: nn.Module, x: Tensor, dy: Tensor) -> None:
    torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)


def activations(shape: tuple[int, ...], form: str, device: torch.device | str) -> Tensor:
    """Random input whose channels differ in mean and spread, as a convolution's output does."""
    dtype, layout = FORMATS[form]
    spread, mean = torch.randn(2, shape[1], 1, 1)
    x = torch.randn(shape) * (spread / 2).exp() + mean
    return x.to(device, dtype, memory_format=layout).requires_grad_()


def norm_speed(device: torch.device | str) -> list[dict[str, Any]]:
    """One row for each shape and format, with each layer's time and saved memory."""
    torch.manual_seed(0)
    classes = {"BN": nn.BatchNorm2d, "RN": recipnorm.RecipNorm2d, "plain": PlainRecipNorm}
    rows = []
    for form in FORMATS:
        for shape in SHAPES:
            x = activations(shape, form, device)
            layers = {name: cls(shape[1], device=device) for name, cls in classes.items()}
            for name in "RN", "plain":
                nn.init.uniform_(layers[name].gate, 0.5, 1.0)
            dy = torch.randn_like(x)
            rivals = {name: partial(_train, layer, x, dy) for name, layer in layers.items()}
            times = race(rivals, seconds=1, calls=3)
            rows.append(
                {
                    "shape": "×".join(map(str, shape)),
                    "format": form,
                    "BN ms": 1e3 * times["BN"],
                    "RN / BN": times["RN"] / times["BN"],
                    "plain / BN": times["plain"] / times["BN"],
                    "saved, RN / BN": saved_bytes(layers["RN"], x) / saved_bytes(layers["BN"], x),
                }
            )
    for form in FORMATS:
        own = [row for row in rows if row["format"] == form]
        means = {key: geometric_mean(row[key] for row in own) for key in own[0] if "/" in key}
        rows.append({"shape": "geometric mean", "format": form} | means)
    return rows


def classifier_step(device: torch.device | str) -> list[dict[str, Any]]:
    """A whole step of `recipnorm train --method cdan` on 31 classes, without reading images."""
    classes, rows = [str(k) for k in range(31)], []
    for recipe in CLASSIFIERS:
        count, size = recipe.batch_size, recipe.image_size
        images = torch.randint(256, (2 * count, size, size, 3), dtype=torch.uint8)
        batch = Batch(images.permute(0, 3, 1, 2), torch.randint(len(classes), (count,)), [])
        learners = {
            norm: Learner(replace(recipe, norm=norm), classes, torch.device(device))
            for norm in ("bn", "rn")
        }
        times = race(
            {norm: partial(one.learn, batch) for norm, one in learners.items()}, seconds=10
        )
        rows.append(
            {
                "backbone": recipe.backbone,
                "images": f"{count} + {count} of {size}",
                "precision": learners["rn"].half or torch.float32,
                "BN ms": 1e3 * times["bn"],
                "RN / BN": times["rn"] / times["bn"],
            }
        )
    return rows
