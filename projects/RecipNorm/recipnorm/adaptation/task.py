"""Source domains and a target, with their classes matched."""

import os
from collections.abc import Collection, Sequence
from functools import cache
from hashlib import sha256
from itertools import combinations, zip_longest
from pathlib import Path
from typing import NamedTuple

from ..common.errors import UserError
from ..common.files import hash_file
from .domains import Domain, find_majorities, normalize_name


class Selection(NamedTuple):
    """What is used of the target: some classes, by name or the first few, or no labels at all."""

    target_classes: Sequence[str] | None = None
    first_classes: int | None = None
    unlabelled: bool = False
    allow_duplicates: bool = False  # of source images


class Images(NamedTuple):
    """`labels` are indices of the task's classes, and empty for a target that has none."""

    origins: list[str]
    paths: list[Path]
    labels: list[int]

    def fingerprint(self) -> str:
        """Recognises the images' names and sizes, and the labels."""
        files = [(path.name, _stat_file(path).st_size) for path in self.paths]
        return sha256(repr((files, self.labels)).encode()).hexdigest()

    def hash_contents(self) -> str:
        """Recognises the images' bytes and the labels, under any names and in any order."""
        pairs = zip_longest(map(_hash_image, self.paths), self.labels)
        return sha256(repr(sorted(pairs)).encode()).hexdigest()


def _stat_file(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise UserError(f"{error.filename}: {error.strerror}") from None


def _hash_image(path: Path) -> str:
    return _hash_file_version(path.absolute(), _stat_file(path).st_ctime_ns)


@cache  # a benchmark has each domain in many tasks
def _hash_file_version(path: Path, change_time: int) -> str:
    return hash_file(path)


class Task(NamedTuple):
    classes: list[str]
    source: Images
    target: Images


def make_task(sources: Sequence[Domain], target: Domain, selection: Selection) -> Task:
    """Several sources are pooled. Classes are matched by name, or else by the lists' numbers."""
    if selection.unlabelled:
        target = Domain(target.origin, target.paths)
    *source_names, target_names = _class_names([*sources, target])
    for domain, names in zip(sources, source_names, strict=True):
        if not names:
            raise UserError(f"{domain.origin}: a source needs labels: {_why_unlabelled(domain)}")
        _require(names, source_names[0], f"{domain.origin} has", sources[0].origin)
        _require(source_names[0], names, f"{sources[0].origin} has", domain.origin)
    spelling = {normalize_name(name): name for name in sorted({*source_names[0]})}
    classes = [spelling[key] for key in sorted(spelling, key=_alphabetical)]
    if len(classes) < 2:
        raise UserError(f"{sources[0].origin}: has one class, {classes[0]}, and needs two or more")

    index = {normalize_name(name): i for i, name in enumerate(classes)}
    source = Images(
        [str(domain.origin) for domain in sources],
        [path for domain in sources for path in domain.paths],
        [index[normalize_name(name)] for names in source_names for name in names],
    )
    paths, names = _select(target, target_names, classes, selection)
    _check_disjoint(source.paths, paths, selection.allow_duplicates)
    labels = [index[normalize_name(name)] for name in names]
    return Task(classes, source, Images([str(target.origin)], paths, labels))


def _check_disjoint(sources: list[Path], targets: list[Path], allow_duplicates: bool) -> None:
    """Reject a target image that is a source image, a link to one or, unless allowed, a copy."""

    def get_identity(path: Path) -> object:
        return (
            (_stat_file(path).st_dev, _stat_file(path).st_ino)
            if allow_duplicates
            else _hash_image(path)
        )

    by_identity = {get_identity(path): path for path in sources}
    if shared := [
        (by_identity[key], path) for path in targets if (key := get_identity(path)) in by_identity
    ]:
        source, target = shared[0]
        remedy = (
            "" if source.samefile(target) else ": remove the copies, or pass --allow-duplicates"
        )
        raise UserError(
            f"{source} is in both the source and the target, as {target} "
            f"({len(shared):,} such image(s)){remedy}"
        )


def _check_numbering(first: Domain, second: Domain) -> None:
    """Reject matching two lists by number if their class directories contradict that."""
    numberings = []
    for domain in (first, second):
        directories = [normalize_name(path.parent.name) for path in domain.paths]
        number_by_directory, agreement = find_majorities(directories, domain.numbers or [])
        if agreement <= 0.6 or len({*number_by_directory.values()}) < 2:  # not class directories
            return
        numberings.append(number_by_directory)
    for name in sorted(numberings[0].keys() & numberings[1].keys()):
        if numberings[0][name] != numberings[1][name]:
            raise UserError(
                f"{name} is class {numberings[0][name]} in {first.origin} and "
                f"{numberings[1][name]} in {second.origin}, and too many lines differ from their "
                "directory to match classes by name: number both lists alike"
            )


def _class_names(domains: Sequence[Domain]) -> list[list[str]]:
    """Each image's class, in terms that all the domains share."""
    labelled = [domain for domain in domains if domain.names or domain.numbers]
    keys = [{*map(normalize_name, {*(domain.names or ())})} for domain in labelled]
    if all(domain.numbers for domain in labelled) and not (keys and set.intersection(*keys)):
        for pair in combinations(labelled, 2):
            _check_numbering(*pair)
        return [domain.numbers or [] for domain in domains]
    return [domain.names or domain.numbers or [] for domain in domains]


def _select(
    target: Domain, names: list[str], classes: list[str], selection: Selection
) -> tuple[list[Path], list[str]]:
    paths = target.paths
    # A lone folder of another name, such as "images", only holds the files.
    if (
        not target.numbers
        and len({*names}) == 1
        and normalize_name(names[0]) not in map(normalize_name, classes)
    ):
        names = []
    elif not names and not selection.unlabelled and (stray := _stray(target, classes)):
        raise UserError(f"{stray} lies outside the class folders: move it, or pass --unlabelled")
    if (selection.first_classes or 0) > len(classes):
        raise UserError(f"--first-classes: the source has only {len(classes)} classes")
    if chosen := selection.target_classes or classes[: selection.first_classes or 0]:
        if not names:
            raise UserError(f"{target.origin}: has no labels to choose classes by")
        _require(chosen, names, "the choice of target classes has", target.origin)
        keys = {*map(normalize_name, chosen)}
        kept = [i for i, name in enumerate(names) if normalize_name(name) in keys]
        paths, names = [paths[i] for i in kept], [names[i] for i in kept]
    remedy = ". Rename them, choose with --target-classes, or pass --unlabelled"
    _require(names, classes, f"{target.origin} has", "the source", remedy)
    return paths, names


def _stray(domain: Domain, classes: Collection[str]) -> Path | None:
    """The image that keeps a folder of class folders from being read as one."""
    keys = {*map(normalize_name, classes)}
    inner = (part for path in domain.paths for part in _folders(path, domain))
    return _topmost(domain) if any(normalize_name(part) in keys for part in inner) else None


def _folders(path: Path, domain: Domain) -> tuple[str, ...]:
    return path.relative_to(domain.origin).parts[:-1] if path.is_relative_to(domain.origin) else ()


def _topmost(domain: Domain) -> Path:
    return min(domain.paths, key=lambda path: len(path.parts))


def _why_unlabelled(domain: Domain) -> str:
    if domain.origin.is_dir():
        return f"{_topmost(domain)} lies outside the class folders"
    return "its lines have no class numbers"


def _require(
    names: Collection[str], known: Collection[str], who: str, other: object, remedy: str = ""
) -> None:
    keys = {*map(normalize_name, {*known})}
    if extra := sorted(name for name in {*names} if normalize_name(name) not in keys):
        more = f" and {len(extra) - 8} more" if len(extra) > 8 else ""
        raise UserError(f"{who} classes that {other} lacks: {', '.join(extra[:8])}{more}{remedy}")


def _alphabetical(key: str) -> tuple[int, str]:
    return int(key) if key.isdecimal() else -1, key
