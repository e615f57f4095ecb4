"""The dataset settings that a model stores, for `--eval-only` without a config file."""

import sys
from collections.abc import Collection
from pathlib import Path

from detectron2.config import CfgNode

from gnas.data.benchmark import FULL_IMAGES
from gnas.engine.datasets import EVALUATION_KEYS, dataset_exists
from gnas.model_file import ModelFile


def resolve_stored_datasets(cfg: CfgNode, file: ModelFile, override_keys: Collection[str]) -> None:
    """Adapt the keys that the user did not override to this directory and to the user's data."""
    stored_keys = {key for key in cfg.DATASETS if f"DATASETS.{key}" not in override_keys}
    locations: dict[str, str | None] = {}
    for key in stored_keys.intersection(EVALUATION_KEYS):
        entries = {name: _locate_dataset(name, file) for name in map(str, cfg.DATASETS[key])}
        cfg.DATASETS[key] = tuple(filter(None, entries.values()))
        locations |= entries
    if "CLASSES" in stored_keys and not stored_keys.issuperset(EVALUATION_KEYS):
        cfg.DATASETS.CLASSES = ()  # it would hide a misspelt class in the user's data
    if "BOX_CONVENTIONS" in stored_keys:  # they hold for the stored datasets only
        conventions = [str(entry).rpartition("=") for entry in cfg.DATASETS.BOX_CONVENTIONS]
        cfg.DATASETS.BOX_CONVENTIONS = tuple(
            f"{location}={convention}"
            for name, location in locations.items()
            for dataset, _, convention in conventions
            if location and Path(dataset or name) == Path(name)
        )


def _locate_dataset(name: str, file: ModelFile) -> str | None:
    """Where the dataset was at training time, or else from the working directory."""
    if name in FULL_IMAGES:  # the results list the benchmark's missing domains
        return name
    if location := next(filter(dataset_exists, (file.dataset_paths.get(name, name), name)), None):
        return location
    print(f"The model's dataset {name} was not found, and is left out.", file=sys.stderr)
    return None
