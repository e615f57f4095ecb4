"""The datasets that a config names: found and read before any work starts."""

import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog

from gnas.data.benchmark import CLASSES, FULL_IMAGES, LIST_DOMAINS, SOURCE, TEST_LISTS
from gnas.data.box_conventions import BoxConventions, parse_box_conventions
from gnas.data.catalog import (
    get_benchmark_domain,
    is_registered,
    labelled_records,
    register_benchmark,
    unlabelled_records,
)
from gnas.data.classes import Labelled
from gnas.data.images import hash_images
from gnas.data.loader import Record
from gnas.data.own import read_labelled, short_names
from gnas.engine.class_selection import ClassSelection, find_training_classes
from recipnorm.common.errors import UserError

EVALUATION_KEYS = ("SOURCE_TEST", "TEST")


@dataclass
class Datasets:
    """Every record has a "pixel_hash", and category ids that index `class_names`.

    Attributes:
        test: the records of each dataset to score, by its entry in the config.
        domains: what the results call each of those.
        sources: those that the config declares to be of the training domain.
        missing: the benchmark's domains that were to be scored, and are not there.
        dropped_counts: the boxes that were left out for their class, by class name.
        filtered: the training images that `DATALOADER.FILTER_EMPTY_ANNOTATIONS` left out.
    """

    class_names: list[str]
    test: dict[str, list[Record]]
    domains: dict[str, str]
    sources: list[str]
    missing: list[str]
    dropped_counts: dict[str, int]
    train: list[Record] = field(default_factory=list)
    filtered: list[Record] = field(default_factory=list)
    unlabelled: list[Record] = field(default_factory=list)

    def count_matching_images(self, pixel_hashes: Collection[str]) -> dict[str, int]:
        """For each test dataset, how many of its images have one of these pixel hashes."""
        hashes = set(pixel_hashes)
        return {
            name: sum(record["pixel_hash"] in hashes for record in records)
            for name, records in self.test.items()
        }

    def find_source_domains(
        self, trained_on: Sequence[str], training_images: Collection[str]
    ) -> list[str]:
        """The evaluated domains that are not targets for a model with this training data."""
        # The benchmark's source is no target either where a list of it was given by its path.
        trained_domains = set(filter(None, map(get_benchmark_domain, trained_on))) or {SOURCE}
        overlaps = self.count_matching_images(training_images)
        source_images = [r["pixel_hash"] for name in self.sources for r in self.test.get(name, ())]
        source_overlaps = self.count_matching_images(source_images)
        return [
            self.domains[name]
            for name, records in self.test.items()
            if 2 * source_overlaps[name] > len(records)
            or get_benchmark_domain(name) in trained_domains
            or (2 * overlaps[name] > len(records) if training_images else name in trained_on)
        ]

    def describe_omissions(self) -> list[str]:
        """One line for each kind of input that the run leaves out."""
        records = [r for part in (self.train, self.filtered, *self.test.values()) for r in part]
        classes = ", ".join(f"{name} ({count:,})" for name, count in self.dropped_counts.items())
        omissions = {
            "Not found, and so not scored": ", ".join(self.missing),
            "Boxes left out for their class": classes,
            "Boxes left out because they cover no pixel": sum(
                record.get("dropped_box_count", 0) for record in records
            ),
            "Images without objects, left out by DATALOADER.FILTER_EMPTY_ANNOTATIONS": len(
                self.filtered
            ),
        }
        return [f"{description}: {value}" for description, value in omissions.items() if value]


def find_datasets(
    cfg: CfgNode,
    training: bool,
    model_classes: Sequence[str] = CLASSES,
    ignored_classes: Sequence[str] = (),
) -> Datasets:
    """Read every dataset and decode every image. An entry is a registered name or a path.

    Args:
        model_classes: those of the model to score. In training, the training data gives them.
        ignored_classes: those that the model's training left out.
    """
    register_benchmark(_root())
    _check_convention_entries(cfg)
    selected, ignored = _entries(cfg, "CLASSES"), _entries(cfg, "IGNORED_CLASSES")
    train_names = _entries(cfg, "TRAIN") if training else []
    train = {name: _read(cfg, name, "TRAIN") for name in train_names}
    if training and not train:
        raise UserError("DATASETS.TRAIN is empty")
    classes = find_training_classes(train, selected, ignored) if training else list(model_classes)
    selection = ClassSelection(classes, selected, [*ignored, *ignored_classes])

    # The packaged configs score the benchmark, which says nothing of a model with other classes.
    is_default = tuple(cfg.DATASETS.TEST) == TEST_LISTS
    targets = [] if is_default and classes != list(CLASSES) else _entries(cfg, "TEST")
    keys = dict.fromkeys(_entries(cfg, "SOURCE_TEST"), "SOURCE_TEST") | dict.fromkeys(
        targets, "TEST"
    )
    absent = [name for name in keys if name in FULL_IMAGES and not dataset_exists(name)]
    if not training and len(absent) == len(keys):
        raise (
            _not_found(absent[0], "TEST")
            if absent
            else UserError(
                f"nothing to score: set DATASETS.TEST to data with the classes {', '.join(classes)}"
            )
        )
    test = {name: _read(cfg, name, key) for name, key in keys.items() if name not in absent}
    train_records = [r for data in train.values() for r in selection.apply(data, True).records]
    test = {name: selection.apply(data) for name, data in test.items()}
    if training and not any(map(_has_objects, train_records)):
        raise UserError(f"{', '.join(train)}: no image has an object to train on")
    unlabelled = []
    for name in _entries(cfg, "UNLABELLED") if training else ():
        if not dataset_exists(name):
            raise _not_found(name, "UNLABELLED")
        unlabelled += unlabelled_records(name if is_registered(name) else _path(name))

    def add_hashes(records: list[Record]) -> list[Record]:
        hashes = hash_images(records, cfg.INPUT.PIXEL_RANGE)
        return [r | {"pixel_hash": value} for r, value in zip(records, hashes, strict=True)]

    datasets = Datasets(
        class_names=classes,
        test={name: add_hashes(data.records) for name, data in test.items()},
        domains=_domains(list(test)),
        sources=_entries(cfg, "SOURCE_TEST"),
        missing=[LIST_DOMAINS[name] for name in absent],
        dropped_counts=dict(selection.dropped_counts),
        unlabelled=add_hashes(unlabelled),
    )
    for record in add_hashes(train_records):
        is_filtered = cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS and not _has_objects(record)
        (datasets.filtered if is_filtered else datasets.train).append(record)
    return datasets


def get_dataset_paths(cfg: CfgNode) -> dict[str, str]:
    """The absolute path of each evaluation dataset that the config gives by path."""
    names = [name for key in EVALUATION_KEYS for name in _entries(cfg, key)]
    paths = [name for name in names if not is_registered(name) and _path(name).exists()]
    return {name: str(_path(name).absolute()) for name in paths}


def dataset_exists(name: str) -> bool:
    return is_registered(name) or _path(name).exists()


def _has_objects(record: Record) -> bool:
    return any(not obj.get("iscrowd") for obj in record["annotations"])


def _check_convention_entries(cfg: CfgNode) -> None:
    keys = "TRAIN", *EVALUATION_KEYS
    paths = {_path(name).resolve() for key in keys for name in _entries(cfg, key)}
    for entry in _entries(cfg, "BOX_CONVENTIONS"):
        dataset = entry.rpartition("=")[0]
        if dataset and _path(dataset).resolve() not in paths:
            raise UserError(f"DATASETS.BOX_CONVENTIONS: {dataset} is not a dataset of this run")


def _get_conventions(cfg: CfgNode, name: str) -> BoxConventions | None:
    """From the entries `CONVENTION` for every dataset, and `DATASET=CONVENTION` for this one."""
    entries = (entry.rpartition("=") for entry in _entries(cfg, "BOX_CONVENTIONS"))
    conventions = [
        convention
        for dataset, _, convention in entries
        if not dataset or _path(dataset).resolve() == _path(name).resolve()
    ]
    return parse_box_conventions(conventions) if conventions else None


def _root() -> Path:
    return Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser()


def _entries(cfg: CfgNode, key: str) -> list[str]:
    return [str(entry) for entry in cfg.DATASETS[key]]  # YAML reads the folder 2024 as a number


def _path(name: str) -> Path:
    """From the working directory, or else from the datasets' root."""
    path = Path(name).expanduser()
    return _root() / path if not path.exists() and (_root() / path).exists() else path


def _not_found(name: str, key: str) -> UserError:
    if name in FULL_IMAGES:
        return UserError(
            f"no dataset {name} under {_root().absolute()}: set DETECTRON2_DATASETS to the folder "
            f"that holds the data, give DATASETS.{key} the path of your own, or try `gnas demo`"
        )
    hint = "; several are written '[a, b]'" if "," in name else ""
    return UserError(
        f"DATASETS.{key}: no dataset {name}: it is not a registered name, "
        f"nor a path from here or from {_root().absolute()}{hint}"
    )


def _read(cfg: CfgNode, name: str, key: str) -> Labelled:
    if not dataset_exists(name):
        raise _not_found(name, key)
    if not is_registered(name):
        return read_labelled(_path(name), _get_conventions(cfg, name), for_training=key == "TRAIN")
    if not (classes := MetadataCatalog.get(name).get("thing_classes")):
        raise UserError(f"{name} has no thing_classes in its metadata")
    return Labelled(list(classes), labelled_records(name, _get_conventions(cfg, name)))


def _domains(names: list[str]) -> dict[str, str]:
    """A domain's short name serves unless two of the datasets share it."""
    paths = [name for name in names if not is_registered(name)]
    short = {name: get_benchmark_domain(name) or name for name in names}
    short |= dict(zip(paths, short_names([_path(name) for name in paths]), strict=True))
    taken = list(short.values())
    return {name: domain if taken.count(domain) == 1 else name for name, domain in short.items()}
