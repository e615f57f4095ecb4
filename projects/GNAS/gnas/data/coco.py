"""COCO JSON as labelling tools write it, read into the same records as a VOC folder."""

import json
import math
import os
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from pycocotools.coco import COCO

from gnas.data.annotation import (
    LABEL_STUDIO,
    XYXY_ABS,
    declared_size,
    read_flag,
    sort_corners,
    upright_corners,
)
from gnas.data.box_conventions import Annotation, AnnotationError, BoxConventions, BoxConverter
from gnas.data.classes import Labelled, Vocabulary
from gnas.data.files import BadFilesError, locate, without_gc
from gnas.data.images import image_record
from gnas.data.output_tag import is_marked
from recipnorm.common.errors import UserError
from recipnorm.common.files import fold
from recipnorm.common.images import read_header

MAX_BYTES = 2**30

# The keys that every entry of each table must have.
_TABLES = {
    "images": ("id", "file_name"),
    "categories": ("id", "name"),
    "annotations": ("image_id", "category_id"),
}


# Detectron2's extension of the format: an annotation's "bbox_mode".
_BOX_FORMATS = {"0": "xyxy", "XYXY_ABS": "xyxy", "1": "xywh", "XYWH_ABS": "xywh"}


class CocoIndex(NamedTuple):
    """A dataset's images and categories, with their ids as the file spells them."""

    image_ids: dict[Path, Any]
    categories: list[dict[str, Any]]


def read_coco_index(path: Path) -> CocoIndex:
    """No image is opened, so one that is missing has the path that the file gives."""
    data = _load(path)
    has_categories = isinstance(data, dict) and "categories" in data
    coco = _index(path, data, ["images", "categories"] if has_categories else ["images"])
    names, directory, files = _locate_images(path, data, coco)
    image_ids = {
        Path(file or directory / name): image["raw_id"]
        for image, name, file in zip(coco.imgs.values(), names, files, strict=True)
    }
    if len(image_ids) < len(names):
        raise UserError(f"{path}: an image is listed twice, under two ids")
    return CocoIndex(
        image_ids, [{"id": c["raw_id"], "name": c["name"]} for c in coco.cats.values()]
    )


@without_gc()
def read_coco(
    path: Path, labelled: bool = True, conventions: BoxConventions | None = None
) -> Labelled:
    """The records of `read_voc`, with crowds as difficult boxes, and the classes in order of id.

    The records of a `predictions.json` also have `is_model_labelled`.

    Raises:
        BadFilesError: with every image that is missing, broken or has a bad box.
    """
    data = _load(path)
    coco = _index(path, data, list(_TABLES) if labelled else ["images"])
    classes, converter, info = Vocabulary(), BoxConverter(conventions), _get_info(data)
    class_ids = {category["id"]: classes[category["name"]] for category in _categories(coco)}
    names, directory, files = _locate_images(path, data, coco)
    box_format, is_upright = (
        converter.conventions.box_format,
        info.get("contributor") == LABEL_STUDIO,
    )
    is_predicted = "score_threshold" in info

    records, problems, seen = [], [], set()
    for (image_id, image), name, file in zip(coco.imgs.items(), names, files, strict=True):
        try:
            if file is None:
                raise AnnotationError(f"no such image in {directory}")
            if file in seen:
                raise AnnotationError("the image is listed twice, under two ids")
            seen.add(file)
            header = read_header(file)
            record = image_record(file, name, header)
            if labelled:
                entries = coco.imgToAnns[image_id]
                objects = [_read_object(e, class_ids, classes, box_format) for e in entries]
                size = declared_size(image.get("width"), image.get("height"))
                record["annotations"] = converter.convert(
                    objects, size, header, is_upright=is_upright or is_predicted
                )
                if converter.dropped_count:
                    record["dropped_box_count"] = converter.dropped_count
                if is_predicted:
                    record["is_model_labelled"] = True
            records.append(record)
        except AnnotationError as error:
            problems.append(f"{path}: {name[:200]!r}: {error}")
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise BadFilesError(problems)
    entries = coco.dataset.get("annotations", ())
    converter.check_dataset(path, assumed_xywh=not any("bbox_mode" in e for e in entries))
    return Labelled(classes.names, records)


def _get_info(data: dict[str, Any]) -> dict[str, Any]:
    return data["info"] if isinstance(data.get("info"), dict) else {}


def _locate_images(
    path: Path, data: dict[str, Any], coco: COCO
) -> tuple[list[str], Path, list[str | None]]:
    """Each image's `file_name`, the directory that those start from, and each image's path."""
    names = [image["file_name"].strip().replace("\\", "/") for image in coco.imgs.values()]
    if "score_threshold" not in (info := _get_info(data)):
        return names, *_find_images(path.absolute(), names)
    if video := next((image for image in coco.imgs.values() if "frame" in image), None):
        raise UserError(
            f"{path}: holds frames of the video {video['file_name']}, and a dataset needs image "
            "files: extract the frames, and run `gnas predict` on those"
        )
    # The names start from where `gnas predict` ran. The images beside the file have boxes drawn.
    parent = path.resolve().parent
    roots = (
        [parent / str(info["image_root"])] if "image_root" in info else [Path(), *parent.parents]
    )
    paths = {root: [os.path.abspath(root / name) for name in names] for root in roots}  # noqa: PTH100
    files = {
        root: [p if Path(p).is_file() and not is_marked(Path(p)) else None for p in candidates]
        for root, candidates in paths.items()
    }
    root = min(files, key=lambda root: files[root].count(None))
    return names, root.resolve(), files[root]


def _index(path: Path, data: Any, tables: Sequence[str]) -> COCO:
    """The file, with every id checked: pycocotools would drop what repeats or leads nowhere."""
    coco = COCO()
    coco.dataset = {table: _table(path, data, table) for table in tables}
    if not coco.dataset["images"]:
        raise UserError(f"{path}: lists no images")
    with redirect_stdout(None):
        coco.createIndex()
    for table, known, used in (
        ("images", coco.imgs, coco.imgToAnns),
        ("categories", coco.cats, coco.catToImgs),
    ):
        ids = Counter(entry["id"] for entry in coco.dataset.get(table, ()))
        if len(known) < ids.total():
            raise UserError(f"{path}: several {table} have the id {ids.most_common(1)[0][0]!r}")
        if unknown := [key for key in used if key not in known]:
            raise UserError(f"{path}: an annotation has the id {unknown[0]!r}, not in its {table}")
    return coco


def _load(path: Path) -> Any:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MiB")
        return json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except RecursionError:
        raise UserError(f"{path}: nested too deeply") from None
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON in UTF-8 or UTF-16: {error}") from None


def _table(path: Path, data: Any, table: str) -> list[dict[str, Any]]:
    entries = data.get(table) if isinstance(data, dict) else None
    if not isinstance(entries, list):
        raise UserError(f'{path}: not a COCO dataset: it has no list of "{table}"')
    for number, entry in enumerate(entries):
        for key in _TABLES[table]:
            value: Any = entry.get(key) if isinstance(entry, dict) else None
            if type(value) not in (str, int, float) or not str(value).strip():
                raise UserError(f'{path}: {table}[{number}] has no "{key}"')
            if key == "id":
                entry["raw_id"] = value
            entry[key] = _id(value) if key.endswith("id") else str(value)
        if table == "annotations":
            entry["id"] = number  # nothing refers to these, and many tools repeat or omit them
    return entries


def _id(value: str | float) -> str | float:
    """7, 7.0 and "7" are one id."""
    is_number = isinstance(value, str) and value.strip().isdecimal() and len(value) < 100
    return int(value) if is_number else value


def _categories(coco: COCO) -> list[dict[str, Any]]:
    """Without the boxless parent of all classes that Roboflow adds."""
    parents = [category.get("supercategory") for category in coco.cats.values()]
    kept = [
        category
        for key, category in coco.cats.items()
        if key in coco.catToImgs
        or category["name"] not in parents
        or category.get("supercategory") == category["name"]
    ]
    return sorted(kept, key=lambda category: (isinstance(category["id"], str), category["id"]))


def _read_object(
    entry: dict[str, Any], class_ids: dict[Any, int], classes: Vocabulary, box_format: str
) -> Annotation:
    category = class_ids[entry["category_id"]]
    name, box, attributes = classes.names[category], entry.get("bbox"), entry.get("attributes")
    try:
        x, y, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError, OverflowError):
        x = y = width = height = math.nan
    if not math.isfinite(x + y + width + height):
        raise AnnotationError(f"the bbox of a {name} is not four numbers: {box!r:.80}")
    if "bbox_mode" in entry:
        mode = str(entry["bbox_mode"]).removeprefix("BoxMode.")
        if not (box_format := _BOX_FORMATS.get(mode, "")):
            raise AnnotationError(f"bbox_mode is {mode:.40}, not one of {', '.join(_BOX_FORMATS)}")
    if box_format == "cxcywh":
        x, y = x - width / 2, y - height / 2
    end = (width, height) if box_format == "xyxy" else (x + width, y + height)
    corners = sort_corners(x, y, *end)
    if isinstance(attributes, dict):
        corners = upright_corners(corners, attributes.get("rotation"))
    crowd = read_flag("iscrowd", str(entry.get("iscrowd", "")))
    return {
        "category_id": category,
        "bbox": corners,
        "bbox_mode": XYXY_ABS,
        "difficult": crowd,
        "iscrowd": crowd,
    }


def _find_images(path: Path, names: Sequence[str]) -> tuple[Path, list[str | None]]:
    """The folder that holds most of the images, and each one's file. The JSON does not say."""
    here, above, subset = path.parent, path.parent.parent, path.stem.removeprefix("instances_")
    folders = [here, *(locate(here, name) for name in (subset, "images", "data", "JPEGImages"))]
    folders += [locate(here, "images", subset), locate(above, "images", subset)]
    if "annot" in here.name.lower() or "label" in here.name.lower():
        folders += [above, *(locate(above, name) for name in (subset, "images", "JPEGImages"))]

    @cache
    def listing(folder: str) -> dict[str, str]:
        return {fold(name): name for name in os.listdir(folder)} if os.path.isdir(folder) else {}  # noqa: PTH112, PTH208

    def find(folder: Path, name: str) -> str | None:
        file = os.path.normpath(os.path.join(folder, name))  # noqa: PTH118
        if os.path.isfile(file):  # noqa: PTH113
            return file
        parent, base = os.path.split(file)
        return f"{parent}/{found}" if (found := listing(parent).get(fold(base))) else None

    def search(spelling: Sequence[str]) -> tuple[Path, dict[Path, list[str | None]]]:
        found = {f: [find(f, name) for name in spelling] for f in folders if f.is_dir()}
        return min(found, key=lambda folder: found[folder].count(None)), found

    best, found = search(names)
    # Names may be paths on the machine that labelled them. Then their last parts will do.
    bases = [name.rpartition("/")[2] for name in names]
    if not all(found[best]) and len(set(bases)) == len(bases):
        other, by_base = search(bases)
        if all(by_base[other]) or not any(found[best]):
            best, found = other, by_base
    for folder, files in found.items():
        if all(files) and not Path(str(files[0])).samefile(str(found[best][0])):
            raise UserError(f"{path}: both {best} and {folder} hold its images: move one away")
    return best, found[best]
