"""Training one model for one phase."""

from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.utils import comm
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gnas.data.loader import Batch, TrainingBatches, load
from gnas.engine.average import WeightAverage
from gnas.engine.lineage import Lineage
from gnas.engine.progress import PERIOD, Progress
from gnas.engine.solver import build_optimizer, rate_factor
from gnas.runtime import autocast, half_precision
from recipnorm.common.checkpoints import Checkpoints
from recipnorm.common.errors import Stopped
from recipnorm.common.log import logger
from recipnorm.common.seeding import seed_torch
from recipnorm.common.stopping import deferred_stop

CLIP_TYPES = ("full_model", "value")


class PhaseTrainer:
    """A model with its own optimizer and folder, trained for ``SOLVER.MAX_ITER`` steps.

    A step's images, random numbers and learning rate follow from its number. So a checkpoint needs
    only the model and the optimizer, and a resumed run is the same as an unbroken one.
    """

    def __init__(
        self, cfg: CfgNode, model: nn.Module, batches: TrainingBatches, folder: Path
    ) -> None:
        self.cfg, self.model, self.batches, self.folder = cfg, model.train(), batches, folder
        self.optimizer = build_optimizer(cfg, model)
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.scaler = torch.amp.GradScaler(enabled=half_precision(cfg) == torch.float16)
        self.average = WeightAverage(model, cfg.SOLVER.AVERAGE_DECAY)
        self.checkpoints = Checkpoints(folder)
        self.step = 0
        self._forward = model
        if comm.get_world_size() > 1:
            # A static graph may have parameters that nothing reads, such as a spare FPN level's.
            options: dict[str, Any] = {"broadcast_buffers": False, "static_graph": True}
            self._forward = DistributedDataParallel(model, **options)

    def train(self, lineage: Lineage) -> None:
        """Train from the last good checkpoint, if there is one, to the end."""
        solver = self.cfg.SOLVER
        progress = Progress(self.folder, self.model, solver.MAX_ITER, self._resume())
        with deferred_stop() as stop_signal:
            for batch in load(self.batches, range(self.step, solver.MAX_ITER), self.cfg):
                self._learn(batch, progress)
                due = solver.CHECKPOINT_PERIOD and self.step % solver.CHECKPOINT_PERIOD == 0
                if saved := due or self.step == solver.MAX_ITER:
                    self._save(batch, progress, lineage)
                elif self.step % PERIOD == 0 or self.step == 1:
                    progress.write()
                # After the save, so that a signal during a phase's last one is not missed.
                if signal := max(comm.all_gather(stop_signal())):
                    if not saved:
                        self._save(batch, progress, lineage)
                    raise Stopped(signal, f" and saved at step {self.step} of {self.folder.name}")
        self.average.apply()
        if comm.is_main_process():
            self.checkpoints.keep_last_only()

    def _learn(self, batch: Batch, progress: Progress) -> None:
        try:
            values = self.run_step(batch)
        except (FloatingPointError, AssertionError) as error:
            # This is how Detectron2's own RPN and its IoU losses meet a NaN.
            if isinstance(error, AssertionError) and "bad box" not in str(error):
                raise
            raise progress.divergence("boxes are not finite", self.step + 1, batch) from None
        rate = self.cfg.SOLVER.BASE_LR * rate_factor(self.cfg.SOLVER, self.step - 1)
        progress.add(self.step, values, batch, rate)

    def run_step(self, batch: Batch) -> dict[str, Tensor]:
        """Update the weights and alphas once (Equation 16). Returns the losses, on the device."""
        seed_torch(*self.batches.seed, self.step, comm.get_rank())
        factor = rate_factor(self.cfg.SOLVER, self.step)
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * factor
        with EventStorage(self.step), autocast(self.cfg):
            losses = self._forward(batch)
        self.scaler.scale(sum(losses.values())).backward()
        self.scaler.unscale_(self.optimizer)
        norm = self._clip_gradients()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.average.update(self.step)
        self.step += 1
        values = {name: loss.detach().float() for name, loss in losses.items()}
        # In float16 a gradient overflows now and then by design, and the scaler skips that step.
        return values if self.scaler.is_enabled() else values | {"grad_norm": norm}

    def _clip_gradients(self) -> Tensor:
        clip = self.cfg.SOLVER.CLIP_GRADIENTS
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = nn.utils.get_total_norm(gradients, clip.NORM_TYPE, foreach=True)
        if clip.ENABLED and clip.CLIP_TYPE == "value":
            nn.utils.clip_grad_value_(self.parameters, clip.CLIP_VALUE, foreach=True)
        elif clip.ENABLED:
            nn.utils.clip_grads_with_norm_(self.parameters, clip.CLIP_VALUE, norm, foreach=True)
        return norm

    def _save(self, batch: Batch, progress: Progress, lineage: Lineage) -> None:
        progress.write()
        weights = self.model.state_dict()
        finite = torch.stack([value.isfinite().all() for value in weights.values()]).all()
        if not all(comm.all_gather(bool(finite))):
            raise progress.divergence("weights are not finite", self.step, batch)
        if comm.is_main_process():
            state: dict[str, Any] = {
                "step": self.step,
                "processes": comm.get_world_size(),
                "model": weights,
                "optimizer": self.optimizer.state_dict(),
                "average": self.average.state,
                "scaler": self.scaler.state_dict(),
                "metrics_bytes": progress.file.stat().st_size,
                **lineage,
            }
            self.checkpoints.save(self.step, state)
        comm.synchronize()

    def _resume(self) -> int:
        """Returns the length that ``metrics.json`` had at the checkpoint."""
        state = self.checkpoints.latest()
        comm.synchronize()
        if state is None:
            return 0
        self.step = state["step"]
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.average.decay:
            self.average.load(state["average"])
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        logger.info(f"Resuming {self.folder.name} after step {self.step}.")
        processes = comm.get_world_size()
        if state.get("processes", processes) != processes and self.step < self.cfg.SOLVER.MAX_ITER:
            logger.warning(
                f"It ran in {state['processes']} process(es) and goes on in {processes}, "
                "so the weights will not be those of an unbroken run."
            )
        return state["metrics_bytes"]
