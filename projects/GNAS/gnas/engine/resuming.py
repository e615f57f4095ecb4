"""Whether a command continues the run in ``OUTPUT_DIR``: by settings and file contents."""

import secrets
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from gnas.config import (
    INCIDENTAL,
    Settings,
    assign,
    default_config,
    flatten,
    is_same_value,
    read_settings,
)
from gnas.engine.datasets import Datasets
from gnas.engine.folder import CONFIG_FILE, check_new_run_files, holds_run, list_weight_files
from gnas.engine.initialization import WEIGHT_KEYS
from gnas.engine.lineage import Lineage, identify_test_data
from gnas.evaluation.results import RESULTS_FILE
from gnas.model_file import migrate_settings
from gnas.modeling.box_head import cell_kinds, genotype_of
from gnas.nas.genotype import GENOTYPE_FILE, load_genotype
from recipnorm.common.errors import CorruptFileError, UserError
from recipnorm.common.storage import load_tensors

# These only say where the data is and how to read it. Its contents are compared instead.
_DATA_KEYS = [f"DATASETS.{key}" for key in ("TRAIN", "UNLABELLED", "BOX_CONVENTIONS")]
_TEST_DATA_KEYS = ["DATASETS.TEST", "DATASETS.SOURCE_TEST"]
# The packaged configs gave these keys other values in training version 1.
_VERSION_1_KEYS = (
    "INPUT.MIN_BOX_AREA",
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    "MODEL.GNAS.AUTHORS_HEAD.NODE_CHANNELS",
    "MODEL.GNAS.AUTHORS_HEAD.CONV_BIAS",
)


def migrate_run_config(cfg: CfgNode) -> None:
    """A run that training version 1 began continues with that version's defaults."""
    directory = Path(cfg.OUTPUT_DIR)
    if (lineage := _load_lineage(directory)) and lineage["training_version"] == 1:
        stored, current = _read_run_settings(directory), flatten(cfg)
        for key in _VERSION_1_KEYS:
            if stored[key] != current[key]:
                print(f"Continuing with the run's {key} {stored[key]}.")
                assign(cfg, key, stored[key])


def continue_or_start(cfg: CfgNode, lineage: Lineage, resume: bool) -> None:
    """Reject a command that would disturb the run in ``OUTPUT_DIR``.

    A seed of −1 in `cfg` is resolved, and `lineage` gets the training version of a resumed run.
    """
    directory = Path(cfg.OUTPUT_DIR)
    if not holds_run(directory):
        check_new_run_files(directory)
        cfg.SEED = cfg.SEED if cfg.SEED >= 0 else secrets.randbelow(1 << 31)
        return
    if not resume:
        raise UserError(
            f"{directory} already holds a run: pass --resume, or set another OUTPUT_DIR"
        )
    if (directory / RESULTS_FILE).exists() and not list_weight_files(directory):
        raise UserError(
            f"{directory} holds a run's results without its weights: set another OUTPUT_DIR"
        )
    stored, stored_lineage = _read_run_settings(directory), _load_lineage(directory)
    cfg.SEED = cfg.SEED if cfg.SEED >= 0 else stored["SEED"]
    if changes := _find_setting_changes(cfg, stored, stored_lineage):
        raise UserError(f"cannot resume {directory} with changed settings: {'; '.join(changes)}")
    if stored_lineage:
        if changed := _find_input_changes(lineage, stored_lineage):
            raise UserError(f"cannot resume {directory}: its {' and '.join(changed)} has changed")
        lineage["training_version"] = stored_lineage["training_version"]


def check_test_data(results: dict[str, Any], datasets: Datasets, directory: Path) -> None:
    """Reject presenting a finished run's `results` as those of other evaluation data."""
    domains = results["domains"].values()
    key = "content_hash" if all("content_hash" in domain for domain in domains) else "fingerprint"
    current = Counter(identify_test_data(records)[key] for records in datasets.test.values())
    sources = {datasets.domains[name] for name in datasets.sources}
    if current != Counter(domain[key] for domain in domains) or sources & {*results["targets"]}:
        raise UserError(
            f"the run in {directory} has finished, and its evaluation data has changed since: "
            "to evaluate its model on the new data, use --eval-only"
        )


def _read_run_settings(directory: Path) -> Settings:
    # A key that the run's version did not have yet was at its default.
    return flatten(default_config()) | migrate_settings(read_settings(directory / CONFIG_FILE))


def _load_lineage(directory: Path) -> dict[str, Any]:
    """From the model or any checkpoint: all have the same. Empty if every one is corrupt."""
    for path in list_weight_files(directory):
        with suppress(CorruptFileError):
            if "training_fingerprint" in (state := load_tensors(path)):
                stored = {key: state[key] for key in Lineage.__annotations__ if key in state}
                return {"training_version": 1} | stored
    return {}


def _find_setting_changes(cfg: CfgNode, stored: Settings, lineage: dict[str, Any]) -> list[str]:
    ignored_keys = {*INCIDENTAL, *_TEST_DATA_KEYS, *(_DATA_KEYS if lineage else ())}
    if "input_hashes" in lineage:
        ignored_keys.update(WEIGHT_KEYS)
    changes, kinds, path = [], cell_kinds(cfg), Path(cfg.OUTPUT_DIR, GENOTYPE_FILE)
    was_given = stored["MODEL.GNAS.GENOTYPE"] not in ("", "search")
    if was_given and path.exists() and (genotype := genotype_of(cfg, kinds)):
        ignored_keys.add("MODEL.GNAS.GENOTYPE")
        if genotype != load_genotype(path, kinds) and stored["SEED"] == cfg.SEED:
            changes.append(f"{cfg.MODEL.GNAS.GENOTYPE} is no longer the same as {path}")
    return changes + [
        f"{key} from {stored[key]} to {value}"
        for key, value in flatten(cfg).items()
        if key not in ignored_keys and not is_same_value(value, stored[key])
    ]


def _find_input_changes(lineage: Lineage, stored: dict[str, Any]) -> list[str]:
    if "input_hashes" not in stored:  # format 1
        is_same = (stored["training_fingerprint"], stored["adapted_on"]) == (
            lineage["training_fingerprint"],
            lineage["adapted_on"],
        )
        return [] if is_same else ["training data"]
    names = {"labelled": "training data", "unlabelled": "unlabelled training data"}
    return [
        names.get(key, key)
        for key, value in stored["input_hashes"].items()
        if lineage["input_hashes"][key] != value
    ]
