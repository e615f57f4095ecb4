"""Search and retrain at each λ of the paper's Table 5, with half of the images empty."""

import argparse
import math
from collections.abc import Iterator
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

from trials.jobs import Row, draw_scenes, metrics, training

LAMBDAS = (0, 0.01, 0.1, 1, 2, 5, 10)
# The paper's optimizer. The demo's AdamW, with its clipping, would hardly let anything diverge.
SOLVER = {
    "SOLVER.OPTIMIZER": "SGD",
    "SOLVER.BASE_LR": 0.02,
    "SOLVER.WEIGHT_DECAY": 1e-4,
    "SOLVER.LR_SCHEDULER_NAME": "WarmupMultiStepLR",
    "SOLVER.CLIP_GRADIENTS.ENABLED": False,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=100, help="of each phase")
    parser.add_argument("--form", choices=("bounded", "printed"), default="bounded")


def run(args: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    from gnas.cli import main

    scenes = draw_scenes(scratch, train=100, test=2)
    for labels in sorted(scenes.glob("daytime_clear/**/train_*.xml"))[::2]:
        labels.write_text("<annotation/>")
    settings = SOLVER | {
        "MODEL.G_LOSS.FORM": args.form,
        "DATALOADER.FILTER_EMPTY_ANNOTATIONS": False,
        "DATASETS.TEST": "()",
        "SEARCH.MAX_ITER": args.steps,
        "SOLVER.MAX_ITER": args.steps,
    }
    for weight in LAMBDAS:
        folder = scratch / str(weight)
        with redirect_stdout(StringIO()):
            status = main(training(folder, settings | {"MODEL.G_LOSS.WEIGHT": weight}))
        lines = [
            line for phase in sorted(folder.glob("*/"), reverse=True) for line in metrics(phase)
        ]
        losses = [line["total_loss"] for line in lines]
        yield {
            "λ": weight,
            "first loss": losses[0],
            "last": losses[-1],
            "largest in size": max(losses, key=abs),
            "largest gradient": max(line["grad_norm"] for line in lines),
            "passed": status == 0 and all(map(math.isfinite, losses)),
        }
