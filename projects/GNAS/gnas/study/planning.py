"""What each of a study's runs will say of itself, worked out before any of them is trained."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from detectron2.config import CfgNode

from gnas.config import INCIDENTAL, Settings, flatten, load_config
from gnas.engine.checks import check_config
from gnas.engine.datasets import Datasets
from gnas.engine.initialization import WEIGHT_KEYS
from gnas.engine.job import read_training_inputs
from gnas.engine.lineage import Lineage, identify_test_data
from gnas.engine.scoring import recorded_settings
from gnas.model_file import ModelFile
from gnas.modeling.box_head import cell_kinds, genotype_of
from gnas.report.runs import Run, digest_of
from gnas.study.definition import Row, Study
from gnas.study.records import Contents, portable
from recipnorm.common.errors import UserError
from recipnorm.common.files import hash_file
from recipnorm.common.runtime import has_gpu_without_cuda_build

_OWN_KEYS = {"SEED": "--seeds", "OUTPUT_DIR": "--output"}
# The prefixes of the keys that `read_training_inputs` depends on.
_INPUT_KEYS = (
    "DATASETS.",
    "DATALOADER.FILTER_EMPTY_ANNOTATIONS",
    "INPUT.PIXEL_RANGE",
    *WEIGHT_KEYS,
)


@dataclass
class Trial:
    """One row with one seed.

    Attributes:
        expected: the run that it will give, without any figure.
        overrides: the keys that it takes from the command line.
    """

    row: str
    cfg: CfgNode
    expected: Run
    contents: Contents
    overrides: list[str]
    datasets: Datasets
    lineage: Lineage

    def __str__(self) -> str:
        return f"row {self.row}, seed {self.cfg.SEED}"

    @property
    def key(self) -> str:
        """The same for any study that needs this run."""
        run = self.expected
        return f"{digest_of([run.footing, run.settings])}_seed{run.seed}"

    def matches(self, run: Run) -> bool:
        if run.seed != self.expected.seed:
            return False
        run = portable(run, self.contents)
        return (run.footing, run.settings) == (self.expected.footing, self.expected.settings)


class _Data(NamedTuple):
    """What a run's data decides. The domains and the sources are as in results.json."""

    datasets: Datasets
    lineage: Lineage
    domains: dict[str, dict[str, Any]]
    sources: list[str]


def plan(study: Study, opts: Sequence[str], processes: int = 1) -> list[Trial]:
    """Every row with the first seed, and then with the next, so that a part is a fair table."""
    load_config(study.rows[0].config, opts)  # its own mistakes are not blamed on a row
    overrides = dict(zip(opts[::2], opts[1::2], strict=True))
    for key in overrides:
        if all(key in row.settings for row in study.rows):
            raise UserError(f"{key} would change nothing: each of these rows sets it for itself")
    trials: list[Trial] = []
    data: dict[str, _Data] = {}
    for row in study.rows:
        with blaming(study, row.name):
            cfg = _configure(row, study.settings | overrides | row.settings, processes)
            settings = flatten(cfg).items()
            lists = str([value for key, value in settings if key.startswith(_INPUT_KEYS)])
            if lists not in data:
                data[lists] = _describe_data(cfg)
            taken = [key for key in overrides if key not in (*row.settings, *INCIDENTAL)]
            trials += _trials(row.name, cfg, data[lists], study.seeds, taken)
    first: dict[str, Trial] = {}
    for trial in trials:
        if (other := first.setdefault(trial.key, trial)) is not trial:
            raise UserError(f"{study.origin}: the rows {other.row} and {trial.row} are the same")
    return sorted(trials, key=lambda trial: study.seeds.index(trial.cfg.SEED))


@contextmanager
def blaming(study: Study, row: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        cause = str(error).removeprefix("command line: ")
        raise UserError(f"{study.origin}, row {row}: {cause}") from None


def _configure(row: Row, settings: Settings, processes: int) -> CfgNode:
    for key in _OWN_KEYS.keys() & settings:
        raise UserError(f"a study sets {key} itself: use {_OWN_KEYS[key]}")
    opts = [word for pair in settings.items() for word in pair]
    cfg = load_config(row.config, opts, gpu=processes > 1 or has_gpu_without_cuda_build())
    check_config(cfg, True, processes)
    return cfg


def _describe_data(cfg: CfgNode) -> _Data:
    datasets, lineage = read_training_inputs(cfg)
    if not datasets.test:
        raise UserError("nothing to score: set DATASETS.TEST")
    domains = {}
    sources = datasets.find_source_domains(lineage["trained_on"], lineage["training_images"])
    for name, records in datasets.test.items():
        domains[datasets.domains[name]] = {
            "dataset": name,
            "classes": datasets.class_names,
            **identify_test_data(records),
        }
    return _Data(datasets, lineage, domains, sources)


def _trials(
    row: str, cfg: CfgNode, data: _Data, seeds: Sequence[int], overrides: list[str]
) -> Iterator[Trial]:
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(data.datasets.class_names)
    file = ModelFile({}, flatten(cfg), None, data.datasets.class_names, **data.lineage)
    settings = json.loads(json.dumps(recorded_settings(cfg, file)))  # as stored: tuples are lists
    results = {
        "protocol": file.protocol,
        "domains": data.domains,
        "sources": data.sources,
        "trained_on": file.trained_on,
        "training_fingerprint": file.training_fingerprint,
        "input_hashes": file.input_hashes,
        "training_version": file.training_version,
        "settings": settings,
    }
    contents = _contents(settings, file.adapted_on)
    genotype = genotype_of(cfg, cell_kinds(cfg)) or {}
    for seed in seeds:
        cfg = cfg.clone()
        cfg.SEED = seed
        expected = portable(Run.of(row, results | {"seed": seed}, genotype), contents)
        yield Trial(row, cfg, expected, contents, overrides, data.datasets, data.lineage)


def _contents(settings: Settings, adapted_on: list[str]) -> Contents:
    contents: Contents = {}
    for key, value in settings.items():
        if key == "DATASETS.UNLABELLED":
            contents[key] = value, f"images#{digest_of(adapted_on)}"
        elif key.endswith(".WEIGHTS") and (path := Path(str(value)).expanduser()).is_file():
            contents[key] = value, f"file#{hash_file(path)}"
    return contents
