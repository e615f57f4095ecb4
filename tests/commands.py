"""`gnas train` at a size that takes a second or two."""

import json

import torch

from gnas.cli import main

TINY = [
    *("MODEL.GNAS.CHANNELS", "4"),
    *("MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "8"),
    *("MODEL.RPN.POST_NMS_TOPK_TEST", "10"),
    *("SEARCH.MAX_ITER", "3"),
    *("SOLVER.MAX_ITER", "3"),
    *("INPUT.CORRUPTED_VIEW", "False"),
]


def arguments(folder, *opts, flags=(), config="gnas_demo.yaml"):
    """On the CPU by default, since only there does a run repeat bit for bit."""
    settings = [*TINY, "MODEL.DEVICE", "cpu", "OUTPUT_DIR", folder, *opts]
    return ["train", "--config-file", config, *flags, *map(str, settings)]


def train(folder, *opts, **options):
    """Returns the exit status."""
    return main(arguments(folder, *opts, **options))


def results_of(folder):
    return json.loads((folder / "results.json").read_text())


def stored(folder):
    return torch.load(folder / "model_final.pth", weights_only=True)
