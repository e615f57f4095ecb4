"""The Diverse Weather Dataset: its classes and domains, and finding them on disk."""

import os
import re
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gnas.data.files import locate
from recipnorm.common.errors import UserError
from recipnorm.common.files import StrPath, files_under, is_litter
from recipnorm.common.images import IMAGE_SUFFIXES

CLASSES = ("bus", "bike", "car", "motor", "person", "rider", "truck")
SOURCE = "daytime_clear"
TARGETS = ("daytime_foggy", "dusk_rainy", "night_sunny", "night_rainy")
DOMAINS = (SOURCE, *TARGETS)

# The full dataset. A target domain is evaluated on its `train.txt`, the only list that it has.
FULL_IMAGES = {
    "daytime_clear_train": 19_395,
    "daytime_clear_test": 8_313,
    "daytime_foggy_train": 3_775,
    "dusk_rainy_train": 3_501,
    "night_sunny_train": 26_158,
    "night_rainy_train": 2_494,
}
TEST_LISTS = tuple(FULL_IMAGES)[1:]  # what the packaged configs score
LIST_DOMAINS = {name: name.rpartition("_")[0] for name in FULL_IMAGES}
FULL_BOXES = {  # in the order of CLASSES; none are published for the training list
    "daytime_clear_test": (1738, 1046, 95339, 537, 12309, 787, 5029),
    "daytime_foggy_train": (554, 4920, 33392, 911, 21530, 2363, 736),
    "dusk_rainy_train": (820, 322, 34240, 110, 5144, 169, 2235),
    "night_sunny_train": (2012, 1410, 241616, 665, 17566, 841, 4853),
    "night_rainy_train": (248, 121, 21655, 49, 1532, 71, 499),
}

MAX_FOLDER_DEPTH = 8

# Sought in the letters of a folder's name, so `Night-Sunny-20240101T0900Z-001` is found too.
_SPELLINGS = {
    "daytime_clear": re.compile("day(?:time)?(?:clear|sunny)"),
    "daytime_foggy": re.compile("day(?:time)?fog"),
    "dusk_rainy": re.compile("duskrain"),
    "night_sunny": re.compile("night(?:time)?(?:clear|sunny)"),
    "night_rainy": re.compile("night(?:time)?rain"),
}
_CONDITION = re.compile("fog|rain|snow|night|dusk|dawn|haz[ey]")
_VOC_FOLDERS = {"annotations", "imagesets", "jpegimages"}
_MANY_IMAGES = 50


class ImageList(NamedTuple):
    """The list `<dirname>/ImageSets/Main/<split>.txt`."""

    dirname: Path
    split: str


def find_lists(root: StrPath) -> dict[str, ImageList]:
    """Every list of every domain under `root`, by dataset name: `<domain>_<list>`."""
    found = {}
    for domain, dirname in find_domains(root).items():
        folder = locate(dirname, "ImageSets", "Main")
        names = files_under(folder, (".txt",)) if folder.is_dir() else ()
        splits = [name[: -len(".txt")] for name in names if "/" not in name]
        for split in sorted(splits, key=lambda split: (split.lower() != "train", split)):
            found[f"{domain}_{split.lower()}"] = ImageList(dirname, split)
    return found


def find_domains(root: StrPath) -> dict[str, Path]:
    """The VOC folder of each domain that lies under `root`, in the order of `DOMAINS`."""
    candidates: dict[str, dict[Path, Path]] = defaultdict(dict)
    for domain, folder in _voc_folders(Path(os.path.abspath(Path(root).expanduser()))):  # noqa: PTH100
        candidates[domain].setdefault(folder.resolve(), folder)

    found = {}
    for domain in (domain for domain in DOMAINS if domain in candidates):
        folders = list(candidates[domain].values())
        # A download that came in parts leaves folders of images alone beside the whole one.
        first, *others = [f for f in folders if locate(f, "ImageSets").is_dir()] or folders[:1]
        if others:
            raise UserError(
                f"{first} and {others[0]} are both {domain}: "
                "name a folder that holds one copy of the dataset"
            )
        found[domain] = first
    return found


def _voc_folders(root: Path) -> Iterator[tuple[str, Path]]:
    """The VOC folders under `root`, each with the domain that the nearest folder above it names."""
    inherited = _domain_named(root.parent.name) if root.name.lower() == "voc2007" else None
    queue = deque([(root, inherited, 0)])
    visited = set()
    while queue:
        folder, domain, depth = queue.popleft()
        domain = _domain_named(folder.name) or domain
        real = folder.resolve()
        if (real, domain) in visited:
            continue
        visited.add((real, domain))

        children = _subfolders(folder)
        if domain and any(child.name.lower() in _VOC_FOLDERS for child in children):
            yield domain, folder
        if depth < MAX_FOLDER_DEPTH:
            for child in children:
                leads_back = child.is_symlink() and real.is_relative_to(child.resolve())
                if child.name.lower() not in _VOC_FOLDERS and not leads_back:
                    queue.append((child, domain, depth + 1))


def _domain_named(folder_name: str) -> str | None:
    letters = re.sub("[^a-z]", "", folder_name.lower())
    domains = [domain for domain, spelling in _SPELLINGS.items() if spelling.search(letters)]
    if len(domains) != 1:
        return None
    # `daytime_clear_2025_fog` is a user's own dataset.
    other_words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", folder_name).lower())
    conditions = (match[0] for word in other_words if (match := _CONDITION.match(word)))
    spelling = "".join(_SPELLINGS[domains[0]].findall(letters))
    return domains[0] if all(condition in spelling for condition in conditions) else None


def _subfolders(folder: Path) -> list[Path]:
    """None for a folder of images: other datasets under the same root have millions of them."""
    folders, images = [], 0
    try:
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.name.lower().endswith(IMAGE_SUFFIXES):
                    if (images := images + 1) > _MANY_IMAGES:
                        return []
                elif not is_litter(entry.name) and os.path.isdir(entry):  # noqa: PTH112
                    folders.append(Path(entry))
    except OSError:  # absent, or somebody else's
        return []
    return sorted(folders)
