"""Finished runs, and which of them may be averaged or ranked together."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gnas.evaluation.results import RESULTS_FILE
from gnas.nas.genotype import GENOTYPE_FILE, Genotype, load_genotype
from recipnorm.common.errors import UserError

VERSION_KEY = "training version"
INPUTS_KEY = "hash of the initial weights and unlabelled images"
_GENOTYPE_KEY = "MODEL.GNAS.GENOTYPE"


@dataclass
class Run:
    """
    Attributes:
        footing: what runs must share to be ranked: the protocol, and the data on both sides.
        settings: those that are not at their defaults, without the seed, and `VERSION_KEY` and
            `INPUTS_KEY`. A genotype that was given as a file stands here by its contents.
    """

    name: str
    results: dict[str, Any]
    footing: Hashable
    settings: dict[str, Any]
    seed: int
    genotype: Genotype

    @classmethod
    def of(cls, name: str, results: dict[str, Any], genotype: Genotype) -> "Run":
        lists = sorted(
            (
                name,
                domain["fingerprint"],
                domain.get("content_hash", ""),
                name in results["sources"],
                *sorted(domain["classes"]),
            )
            for name, domain in results["domains"].items()
        )
        hashes = dict(results.get("input_hashes", {}))
        training = (
            *results["trained_on"],
            results["training_fingerprint"],
            hashes.pop("labelled", ""),
        )
        settings = dict(results["settings"])
        settings[VERSION_KEY] = results.get("training_version", 1)
        settings[INPUTS_KEY] = digest_of(hashes)
        if genotype and settings.get(_GENOTYPE_KEY, "random") not in ("random", "search"):
            settings[_GENOTYPE_KEY] = f"cells#{digest_of(genotype)}"
        footing = results["protocol"], training, tuple(lists)
        return cls(name, results, footing, settings, results["seed"], genotype)


def digest_of(value: Any) -> str:
    """Recognises anything that JSON can hold."""
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=6).hexdigest()


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """Each is named by its path below the folder that holds them all."""
    distinct = {folder.resolve(): folder for folder in folders}
    root = os.path.commonpath([path.parent for path in distinct])
    return [read_run(given, path.relative_to(root).as_posix()) for path, given in distinct.items()]


def read_run(folder: Path, name: str) -> Run:
    path = folder / RESULTS_FILE
    try:
        results = json.loads(path.read_bytes())
        run = Run.of(name, results, {})
        cells, file = results["cells"], folder / GENOTYPE_FILE
        return Run.of(name, results, load_genotype(file, cells)) if cells and file.exists() else run
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; is {folder} a finished run?") from None
    except KeyError as error:
        raise UserError(f"{path}: not the results of a run: it has no {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{path}: not the results of a run: {error}") from None


def by_footing(runs: Iterable[Run]) -> list[list[Run]]:
    return _partition(runs, lambda run: run.footing)


def by_settings(runs: Iterable[Run]) -> dict[str, list[Run]]:
    """Runs that differ only in their seeds, under a name for each such group."""
    groups = _partition(runs, lambda run: json.dumps(run.settings, sort_keys=True))
    for group in groups:
        for first, *copies in _partition(group, lambda run: run.seed):
            if copies:  # they would pass for seeds that agree
                raise UserError(
                    f"{first.name} and {copies[0].name} have the same settings and the same seed, "
                    f"{first.seed}: name only one of them"
                )
    stems = [_stem([run.name for run in group]) for group in groups]
    return {
        stem if stem and stems.count(stem) == 1 else ", ".join(run.name for run in group): group
        for stem, group in zip(stems, groups, strict=True)
    }


def _stem(names: list[str]) -> str:
    """``gnas`` for gnas_0 and gnas_1. Empty unless the names differ only in a last number."""
    stems = {name.rstrip("0123456789").removesuffix("seed").rstrip("_-/") for name in names}
    return stems.pop() if len(stems) == 1 < len(names) else ""


def _partition(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    parts = defaultdict(list)
    for run in runs:
        parts[key(run)].append(run)
    return list(parts.values())
