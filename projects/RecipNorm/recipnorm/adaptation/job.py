"""One run, from its checks to its results."""

import csv
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..common.errors import UserError
from ..common.log import dispensable, logger, logging_to
from ..common.runtime import (
    CPU_BUILD_MESSAGE,
    choose_device,
    has_gpu_without_cuda_build,
    keep_freed_memory,
)
from ..common.storage import locked, save_text
from ..page.tables import csv_text
from . import folder as files
from .analyses import analyse, draw_sample
from .batches import Pictures
from .report import page
from .scores import score
from .settings import Conduct, Recipe
from .task import Task
from .trainer import Learner, Trainer


def run(
    task: Task,
    recipe: Recipe,
    conduct: Conduct,
    folder: Path,
    resume: bool = False,
    pictures: Pictures | None = None,
) -> dict[str, Any]:
    """Do whatever the folder does not hold yet, and return what `results.json` holds.

    Args:
        pictures: for several runs to share, so that they decode their images once.
    """
    if not conduct.device and has_gpu_without_cuda_build():
        raise UserError(f"{CPU_BUILD_MESSAGE} --device cpu")
    device = choose_device(conduct.device)
    data = files.describe(task)
    with locked(folder):
        settings = files.admit(folder, recipe, data, resume)
        if results := files.finished(folder, conduct.report):
            print(f"{folder} is finished: {_verdict(results)}")
            return results
        keep_freed_memory()
        torch.backends.cudnn.benchmark = True
        learner = Learner(recipe, task.classes, device)
        pictures = pictures or Pictures(recipe.image_size, pixel_range=recipe.pixel_range)
        pictures.check([*task.source.paths, *task.target.paths])
        files.remove_litter(folder)
        files.save_json(settings, folder / files.SETTINGS)
        with logging_to(folder / "log.txt"):
            _introduce(task, learner)
            trainer = Trainer(learner, task, pictures, conduct, folder / files.CHECKPOINTS)
            trainer.train()
            trainer.checkpoints.keep_last_only()
            results = _publish(trainer, settings, folder)
            logger.info(f"Saved in {folder}: {_verdict(results)}")
    return results


def _introduce(task: Task, learner: Learner) -> None:
    recipe, precision = learner.recipe, str(learner.half or torch.float32).removeprefix("torch.")
    logger.info(
        f"{recipe.title} ({recipe.protocol}): {recipe.backbone}, {recipe.steps:,} steps, "
        f"in {precision} on {learner.device}"
    )
    for side, images in ("Source", task.source), ("Target", task.target):
        labels = f"in {len({*images.labels})} classes" if images.labels else "with no labels"
        logger.info(f"{side}: {len(images.paths):,} images {labels}, such as {images.paths[0]}")


def _publish(trainer: Trainer, settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """`results.json` comes last, and marks the run as finished."""
    task, recipe, model = trainer.task, trainer.learner.recipe, trainer.learner.model
    model.save(folder / files.MODEL, recipe)
    _, probabilities = trainer.on_target()
    save_text(_predictions(task, probabilities), folder / files.PREDICTIONS)
    results = {
        "protocol": recipe.protocol,
        **score(probabilities, task.target.labels, task.classes),
        **settings,
        "history": trainer.history,
    }
    if trainer.conduct.report:
        with dispensable(folder / files.REPORT):
            sample = draw_sample(trainer)
            results["analyses"] = analyse(model, sample)
            save_text(page(results, model, sample), folder / files.REPORT)
    files.save_json(results, folder / files.RESULTS)
    return results


def _predictions(task: Task, probabilities: Tensor) -> str:
    buffer, names = StringIO(), [csv_text(name) for name in task.classes]
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["path", "prediction", "confidence", "label"])
    confidences, predictions = (column.tolist() for column in probabilities.max(1))
    for i, path in enumerate(task.target.paths):
        label = names[task.target.labels[i]] if task.target.labels else ""
        writer.writerow(
            [csv_text(str(path)), names[predictions[i]], f"{confidences[i]:.4f}", label]
        )
    return buffer.getvalue()


def _verdict(results: dict[str, Any]) -> str:
    if results["accuracy"] is None:
        return f"the target has no labels to score; see {files.PREDICTIONS}"
    return "accuracy {accuracy:.1f}, mean per class {mean_class_accuracy:.1f}".format_map(results)
