"""Looking at users' folders the way their own file manager does: any letter case, no litter."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from .errors import UserError

StrPath = str | os.PathLike[str]

MAX_LIST_BYTES, MAX_LINE = 256 << 20, 4096  # of a list of images
_LITTER = {"__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "@eadir"}
_LITTER |= {"system volume information", "lost+found"}  # which only the system may open
_SPLIT_NAME = re.compile(
    r"(?P<prefix>.*[\W_])?(train(?:ing|val)?|val(?:id(?:ation)?)?|test(?:ing)?|eval|dev|holdout)"
    r"[\W_]?(?:set|split|data|images|list|\d*)",
    re.IGNORECASE,
)


def is_split_name(name: str, allow_prefix: bool = True) -> bool:
    """Whether `name` is that of a dataset split, such as `train`, `val2017` or `night_test`."""
    match = _SPLIT_NAME.fullmatch(name)
    return match is not None and (allow_prefix or not match["prefix"])


def hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def check_overwrite(path: Path, overwrite: bool, is_own: Callable[[Path], bool]) -> None:
    """Reject replacing `path` without `--overwrite`, and at all unless `is_own(path)` holds."""
    if not os.path.lexists(path):
        return
    try:
        is_replaceable = path.is_file() and is_own(path)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if not is_replaceable:
        raise UserError(f"this would replace {path}, which it did not write: choose another output")
    if not overwrite:
        raise UserError(f"{path} exists: choose another output, or pass --overwrite")


def contains_bytes(path: Path, marker: bytes, max_offset: int = 2**20) -> bool:
    with path.open("rb") as file:
        return marker in file.read(max_offset)


def fold(name: str) -> str:
    """The name without what differs between systems: letter case and Unicode composition."""
    return unicodedata.normalize("NFC", name).casefold()


def is_litter(name: str) -> bool:
    """Whether the system left this behind: `._a.jpg`, `.DS_Store`, `__MACOSX`, `Thumbs.db`."""
    return name.startswith(".") or name.lower() in _LITTER


def files_under(folder: Path, suffixes: Collection[str]) -> Iterator[str]:
    """The paths, relative to `folder`, of the files at any depth that have one of the suffixes.

    The suffix "" matches every file.
    """
    endings = tuple(suffixes)

    def walk(path: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
        real = os.path.realpath(path)
        if real in parents:  # a link back up the tree
            return
        with os.scandir(path) as entries:
            for entry in entries:
                if is_litter(entry.name):
                    continue
                if entry.is_dir():
                    yield from walk(entry.path, f"{prefix}{entry.name}/", parents | {real})
                elif entry.name.lower().endswith(endings):
                    yield prefix + entry.name

    try:
        yield from walk(str(folder), "", frozenset())
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None
