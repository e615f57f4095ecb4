"""What a run's weights have learned from, also through the detector that they started as."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from detectron2.config import CfgNode

from gnas.config import flatten
from gnas.data.loader import Record
from gnas.engine.datasets import Datasets, get_dataset_paths
from gnas.engine.initialization import WEIGHT_KEYS, read_weights_metadata
from gnas.evaluation.limits import estimate_detection_limit
from recipnorm.common.files import hash_file

# Increment it with any change that gives other weights for the same config, seed and data.
# `gnas study` then trains its runs again, and `gnas report` does not average across versions.
TRAINING_VERSION = 2


class Lineage(TypedDict):
    """These are keys of every checkpoint, and of the ``ModelFile``, which describes them."""

    trained_on: list[str]
    adapted_on: list[str]
    training_fingerprint: str
    training_images: list[str]
    unlabelled_images: list[str]
    input_hashes: dict[str, str]
    training_version: int
    ignored_classes: list[str]
    dataset_paths: dict[str, str]
    detection_limit: int


def trace(cfg: CfgNode, datasets: Datasets) -> Lineage:
    parent, settings = read_weights_metadata(cfg.MODEL.WEIGHTS), flatten(cfg)
    labelled = [record for record in datasets.train if record["annotations"]]
    # Images with a model's predictions as labels are target images without labels of their own.
    adapted = [*datasets.unlabelled, *(r for r in datasets.train if r.get("is_model_labelled"))]
    training_images = {r["pixel_hash"] for r in datasets.train if not r.get("is_model_labelled")}
    input_hashes = {
        "labelled": hash_dataset([*datasets.train, *datasets.filtered], datasets.class_names),
        "unlabelled": hash_dataset(datasets.unlabelled),
    }
    for key in WEIGHT_KEYS:
        path = Path(settings[key]).expanduser()
        input_hashes[key] = hash_file(path) if path.is_file() else settings[key]
    return Lineage(
        trained_on=[*dict.fromkeys([*map(str, cfg.DATASETS.TRAIN), *parent.get("trained_on", ())])],
        adapted_on=sorted({*map(digest, adapted), *parent.get("adapted_on", ())}),
        training_fingerprint=fingerprint(labelled, (Path(r["file_name"]).name for r in labelled)),
        training_images=sorted({*training_images, *parent.get("training_images", ())}),
        unlabelled_images=sorted(
            {*(r["pixel_hash"] for r in adapted), *parent.get("unlabelled_images", ())}
        ),
        input_hashes=input_hashes,
        training_version=TRAINING_VERSION,
        ignored_classes=sorted(datasets.dropped_counts),
        dataset_paths=get_dataset_paths(cfg),
        detection_limit=estimate_detection_limit(datasets.train),
    )


def hash_dataset(records: Sequence[Record], class_names: Sequence[str] = ()) -> str:
    """A hash of the pixels and labels, whatever the files' names, locations and order."""
    prefix = json.dumps(list(class_names))
    return fingerprint(records, (f"{prefix} {record['pixel_hash']}" for record in records))


def identify_test_data(records: Sequence[Record]) -> dict[str, str]:
    """The keys of a domain in `results.json` that identify its images and labels."""
    return {
        "fingerprint": fingerprint(records, map(digest, records)),
        "content_hash": hash_dataset(records),
    }


def fingerprint(records: Iterable[Record], identities: Iterable[str]) -> str:
    """Recognises a list of images with their labels, in any order and under any folder."""
    lines = []
    for record, identity in zip(records, identities, strict=True):
        boxes = sorted(
            (box["category_id"], *map(float, box["bbox"]), bool(box.get("difficult")))
            for box in record.get("annotations", ())
        )
        lines.append(f"{identity} {boxes}\n")
    text = "".join(sorted(lines)).encode(errors="surrogateescape")  # a file's name is any bytes
    return hashlib.blake2b(text, digest_size=8).hexdigest()


def digest(record: Record) -> str:
    """Recognises an image file under any name, by its size and its last 4 KiB."""
    with Path(record["file_name"]).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - 4096))
        return hashlib.blake2b(b"%d " % size + file.read(), digest_size=8).hexdigest()
