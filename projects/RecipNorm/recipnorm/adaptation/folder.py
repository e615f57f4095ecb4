"""A run's folder belongs to one run, with one recipe and one set of images."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..common.checkpoints import list_checkpoints
from ..common.errors import CorruptFileError, UserError
from ..common.storage import load_tensors, read_file, rename_corrupt_file, save_text
from .settings import Recipe, flag
from .task import Task

SETTINGS, CHECKPOINTS, MODEL = "settings.json", "checkpoints", "model_final.pth"
PREDICTIONS, REPORT, RESULTS = "predictions.csv", "report.html", "results.json"


def describe(task: Task) -> dict[str, Any]:
    """What `settings.json` holds beside the recipe."""
    sides = {
        side: {
            "paths": images.origins,
            "images": len(images.paths),
            "hash": images.fingerprint(),
            "content_hash": images.hash_contents(),
        }
        for side, images in (("source", task.source), ("target", task.target))
    }
    return {**sides, "class_names": task.classes}


def admit(folder: Path, recipe: Recipe, data: dict[str, Any], resume: bool) -> dict[str, Any]:
    """The run's settings, unless it would disturb what the folder holds.

    A run that saved nothing may be written over.
    """
    stored, settings = read_json(folder / SETTINGS), {"recipe": asdict(recipe), **data}
    if stored.keys() != settings.keys():
        for name in SETTINGS, CHECKPOINTS, MODEL, PREDICTIONS, REPORT, RESULTS:
            if (folder / name).exists():
                raise UserError(f"this run would replace {folder / name}: choose another --output")
    elif list_checkpoints(folder / CHECKPOINTS) or any(
        (folder / name).exists() for name in (MODEL, RESULTS)
    ):
        if not resume:
            raise UserError(f"{folder} already holds a run: pass --resume, or another --output")
        if changes := _changes(stored, settings):
            raise UserError(f"cannot resume {folder} with changed settings: {'; '.join(changes)}")
    return settings


def _changes(stored: dict[str, Any], settings: dict[str, Any]) -> list[str]:
    changes = [
        f"{flag(name)} from {before} to {value}"
        for name, value in json.loads(json.dumps(settings["recipe"])).items()
        if (before := stored["recipe"].get(name, value)) != value
    ]
    for side in "source", "target":
        key = "content_hash" if "content_hash" in (then := stored[side]) else "hash"
        if then[key] != settings[side][key]:
            was = f"the {then['images']:,} of {', '.join(then['paths'])}"
            changes.append(f"--{side} has other images or labels than it had: {was}")
    if not changes and stored["class_names"] != settings["class_names"]:
        changes.append(f"the classes were {', '.join(stored['class_names'])}")
    return changes


def finished(folder: Path, report: bool) -> dict[str, Any]:
    """The run's results. Empty if it has steps left, or lacks what its checkpoint can give."""
    results = read_json(folder / RESULTS)
    if not list_checkpoints(folder / CHECKPOINTS):
        if not results and (folder / MODEL).exists():  # starting again would replace it
            raise UserError(
                f"{folder} has a model, but no results and no checkpoint to score again"
            )
        return results
    if not os.path.lexists(folder / MODEL):
        return {}
    try:
        load_tensors(folder / MODEL)
    except CorruptFileError as error:
        print(f"{error}. Going back to the last checkpoint.")
        rename_corrupt_file(folder / MODEL)
        return {}
    return {} if report and not (folder / REPORT).exists() else results


def remove_litter(folder: Path) -> None:
    """What a kill in the middle of a save left behind. The caller holds the folder's lock."""
    for path in *folder.glob(".*.partial"), *folder.glob(f"{CHECKPOINTS}/.*.partial"):
        path.unlink()


def read_json(path: Path) -> dict[str, Any]:
    """Empty, unless the file is there and holds an object."""
    try:
        content = json.loads(read_file(path)) if os.path.lexists(path) else {}
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def save_json(content: dict[str, Any], path: Path) -> None:
    save_text(json.dumps(content, indent=1) + "\n", path)
