"""A run's folder belongs to one run, with one set of settings."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from gnas.engine.publishing import REPORT_FILE
from gnas.engine.trainer import MODEL_FILE
from gnas.evaluation.bootstrap import RANKINGS_FILE
from gnas.evaluation.results import RESULTS_FILE, format_table
from gnas.nas.genotype import GENOTYPE_FILE
from recipnorm.common.checkpoints import list_checkpoints
from recipnorm.common.errors import CorruptFileError, UserError, is_disk_full
from recipnorm.common.files import check_overwrite, contains_bytes
from recipnorm.common.storage import load_tensors, read_file, rename_corrupt_file, save_text
from recipnorm.page.saving import is_rendered_page

CONFIG_FILE = "config.yaml"
_PHASE_NAME = re.compile(r"(search|retrain|train)(_\d+)?")
_HEADER = "# Every setting of this run, written by gnas train.\n"


def list_weight_files(directory: Path) -> list[Path]:
    """The run's model, if it exists, and then the checkpoints of each phase."""
    model = [directory / MODEL_FILE] if os.path.lexists(directory / MODEL_FILE) else []
    return model + [path for phase in _list_phases(directory) for path in list_checkpoints(phase)]


def _list_phases(directory: Path) -> list[Path]:
    return [path for path in sorted(directory.glob("*")) if _PHASE_NAME.fullmatch(path.name)]


def holds_run(folder: Path) -> bool:
    scored = (folder / RESULTS_FILE).exists() and (folder / CONFIG_FILE).exists()
    return scored or bool(list_weight_files(folder)) or any(folder.glob(f"search*/{GENOTYPE_FILE}"))


def read_finished_results(directory: Path) -> dict[str, Any] | None:
    """The run's results, unless they or its model are missing or corrupt."""
    if not all(os.path.lexists(directory / name) for name in (MODEL_FILE, RESULTS_FILE)):
        return None
    try:
        load_tensors(directory / MODEL_FILE)
        results = json.loads(read_file(directory / RESULTS_FILE))
        format_table(results)
    except (CorruptFileError, ValueError, LookupError, TypeError):
        return None
    return results


def set_aside_damaged_model(folder: Path) -> None:
    """The last checkpoint then gives the model again."""
    if not os.path.lexists(path := folder / MODEL_FILE):
        return
    try:
        load_tensors(path)
    except CorruptFileError as error:
        if list_weight_files(folder) == [path]:
            raise
        print(f"{error}. Going back to the last checkpoint.")
        rename_corrupt_file(path)


def remove_unfinished_saves(folder: Path) -> None:
    """Those of a killed run, and none of another run that lies inside this folder."""
    for pattern in (".*.partial", "search*/.genotype.*.partial", "*/.step_*.partial"):
        for leftover in folder.glob(pattern):
            leftover.unlink()


@contextmanager
def explaining_a_full_disk(folder: Path, advice: str) -> Iterator[None]:
    """Whichever file meets it first: a checkpoint, the metrics or the log."""
    try:
        yield
    except (OSError, UserError) as error:
        if not is_disk_full(error):
            raise
        cause: Any = error.__context__ if isinstance(error, UserError) else error
        raise UserError(f"{folder}: {cause.strerror}. {advice}") from None


def save_config(cfg: CfgNode) -> None:
    save_text(_HEADER + cfg.dump(), Path(cfg.OUTPUT_DIR, CONFIG_FILE))


def check_new_run_files(directory: Path) -> None:
    """A run that ended before its first checkpoint may be written over, and nothing else may."""
    config = directory / CONFIG_FILE
    if config.is_file() and read_file(config).startswith(_HEADER.encode()):
        return
    names = CONFIG_FILE, RESULTS_FILE, REPORT_FILE, RANKINGS_FILE, GENOTYPE_FILE
    metrics = [phase / "metrics.json" for phase in _list_phases(directory)]
    for path in (*(directory / name for name in names), *metrics):
        if os.path.lexists(path):
            raise UserError(f"this run would replace {path}: set another OUTPUT_DIR")


def check_evaluation_files(directory: Path, overwrite: bool) -> None:
    """With `overwrite`, an evaluation may replace an earlier evaluation's files, and no others."""
    results = directory / RESULTS_FILE
    check_overwrite(results, overwrite, lambda p: contains_bytes(p, b'"training_fingerprint"', -1))
    check_overwrite(directory / RANKINGS_FILE, overwrite, lambda _: results.exists())
    check_overwrite(directory / REPORT_FILE, overwrite, is_rendered_page)
