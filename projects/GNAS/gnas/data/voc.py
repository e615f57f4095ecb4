"""The one reader of PASCAL VOC folders. Training, evaluation and `gnas check` share its records."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gnas.data.annotation import read_annotation, read_xml
from gnas.data.box_conventions import BoxConventions, BoxConverter
from gnas.data.classes import class_key
from gnas.data.files import BadFilesError, locate, without_gc
from gnas.data.images import image_record
from recipnorm.common.errors import UserError
from recipnorm.common.files import (
    MAX_LINE,
    MAX_LIST_BYTES,
    StrPath,
    files_under,
    fold,
    is_litter,
    is_split_name,
)
from recipnorm.common.images import IMAGE_SUFFIXES, read_header

Record = dict[str, Any]


# VOC's per-class lists follow each id with a flag; some converters add the annotation's path.
_TWO_COLUMNS = re.compile(r'(.*?[^\s,;])[\s,;]+"?(?:-?\d+|\S+\.xml)"?', re.IGNORECASE)
_FOLDER_PREFIX = re.compile(r"^(?:.*/)?(?:JPEGImages|Images|Annotations)/|^\./", re.IGNORECASE)


class Layout(NamedTuple):
    """Where a dataset's files lie. The two folders may be one. With no list, every image counts."""

    images: Path
    annotations: Path
    list_file: Path | None = None


def read_voc(
    dirname: StrPath,
    split: str,
    class_names: Sequence[str],
    *,
    allow_unlabelled: bool = False,
    conventions: BoxConventions | None = None,
) -> list[Record]:
    """Detectron2's records for the images of `ImageSets/Main/<split>.txt`.

    Each has `file_name`, `image_id`, the displayed image's `height` and `width`, and `annotations`
    with `category_id`, `bbox`, `bbox_mode` and `difficult`. `dropped_box_count`, if present,
    counts the boxes that cover no pixel of the image.

    Args:
        allow_unlabelled: give an image without an annotation file no objects, not an error.

    Raises:
        BadFilesError: with every file that is broken or ambiguous.
    """
    class_ids = {class_key(name): index for index, name in enumerate(class_names)}
    if len(class_ids) < len(class_names):
        raise UserError(f"{dirname}: the class names repeat: {', '.join(class_names)}")
    return read_layout(_standard(dirname, split), class_ids, allow_unlabelled, conventions)


def read_voc_images(dirname: StrPath, split: str) -> list[Record]:
    """The records of `read_voc` without `annotations`. No annotation file is opened."""
    return read_layout(_standard(dirname, split), None)


def _standard(dirname: StrPath, split: str) -> Layout:
    root = Path(dirname).absolute()
    list_file = locate(root, "ImageSets", "Main", f"{split}.txt")
    return Layout(locate(root, "JPEGImages"), locate(root, "Annotations"), list_file)


@without_gc()
def read_layout(
    layout: Layout,
    class_ids: Mapping[str, int] | None,
    allow_unlabelled: bool = False,
    conventions: BoxConventions | None = None,
) -> list[Record]:
    """The records of `read_voc`, wherever the files lie. Without `class_ids`, the images alone."""
    images = _Folder(layout.images, IMAGE_SUFFIXES)
    files = _Folder(layout.annotations, (".xml",) if class_ids is not None else ())
    if layout.list_file:
        entries = {
            f"{layout.list_file}:{n}": e for n, e in _entries(layout.list_file, images).items()
        }
        unlabelled = f"missing, though {layout.list_file.name} lists it"
    else:
        entries = files.ids() | images.ids()
        # Labelling tools write no file for an image without objects, nor for one not yet seen.
        unlabelled = (
            "missing: save <annotation/> there if the image has no objects, "
            "or name a .txt list of the labelled images in place of the folder"
        )

    converter = BoxConverter(conventions)
    records, problems, seen = [], [], set()
    for origin, entry in entries.items():
        try:
            name = images.find(entry) or images.find(_bare(entry))
            if name is None:
                if not layout.list_file:
                    read_xml(origin)  # it may be another format's file, and then says so
                raise UserError(f"{origin}: no image {entry[:200]!r} in {images.path}")
            if name in seen:
                continue
            seen.add(name)
            path, image_id = f"{images.path}/{name}", _stem(name)
            header = read_header(path)
            record = image_record(path, image_id, header)
            if class_ids is not None:
                if xml := files.find(image_id):
                    record["annotations"] = read_annotation(
                        f"{files.path}/{xml}", header, class_ids, converter
                    )
                    if converter.dropped_count:
                        record["dropped_box_count"] = converter.dropped_count
                elif allow_unlabelled:
                    record["annotations"] = []
                else:
                    raise UserError(f"{files.path}/{image_id}.xml: {unlabelled}")
            records.append(record)
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise BadFilesError(list(dict.fromkeys(problems)))
    converter.check_dataset(layout.list_file or layout.annotations)
    return records


def find_image_lists(root: Path, image_directory: Path) -> list[Path]:
    """The `.txt` files that name images, unlike `classes.txt` or YOLO's labels.

    They are in `root` or, with the name of a split, in one of its subdirectories.
    """
    nested = (path for path in root.glob("*/*.[tT][xX][tT]") if is_split_name(path.stem))
    paths = sorted(
        path
        for path in (*root.glob("*.[tT][xX][tT]"), *nested)
        if not any(map(is_litter, path.relative_to(root).parts))
    )
    if not paths:
        return []
    images = _Folder(image_directory, IMAGE_SUFFIXES)

    def is_image_list(path: Path) -> bool:
        if path.stem in images:
            return False
        try:
            entries = _entries(path, images).values()
        except BadFilesError:  # reading a split again reports the cause
            return is_split_name(path.stem) and path.stat().st_size > 0
        image_count = sum(entry in images or _bare(entry) in images for entry in entries)
        return image_count > (0 if is_split_name(path.stem) else len(entries) / 2)

    return [path for path in paths if path.is_file() and is_image_list(path)]


class _Folder:
    """A folder's files by id. One listing is faster than asking for each file in each spelling."""

    def __init__(self, path: Path, suffixes: Collection[str]) -> None:
        self.path = str(path)
        self._by_id: dict[str, list[str]] = defaultdict(list)
        for name in files_under(path, suffixes) if suffixes and path.exists() else ():
            self._by_id[fold(_stem(name))].append(name)

    def __contains__(self, image_id: str) -> bool:
        return fold(image_id) in self._by_id

    def ids(self) -> dict[str, str]:
        """The id of each file by its path, in an order that is the same on every machine."""
        names = sorted(name for names in self._by_id.values() for name in names)
        return {f"{self.path}/{name}": _stem(name) for name in names}

    def find(self, image_id: str) -> str | None:
        """The name of the file with this id, whatever its extension and letter case."""
        names = self._by_id.get(fold(image_id), [])
        if len(names) > 1:
            names = sorted([name for name in names if _stem(name) == image_id] or names)
        if len(names) > 1:
            raise UserError(f"{self.path}: {' and '.join(names)} have the same id: keep one")
        return names[0] if names else None


def _entries(list_file: Path, images: _Folder) -> dict[int, str]:
    """What names an image on each line of a list, by line number."""
    try:
        if list_file.stat().st_size > MAX_LIST_BYTES:
            raise BadFilesError([f"{list_file}: over the limit of {MAX_LIST_BYTES >> 20} MiB"])
        lines = list_file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise BadFilesError([f"{list_file}: {error.strerror}"]) from None
    except UnicodeError:
        raise BadFilesError([f"{list_file}: not UTF-8 text: save it as UTF-8"]) from None

    entries = {}
    for number, line in enumerate(lines, start=1):
        if len(line) > MAX_LINE:
            raise BadFilesError(
                [f"{list_file}:{number}: over the limit of {MAX_LINE:,} characters"]
            )
        if (entry := line.strip()) not in images:
            entry = entry.strip(",;\t ")  # a spreadsheet's empty cells
        if entry in images or not _is_remark(entry):
            entries[number] = entry
    if not entries:
        raise BadFilesError([f"{list_file}: lists no images"])

    # "frame 1" is an id with a space or an id with a flag: the list as a whole tells which.
    if not any(entry in images for entry in entries.values()):
        rows = {number: _TWO_COLUMNS.fullmatch(entry) for number, entry in entries.items()}
        if all(rows.values()):
            return {number: row[1] for number, row in rows.items() if row}
    return entries


def _is_remark(entry: str) -> bool:
    """A blank line, a comment, or litter that came in with a listing of the folder."""
    return not entry or entry.startswith("#") or is_litter(entry.rpartition("/")[2])


def _bare(entry: str) -> str:
    """The id in an entry that is quoted, or is the path of the image or of its annotation."""
    entry = _FOLDER_PREFIX.sub("", entry.strip("\"'").replace("\\", "/"))
    return _stem(entry) if entry.lower().endswith((*IMAGE_SUFFIXES, ".xml")) else entry


def _stem(name: str) -> str:
    return name.rpartition(".")[0]
