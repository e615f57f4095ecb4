"""A user's own data, named by its path: a VOC folder, a list of its images, or a COCO JSON."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gnas.data.benchmark import MAX_FOLDER_DEPTH
from gnas.data.box_conventions import BoxConventions
from gnas.data.classes import Labelled, Vocabulary, class_key
from gnas.data.coco import read_coco
from gnas.data.files import locate
from gnas.data.images import list_images
from gnas.data.voc import MAX_LINE, Layout, Record, find_image_lists, read_layout
from recipnorm.common.errors import UserError
from recipnorm.common.files import files_under, is_litter, is_split_name
from recipnorm.common.images import IMAGE_SUFFIXES

# Parts of a path that say what format a dataset has, but not which dataset it is.
_FORMAT_WORDS = {"", "annotations", "coco", "default", "imagesets", "instances", "labels", "main"}
_FORMAT_WORDS |= {"result", "voc2007", "voc2012", "jpegimages", "images"}
# COCO's download has these beside `instances_*.json`, for other tasks on the same images.
_OTHER_COCO_TASKS = ("captions_", "person_keypoints_", "panoptic_", "stuff_", "image_info_")
_VOC_DIRECTORIES = ("jpegimages", "images", "annotations", "labels", "xml", "xmls")


def read_labelled(
    path: Path, conventions: BoxConventions | None = None, for_training: bool = False
) -> Labelled:
    """The dataset at a path, with whatever classes it has. A folder must hold just one dataset."""
    found = list(find_labelled(path))
    if path in found:  # a VOC folder, which may also hold its own conversion to COCO
        found = [path]
    if not found:
        raise UserError(f"{path}: holds neither VOC's XML files nor a COCO JSON")
    if len(found) > 1:  # taking them all would train on the test images
        raise UserError(f"{path} holds several datasets: name one of {', '.join(map(str, found))}")
    if for_training and path != found[0] and _is_held_out_list(found[0]):
        raise UserError(
            f"{path} has the split {found[0]}: name that, or a list of the other images"
        )
    [path] = found
    if _has_suffix(path, ".json"):
        return read_coco(path, conventions=conventions)
    classes = Vocabulary()
    records = read_layout(_layout(path), classes, conventions=conventions)
    return Labelled(classes.names, records).renumber(sorted(classes.names, key=class_key))


def read_unlabelled(path: Path) -> list[Record]:
    """The images that a file lists, or all of a folder's."""
    if _has_suffix(path, ".json"):
        return read_coco(path, labelled=False).records
    if not path.is_dir():
        return read_layout(_layout(path), None)
    images = locate(path, "JPEGImages")  # VOC keeps its masks beside it
    return list_images(images if images.is_dir() else path)


def find_labelled(
    path: Path, depth: int = 0, on_skip: Callable[[Path], object] = lambda _: None
) -> Iterator[Path]:
    """The path of each dataset at or under a path. Each split is a dataset.

    Args:
        on_skip: called with each COCO file that is for another task than detection.
    """
    if not path.is_dir():
        yield path
        return
    try:
        children = sorted(child for child in path.iterdir() if not is_litter(child.name))
        jsons = [child for child in children if _has_suffix(child, ".json") and _is_coco(child)]
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
    has_instances = any(child.name.startswith("instances_") for child in jsons)
    for child in jsons:
        if has_instances and child.name.startswith(_OTHER_COCO_TASKS):
            on_skip(child)
        else:
            yield child
    if _has_xml(path) or _find_split_layout(path):
        yield from _lists(path) or _find_splits(path) or [path]
    elif depth < MAX_FOLDER_DEPTH:
        for child in children:
            if child.is_dir() and not path.resolve().is_relative_to(child.resolve()):
                yield from find_labelled(child, depth + 1, on_skip)


def short_names(paths: Sequence[Path]) -> list[str]:
    """What tables call these datasets: as little of the end of each path as tells them apart."""
    words = [_telling_parts(path) for path in paths]
    lengths = [1] * len(paths)
    while True:
        names = ["_".join(parts[-length:]) for parts, length in zip(words, lengths, strict=True)]
        counts = Counter(names)
        shared = [i for i, name in enumerate(names) if counts[name] > 1]
        if not (growing := [i for i in shared if lengths[i] < len(words[i])]):
            return [str(paths[i]) if i in shared else name for i, name in enumerate(names)]
        for i in growing:
            lengths[i] += 1


def _telling_parts(path: Path) -> list[str]:
    *folders, last = path.absolute().parts
    if path.is_file():
        last = path.stem.removeprefix("instances_").removesuffix(".coco").strip("_")
    return [part for part in (*folders[1:], last) if part.lower() not in _FORMAT_WORDS] or [last]


def _has_suffix(path: Path, suffix: str) -> bool:
    return path.suffix.lower() == suffix and path.is_file()


def _is_coco(path: Path) -> bool:
    """Told from its start, so that a damaged file is still found and then named."""
    with path.open("rb") as file:
        start = file.read(2**20).replace(b"\0", b"")  # so that the search holds for UTF-16 too
    is_prediction = b'"score_threshold"' in start
    return (b'"file_name"' in start or b'"category_id"' in start) and not is_prediction


def _has_xml(root: Path) -> bool:
    paths = (path for path in root.glob("*.[xX][mM][lL]") if not is_litter(path.name))
    return any(path.is_file() for path in paths) or bool(_xml_folder(root))


def _subfolders(root: Path, *names: str) -> list[Path]:
    return [folder for name in names if (folder := locate(root, name)).is_dir()]


def _image_folder(root: Path) -> Path | None:
    return next(iter(_subfolders(root, "JPEGImages", "images")), None)


def _xml_folder(root: Path) -> Path | None:
    """VOC's, or one that labelImg was told to save in, beside the images' folder."""
    for folder in _subfolders(root, "Annotations"):
        if any(files_under(folder, [".xml"])):
            return folder
    for folder in _subfolders(root, "labels", "xml", "xmls") if _image_folder(root) else ():
        names = files_under(folder, [".xml"])
        if any("/" not in name or is_split_name(name.partition("/")[0]) for name in names):
            return folder
    return None


def _lists(root: Path) -> list[Path]:
    """A VOC folder's lists, without those by class such as `car_train.txt` beside `train.txt`."""
    folder = locate(root, "ImageSets", "Main")
    names = sorted(files_under(folder, [".txt"])) if folder.is_dir() else []

    def is_by_class(name: str) -> bool:
        if not any(name.endswith(f"_{other}") for other in names):
            return False
        # An id may have spaces, and CVAT leaves such lists empty.
        with (folder / name).open("rb") as file:
            words = file.readline(MAX_LINE).split()
        return not words or (len(words) > 1 and words[-1] in (b"1", b"0", b"-1"))

    return [folder / name for name in names if not is_by_class(name)]


def _is_held_out_list(path: Path) -> bool:
    """A directory's only list may be `test.txt`, which must not become the training data."""
    return (
        _has_suffix(path, ".txt") and is_split_name(path.stem) and "train" not in path.stem.lower()
    )


def _find_splits(root: Path) -> list[Path]:
    """The split lists in `root` or else its split subdirectories, if it has any."""
    layout = _layout(root)
    image_lists = find_image_lists(root, layout.images)
    if len(image_lists) > 1 or any(is_split_name(path.stem) for path in image_lists):
        return image_lists
    splits = set()
    for name in files_under(layout.annotations, [".xml"]):
        parts = name.split("/")[:-1]
        depth = next((i for i, part in enumerate(parts, 1) if is_split_name(part)), 0)
        splits.add("/".join(parts[:depth]))
    # Beside other directories, a lone `crash_test` is no split.
    names = [split.rpartition("/")[2] for split in splits if split]
    if len(splits) < 2 or (len(names) == 1 and not is_split_name(names[0], allow_prefix=False)):
        return []
    images = _image_folder(root) or root
    if "" in splits:
        raise UserError(
            f"{root} has labels both in the split {images / max(splits)} and outside any split: "
            "move the others into a split directory, or name a .txt list of them"
        )
    return [images / split for split in sorted(splits)]


def _find_split_layout(path: Path) -> Layout | None:
    """For `images/train` or `Annotations/train`: that subdirectory of both."""
    path = path.absolute()
    for parent in path.parents[:3]:
        if parent.name.lower() in _VOC_DIRECTORIES:
            images, annotations = _image_folder(parent.parent), _xml_folder(parent.parent)
            if images and annotations and parent in (images, annotations):
                parts = path.relative_to(parent).parts
                layout = Layout(locate(images, *parts), locate(annotations, *parts))
                return layout if layout.annotations.is_dir() else None
    return None


def _layout(path: Path) -> Layout:
    """VOC's folders where they exist; otherwise images and XML lie side by side."""
    root = path = path.absolute()
    list_file = None
    if layout := path.is_dir() and _find_split_layout(path):
        return layout
    if not path.is_dir():
        if not _has_suffix(path, ".txt"):
            raise UserError(f"{path}: a dataset is a folder, a .txt list or a COCO .json")
        list_file = path
        root = next(
            (p.parent for p in path.parents[:2] if p.name.lower() == "imagesets"), path.parent
        )
        # As for `splits/train.txt`.
        if not any(files_under(root, IMAGE_SUFFIXES)) and _has_xml(root.parent):
            root = root.parent
    return Layout(_image_folder(root) or root, _xml_folder(root) or root, list_file)
