"""`gnas train`: everything that can be refused is refused here, and then the processes start."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import distributed

from gnas.config import load_config, restore_config
from gnas.engine.checks import check_config
from gnas.engine.data_checks import check_box_sizes, check_distinct_targets
from gnas.engine.datasets import Datasets, find_datasets
from gnas.engine.folder import (
    check_evaluation_files,
    explaining_a_full_disk,
    holds_run,
    read_finished_results,
    remove_unfinished_saves,
    save_config,
    set_aside_damaged_model,
)
from gnas.engine.initialization import build_initial_model, check_weight_conventions
from gnas.engine.launch import TORCHRUN_URL, check_shared_directory, launch
from gnas.engine.lineage import Lineage, trace
from gnas.engine.publishing import REPORT_FILE, publish, write_report
from gnas.engine.resuming import check_test_data, continue_or_start, migrate_run_config
from gnas.engine.solver import build_optimizer
from gnas.engine.stored_datasets import resolve_stored_datasets
from gnas.engine.trainer import MODEL_FILE, Trainer
from gnas.evaluation.results import RESULTS_FILE, format_table
from gnas.model_file import ModelFile
from gnas.runtime import half_precision
from recipnorm.common.errors import UserError
from recipnorm.common.log import logger, logging_to
from recipnorm.common.runtime import has_gpu_without_cuda_build
from recipnorm.common.storage import locked


@dataclass
class Cluster:
    """Detectron2's flags for several processes."""

    processes: int = 1
    machines: int = 1
    machine_rank: int = 0
    dist_url: str = "auto"

    def apply_torchrun_environment(self) -> "Cluster":
        """Under torchrun, each process has already been started, as if on a machine of its own."""
        if not distributed.is_torchelastic_launched():
            return self
        if self != Cluster():
            raise UserError(
                "torchrun starts the processes: remove --num-gpus and the machine flags"
            )
        return Cluster(1, int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"]), TORCHRUN_URL)

    def check(self) -> None:
        if not 0 <= self.machine_rank < self.machines:
            raise UserError("--machine-rank must be at least 0, and below --num-machines")
        if self.machines > 1 and self.dist_url == "auto":
            raise UserError("several machines need --dist-url tcp://HOST:PORT of the first one")


def configure(name: str | None, opts: list[str], processes: int, eval_only: bool) -> CfgNode:
    """The command line's config. To score a model, the model's own config will do."""
    if name:
        return load_config(name, opts, gpu=processes > 1 or has_gpu_without_cuda_build())
    if not eval_only:
        raise UserError("--config-file is missing; try gnas_mini.yaml")
    path = _model_path(dict(zip(opts[::2], opts[1::2], strict=False)).get("MODEL.WEIGHTS", ""))
    opts = ["OUTPUT_DIR", str(path.parent / "eval"), *opts]
    file = ModelFile.load(path)
    cfg = restore_config(file.config, str(path), opts, gpu=processes > 1)
    resolve_stored_datasets(cfg, file, opts[::2])
    return cfg


def read_training_inputs(cfg: CfgNode) -> tuple[Datasets, Lineage]:
    datasets = find_datasets(cfg, training=True)
    lineage = trace(cfg, datasets)
    sources = datasets.find_source_domains(lineage["trained_on"], lineage["training_images"])
    check_distinct_targets(datasets, sources)
    return datasets, lineage


def check_initial_model(cfg: CfgNode, class_names: list[str]) -> None:
    """Build it on the CPU: on GPU 0, the parent of several processes would keep that memory."""
    check_weight_conventions(cfg)
    with refusing_bad_models():
        cpu_cfg = _clone_for_cpu(cfg)
        build_optimizer(cpu_cfg, build_initial_model(cpu_cfg, class_names))


def _clone_for_cpu(cfg: CfgNode) -> CfgNode:
    cfg = cfg.clone()
    cfg.MODEL.DEVICE = "cpu"
    return cfg


def train(cfg: CfgNode, resume: bool = False, cluster: Cluster | None = None) -> None:
    """Search, retrain and score, into ``cfg.OUTPUT_DIR``."""
    cluster, cfg = cluster or Cluster(), cfg.clone()
    cluster.check()
    check_config(cfg, True, cluster.processes, cluster.machines)
    folder, first_machine = Path(cfg.OUTPUT_DIR), cluster.machine_rank == 0
    if resume:
        migrate_run_config(cfg)
    datasets, lineage = read_training_inputs(cfg)
    cfg.MODEL.ROI_HEADS.NUM_CLASSES = len(datasets.class_names)
    if cluster.machines > 1:  # each machine would draw another
        cfg.SEED = max(cfg.SEED, 0)
    continue_or_start(cfg, lineage, resume or not first_machine)
    if results := read_finished_results(folder):
        check_test_data(results, datasets, folder)
        if first_machine:
            print(f"{format_table(results)}\n\nThe run in {folder} had finished already.")
        if first_machine and not (folder / REPORT_FILE).exists():
            with locked(folder), logging_to(folder / "log.txt"):
                remove_unfinished_saves(folder)
                write_report(cfg, ModelFile.load(folder / MODEL_FILE), datasets)
        return
    check_initial_model(cfg, datasets.class_names)
    if not holds_run(folder):
        check_box_sizes(cfg, datasets.train)
    with locked(folder) if first_machine else nullcontext():
        if resume and first_machine and not holds_run(folder):
            print(f"No checkpoint in {folder}: starting at step 0.", flush=True)
        if first_machine:
            # Again: another run may have come and gone meanwhile.
            continue_or_start(cfg, lineage, resume)
            remove_unfinished_saves(folder)
            set_aside_damaged_model(folder)
            (folder / RESULTS_FILE).unlink(missing_ok=True)
            save_config(cfg)
        launch(partial(_train, cfg, datasets, lineage), cfg, **vars(cluster))


def evaluate(cfg: CfgNode, cluster: Cluster | None = None, overwrite: bool = False) -> None:
    """Score ``cfg.MODEL.WEIGHTS``. Beside a run, the results go into the subfolder ``eval``."""
    cluster, cfg = cluster or Cluster(), cfg.clone()
    cluster.check()
    check_config(cfg, False, cluster.processes, cluster.machines)
    path = _model_path(cfg.MODEL.WEIGHTS)
    file = ModelFile.load(path)
    cfg.INPUT.PIXEL_RANGE = cfg.INPUT.PIXEL_RANGE or tuple(file.config.get("INPUT.PIXEL_RANGE", ()))
    with refusing_bad_models():
        file.build(_clone_for_cpu(cfg), str(path))
    datasets = find_datasets(cfg, False, file.class_names, file.ignored_classes)
    check_distinct_targets(
        datasets, datasets.find_source_domains(file.trained_on, file.training_images)
    )
    if holds_run(Path(cfg.OUTPUT_DIR)):
        cfg.OUTPUT_DIR = str(Path(cfg.OUTPUT_DIR, "eval"))
    check_evaluation_files(Path(cfg.OUTPUT_DIR), overwrite)
    with locked(Path(cfg.OUTPUT_DIR)) if cluster.machine_rank == 0 else nullcontext():
        launch(partial(_evaluate, cfg, datasets), cfg, **vars(cluster))


def _model_path(weights: str) -> Path:
    if not weights or (weights.startswith("timm/") and not Path(weights).exists()):
        raise UserError("--eval-only needs a trained model: add MODEL.WEIGHTS RUN/model_final.pth")
    return Path(weights).expanduser()


@contextmanager
def refusing_bad_models() -> Iterator[None]:
    """Detectron2's modules check their settings with assertions and look-ups as they are built."""
    try:
        yield
    except (AssertionError, KeyError, ValueError, IndexError, TypeError) as error:
        where = traceback.extract_tb(error.__traceback__)[-1]
        cause = " ".join(f"{type(error).__name__} {error} in `{where.line}`".split())
        raise UserError(f"the config describes no model that can be built: {cause}") from None


def _train(cfg: CfgNode, datasets: Datasets, lineage: Lineage) -> None:
    advice = "The last checkpoint is intact: make room, and repeat the command with --resume"
    with explaining_a_full_disk(Path(cfg.OUTPUT_DIR), advice), _prepared(cfg, datasets):
        check_shared_directory(Path(cfg.OUTPUT_DIR))
        if len(set(comm.all_gather(lineage["input_hashes"]["labelled"]))) > 1:
            raise UserError("DATASETS.TRAIN has other images or labels on different machines")
        Trainer(cfg, datasets, lineage).run()


def _evaluate(cfg: CfgNode, datasets: Datasets) -> None:
    file = ModelFile.load(_model_path(cfg.MODEL.WEIGHTS))
    full_disk = explaining_a_full_disk(Path(cfg.OUTPUT_DIR), "Make room, and repeat the command")
    with full_disk, _prepared(cfg, datasets):
        publish(cfg, file, datasets)


@contextmanager
def _prepared(cfg: CfgNode, datasets: Datasets) -> Iterator[None]:
    """What each process does first."""
    with logging_to(Path(cfg.OUTPUT_DIR, "log.txt")):
        precision = str(half_precision(cfg) or "float32").removeprefix("torch.")
        processes = comm.get_world_size()
        logger.info(f"{cfg.OUTPUT_DIR}: {processes} process(es) on {cfg.MODEL.DEVICE}, {precision}")
        if datasets.train:
            logger.info(f"Training on {len(datasets.train):,} images, with seed {cfg.SEED}")
        if datasets.unlabelled:
            logger.info(f"Adapting to {len(datasets.unlabelled):,} unlabelled images")
        for line in datasets.describe_omissions():
            logger.info(line)
        yield
