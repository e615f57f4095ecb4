"""Tiny domains of coloured images, and the command that trains on them."""

import json

import numpy as np
import torch
from PIL import Image

from recipnorm.adaptation.trainer import Learner
from recipnorm.cli import main

COLOURS = {"bike": (200, 40, 40), "desk lamp": (40, 200, 40), "mug": (40, 40, 200)}
TINY = [
    *("--backbone", "test_resnet", "--weights", "none", "--image-size", "32", "--batch-size", "4"),
    *("--steps", "4", "--eval-period", "2", "--device", "cpu", "--no-report"),
]


def write_domain(folder, light=1.0, count=4, colours=COLOURS):
    rng = np.random.default_rng(round(100 * light))
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for i in range(count):
            pixels = light * rng.normal(colour, 20, (20, 24, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{i}.png")
    return folder


def arguments(root, output, *options, target="night"):
    places = "--source", root / "day", "--target", root / target, "--output", output
    return [str(word) for word in ("train", *places, *TINY, *options)]


def train(*args, **kwargs):
    return main(arguments(*args, **kwargs))


def results_of(folder):
    return json.loads((folder / "results.json").read_bytes())


def same_weights(*folders):
    a, b = (torch.load(f / "model_final.pth", weights_only=True)["model"] for f in folders)
    return a.keys() == b.keys() and all(torch.equal(a[name], b[name]) for name in a)


def after_step(patch, step, action):
    learn = Learner.learn

    def learn_and_act(self, batch):
        losses = learn(self, batch)
        if self.step == step:
            action(self)
        return losses

    patch.setattr(Learner, "learn", learn_and_act)
