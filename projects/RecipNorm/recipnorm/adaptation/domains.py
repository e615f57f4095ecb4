"""Reading a domain: class folders, a folder of unlabelled images, or a list of `path label`."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..common.errors import UserError
from ..common.files import MAX_LINE, MAX_LIST_BYTES, files_under, fold, is_litter, is_split_name
from ..common.images import IMAGE_SUFFIXES

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_LINE = re.compile(rf'"?(.+(?:{_SUFFIX}))"?(?:[\s,;]+"?(-1|\d{{1,9}})"?)?[\s,;]*', re.IGNORECASE)
_PROBES = 20  # lines of a list that decide where its images are
# The fraction of a list's lines that must agree with their directory for it to name their class.
_MIN_NAME_AGREEMENT = 0.8


class Domain(NamedTuple):
    """Images in the order of their paths.

    Attributes:
        names: each image's class by name, where folders give one.
        numbers: each image's class as a list numbers it.
    """

    origin: Path
    paths: list[Path]
    names: list[str] | None = None
    numbers: list[str] | None = None


def read_domain(origin: Path) -> Domain:
    return _read_folder(origin) if os.path.isdir(origin) else _read_list(origin)  # noqa: PTH112


def _read_folder(folder: Path) -> Domain:
    files = sorted(name.split("/") for name in files_under(folder, IMAGE_SUFFIXES))
    if not files:
        raise UserError(f"{folder}: holds no images ({', '.join(IMAGE_SUFFIXES)})")
    paths = [folder.joinpath(*parts) for parts in files]
    # Office-31 comes as amazon/images/<class>, and archives often unpack into one more folder.
    while all(len(parts) > 2 and parts[0] == files[0][0] for parts in files):
        files = [parts[1:] for parts in files]
    _check_single_split(folder, paths[0].parents[len(files[0]) - 1], files)
    loose = [path for path, parts in zip(paths, files, strict=True) if len(parts) == 1]
    return Domain(folder, paths, None if loose else [parts[0] for parts in files])


def _check_single_split(origin: Path, root: Path, files: list[list[str]]) -> None:
    """Reject `<split>/<class>`, `<class>/<split>` and `<domain>/<class>`.

    Args:
        files: the parts of each image's path from `root`.
    """
    children: dict[str, set[str]] = defaultdict(set)
    for parts in files:
        if len(parts) > 1:
            children[parts[0]].update(parts[1:-1][:1])
    if len(children) < 2:
        return
    shared = set.intersection(*children.values())
    if len(shared) > 1 and all(map(is_split_name, shared)):
        splits = " and ".join(sorted(shared))
        raise UserError(
            f"{origin} has {splits} inside each class: give a list of one split's images"
        )
    # A class may be called "train", but its subdirectories are then not those of the others.
    has_split = any(name.lower().startswith(("train", "val", "test")) for name in children)
    if (
        all(map(is_split_name, children))
        or sum(is_split_name(name) and bool(names) for name, names in children.items()) > 1
        or len(shared) > (1 if has_split else len(children))
    ):
        choices = ", ".join(str(root / name) for name in sorted(children)[:8])
        raise UserError(f"{origin} holds several splits or domains: name one of {choices}")


def _read_list(file: Path) -> Domain:
    entries = sorted(_entries(file), key=lambda entry: (entry[0], entry[1] or ""))
    paths = _locate([parts for parts, _ in entries], file)
    numbers = [number for _, number in entries if number]
    if not numbers:
        return Domain(file, paths)
    # Lists of one dataset number its classes in different ways, but agree on their folders.
    directories = [path.parent.name for path in paths]
    name_by_number, agreement = find_majorities(numbers, directories)
    is_named = agreement >= _MIN_NAME_AGREEMENT and len({*name_by_number.values()}) == len(
        {*numbers}
    )
    return Domain(file, paths, [name_by_number[n] for n in numbers] if is_named else None, numbers)


def find_majorities(keys: Sequence[str], values: Sequence[str]) -> tuple[dict[str, str], float]:
    """Each key's most common value, and the fraction of the pairs that have it."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for key, value in zip(keys, values, strict=True):
        counts[key][value] += 1
    majorities = {key: counter.most_common(1)[0][0] for key, counter in counts.items()}
    return majorities, sum(counts[key][value] for key, value in majorities.items()) / len(keys)


def normalize_name(name: str) -> str:
    """The same for "Alarm Clock" and "alarm_clock", and for "7" and "007"."""
    return str(int(name)) if name.isdecimal() else re.sub(r"[\s_-]+", "_", fold(name.strip()))


def _entries(file: Path) -> list[tuple[list[str], str | None]]:
    """The parts of each line's path, and its label."""
    try:
        if file.stat().st_size > MAX_LIST_BYTES:
            raise UserError(f"{file}: a list may have {MAX_LIST_BYTES >> 20} MiB at most")
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from None
    except UnicodeError:
        raise UserError(f"{file}: neither a folder nor a list saved as UTF-8 text") from None

    entries: list[tuple[list[str], str | None]] = []
    for row, line in enumerate(map(str.strip, lines), start=1):
        if not line.strip(",;") or line.startswith("#"):
            continue
        if len(line) > MAX_LINE or "\0" in line or not (match := _LINE.fullmatch(line)):
            raise UserError(f"{file}:{row}: not an image's path and a class number: {line[:80]!r}")
        parts = match[1].replace("\\", "/").split("/")
        if is_litter(parts[-1]):
            continue
        label = None if match[2] in (None, "-1") else str(int(match[2]))
        if entries and (label is None) != (entries[0][1] is None):
            raise UserError(f"{file}:{row}: some lines have a label and others have none")
        entries.append((parts, label))
    if not entries:
        raise UserError(f"{file}: lists no images")
    return entries


def _locate(entries: list[list[str]], file: Path) -> list[Path]:
    """Published lists hold their authors' paths, so the start of each may have to be dropped."""
    beside = file.parent
    above = Path(os.path.normpath(beside / ".."))
    probes = entries[:: -(-len(entries) // _PROBES)]
    ways = [(beside, 0), (above, 0), (Path(), 0)]
    ways += [(base, n) for n in range(1, min(map(len, probes))) for base in (beside, above)]

    @cache
    def list_directory(directory: Path) -> dict[str, list[Path]]:
        children = defaultdict(list)
        with suppress(OSError):
            for child in directory.iterdir():
                children[normalize_name(child.name)].append(child)
        return children

    @cache
    def find_path(path: Path) -> Path:
        """As it is spelled on disk: a list may have `Real_World` for `Real World`."""
        if os.path.lexists(path) or path == path.parent:
            return path
        parent = find_path(path.parent)
        matches = list_directory(parent).get(normalize_name(path.name), [])
        return matches[0] if len(matches) == 1 else parent / path.name

    def paths(way: tuple[Path, int], entries: list[list[str]]) -> list[Path]:
        return [find_path(way[0] / "/".join(parts[way[1] :])) for parts in entries]

    found = {way: sum(map(os.path.isfile, paths(way, probes))) for way in ways}
    best = max(found, key=found.__getitem__)
    if not found[best]:
        raise UserError(
            f"{file}: its images, such as {'/'.join(probes[0])}, are not found: "
            "put the list in the dataset's folder, or in a folder inside that"
        )
    return paths(best, entries)
