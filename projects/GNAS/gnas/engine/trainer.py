"""The whole job: search and retrain in turn (Algorithm 1), then score."""

from pathlib import Path

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import nn

from gnas.config import flatten
from gnas.data.loader import TrainingBatches
from gnas.engine.datasets import Datasets
from gnas.engine.feature_cache import remove_own_cache, use_cache
from gnas.engine.initialization import build_initial_model, read_parent_genotype
from gnas.engine.lineage import Lineage
from gnas.engine.phase import PhaseTrainer
from gnas.engine.publishing import publish
from gnas.model_file import ModelFile
from gnas.modeling.box_head import cell_kinds, genotype_of, with_genotype
from gnas.modeling.rcnn import has_second_domain
from gnas.modeling.weights import State
from gnas.nas.genotype import GENOTYPE_FILE, Genotype, derive, dumps, load_genotype
from gnas.nas.network import alphas_of
from recipnorm.common.log import logger
from recipnorm.common.seeding import seed_torch
from recipnorm.common.storage import save_text

MODEL_FILE = "model_final.pth"


class Trainer:
    """Runs whatever ``OUTPUT_DIR`` does not hold yet. Every process of a job has one."""

    def __init__(self, cfg: CfgNode, datasets: Datasets, lineage: Lineage) -> None:
        self.cfg, self.datasets, self.folder = cfg, datasets, Path(cfg.OUTPUT_DIR)
        self.lineage = lineage

    def run(self) -> None:
        path = self.folder / MODEL_FILE
        if not all(comm.all_gather(path.exists())):
            file = self.train()
            if comm.is_main_process():
                remove_own_cache(self.cfg)
                file.save(path)
            comm.synchronize()
        # From the file, so that every process scores the first one's running statistics.
        publish(self.cfg, ModelFile.load(path), self.datasets)

    def train(self) -> ModelFile:
        cfg = self.cfg
        kinds = cell_kinds(cfg)
        genotype = genotype_of(cfg, kinds) if kinds else None
        # A run that training version 1 began has searched, or is searching, for its own cells.
        if kinds and not cfg.MODEL.GNAS.GENOTYPE and self.lineage["training_version"] > 1:
            genotype = read_parent_genotype(cfg)
            if genotype:
                logger.info(f"Keeping the cells of {cfg.MODEL.WEIGHTS}, without a search.")
        searching = bool(kinds) and genotype is None
        model = None
        for round_ in range(cfg.SEARCH.ROUNDS if searching else 1):
            suffix = f"_{round_ + 1}" if round_ else ""
            if searching:
                genotype = self._search(f"search{suffix}", 2 * round_, model)
            self._save_genotype(genotype, self.folder)
            name = f"retrain{suffix}" if kinds else "train"
            model = self._phase(name, with_genotype(cfg, genotype), 2 * round_ + 1)
        assert model is not None
        weights = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
        return ModelFile(weights, flatten(cfg), genotype, self.datasets.class_names, **self.lineage)

    def _search(self, name: str, number: int, last_round: nn.Module | None) -> Genotype:
        """A finished search is never repeated: on a GPU it might find other cells."""
        found = self.folder / name / GENOTYPE_FILE
        if all(comm.all_gather(found.exists())):
            return load_genotype(found, cell_kinds(self.cfg))
        start = last_round.state_dict() if last_round else None
        genotype = derive(alphas_of(self._phase(name, search_config(self.cfg), number, start)))
        self._save_genotype(genotype, found.parent)
        return genotype

    def _phase(self, name: str, cfg: CfgNode, number: int, start: State | None = None) -> nn.Module:
        logger.info(f"Phase {name}: {cfg.SOLVER.MAX_ITER:,} steps")
        seed = [cfg.SEED, number]
        seed_torch(*seed)
        model = build_initial_model(cfg, self.datasets.class_names, start)
        solver = self.cfg.SOLVER
        use_cache(model, cfg, solver.MAX_ITER * solver.IMS_PER_BATCH / len(self.datasets.train))
        batches = TrainingBatches(
            cfg, self.datasets.train, seed, has_second_domain(cfg), self.datasets.unlabelled
        )
        PhaseTrainer(cfg, model, batches, self.folder / name).train(self.lineage)
        torch.cuda.empty_cache()
        return model

    @staticmethod
    def _save_genotype(genotype: Genotype | None, folder: Path) -> None:
        if genotype and comm.is_main_process():
            save_text(dumps(genotype), folder / GENOTYPE_FILE)


def search_config(cfg: CfgNode) -> CfgNode:
    """The retrain's config, with the search's length and image size."""
    cfg = with_genotype(cfg, None)
    stretch = cfg.SEARCH.MAX_ITER / cfg.SOLVER.MAX_ITER
    cfg.SOLVER.STEPS = tuple(round(step * stretch) for step in cfg.SOLVER.STEPS)
    cfg.SOLVER.MAX_ITER = cfg.SEARCH.MAX_ITER
    if cfg.SEARCH.IMAGE_SIZE:
        short_side, cfg.INPUT.MAX_SIZE_TRAIN = cfg.SEARCH.IMAGE_SIZE
        cfg.INPUT.MIN_SIZE_TRAIN = (short_side,)
    return cfg
