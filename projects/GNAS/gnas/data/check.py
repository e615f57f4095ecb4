"""`gnas check`: the datasets that a folder holds, and every file that a run would refuse."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from tabulate import tabulate

from gnas.data.benchmark import CLASSES, FULL_BOXES, FULL_IMAGES, find_domains, find_lists
from gnas.data.box_conventions import BoxConventions
from gnas.data.classes import Labelled, Vocabulary
from gnas.data.files import BadFilesError
from gnas.data.images import hash_images
from gnas.data.own import find_labelled, read_labelled, read_unlabelled
from gnas.data.voc import read_voc
from recipnorm.common.bit_depth import PixelRange, check_pixel_range
from recipnorm.common.errors import UserError
from recipnorm.common.files import files_under
from recipnorm.common.images import IMAGE_SUFFIXES

_UNLABELLED = ("_unlabelled", "_unlabeled")


class _Survey(NamedTuple):
    """The datasets under a root, each with its reader, and what finding them has shown."""

    readers: dict[str, Callable[[], Labelled]]
    remarks: list[str]
    problems: list[str]


def check(
    root: Path,
    as_json: bool,
    decode: bool = False,
    own: bool = False,
    conventions: BoxConventions | None = None,
    pixel_range: PixelRange = (),
) -> int:
    """Print the counts of each dataset at `root`. Returns the exit status: 1 if a file is bad.

    Args:
        as_json: print the counts alone, as JSON, and the rest on standard error.
        decode: also decode every image, which finds damage in the middle of a file.
        own: take no folder for the benchmark's, whatever its name.
        conventions, pixel_range: as `DATASETS.BOX_CONVENTIONS` and `INPUT.PIXEL_RANGE`.
    """
    if not root.exists():
        raise UserError(f"{root}: no such folder or file")
    check_pixel_range(pixel_range, "--pixel-range")
    survey = (not own and _benchmark(root, conventions)) or _own(root, conventions)
    readers, remarks, problems = survey
    counts, classes = {}, Vocabulary()
    for name, read in readers.items():
        try:
            data = read()
            counts[name] = _count(data, [classes.spelling(kind) for kind in data.class_names])
            if dropped := sum(record.get("dropped_box_count", 0) for record in data.records):
                remarks.append(f"note: {name}: {dropped:,} box(es) cover no pixel and are left out")
            if decode:
                hash_images(data.records, pixel_range)
        except UserError as error:
            problems += error.problems if isinstance(error, BadFilesError) else [str(error)]

    remarks += [note for name in counts if (note := _difference(name, counts[name]))]
    print(json.dumps(counts, indent=1) if as_json else _table(counts, classes.names), flush=True)
    if remarks:
        print("", *remarks, sep="\n", file=sys.stderr if as_json else sys.stdout, flush=True)

    problems = list(dict.fromkeys(problems))  # an image may be in several lists
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    return 1 if problems else 0


def _benchmark(root: Path, conventions: BoxConventions | None) -> _Survey | None:
    if not (lists := find_lists(root)):
        return None

    def read(name: str) -> Labelled:
        is_unlabelled = name.endswith(_UNLABELLED)
        records = read_voc(
            *lists[name], CLASSES, allow_unlabelled=is_unlabelled, conventions=conventions
        )
        return Labelled(list(CLASSES), records)

    folders = find_domains(root)
    listed = {image_list.dirname for image_list in lists.values()}
    remarks = [f"{domain}: {folder}" for domain, folder in folders.items()]
    if missing := [name for name in FULL_IMAGES if name not in lists]:
        remarks += [f"note: {name} was not found" for name in missing]
        remarks += ["note: if this is not the Diverse Weather Dataset, add --own"]
    problems = [f"{f}: has no list in ImageSets/Main" for f in folders.values() if f not in listed]
    return _Survey({name: partial(read, name) for name in lists}, remarks, problems)


def _own(root: Path, conventions: BoxConventions | None) -> _Survey:
    skipped: list[Path] = []
    if paths := list(find_labelled(root, on_skip=skipped.append)):
        remarks = [f"note: skipped {path}, which is not for detection" for path in skipped]
        return _Survey({str(p): partial(read_labelled, p, conventions) for p in paths}, remarks, [])
    if not any(files_under(root, IMAGE_SUFFIXES)):
        raise UserError(f"{root}: holds no VOC folder, COCO JSON or image; see docs/own-data.md")
    remark = f"note: {root} has no VOC or COCO labels, and can serve as DATASETS.UNLABELLED only"
    return _Survey({str(root): lambda: Labelled([], read_unlabelled(root))}, [remark], [])


def _count(data: Labelled, names: Sequence[str]) -> dict[str, Any]:
    objects = (obj for record in data.records for obj in record.get("annotations", ()))
    boxes = Counter(obj["category_id"] for obj in objects if not obj["difficult"])
    return {"images": len(data.records), "boxes": {names[k]: boxes[k] for k in sorted(boxes)}}


def _difference(name: str, count: Mapping[str, Any]) -> str | None:
    """How a list differs from the full dataset's. With other images, other boxes are no news."""
    if name in FULL_IMAGES and count["images"] != FULL_IMAGES[name]:
        differences = [("images", count["images"], FULL_IMAGES[name])]
    else:
        published = zip(CLASSES, FULL_BOXES.get(name, ()), strict=False)
        differences = [(kind, count["boxes"].get(kind, 0), full) for kind, full in published]
    parts = [f"{kind} {n:,} instead of {full:,}" for kind, n, full in differences if n != full]
    return f"note: {name} differs from the full dataset: {'; '.join(parts)}" if parts else None


def _table(counts: Mapping[str, Mapping[str, Any]], classes: Sequence[str]) -> str:
    rows = [
        [name, count["images"], *(count["boxes"].get(kind, 0) for kind in classes)]
        for name, count in counts.items()
    ]
    return tabulate(rows, ["dataset", "images", *classes], intfmt=",")
