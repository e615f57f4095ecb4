"""The one training loop, for every method and norm."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..base import split
from ..common.ahead import THREADS, ahead
from ..common.checkpoints import Checkpoints
from ..common.errors import Stopped, UserError
from ..common.log import logger
from ..common.runtime import fast_half
from ..common.seeding import seed_torch
from ..common.stopping import deferred_stop
from ..reversal import ramp
from .batches import Batch, Pictures, TrainingBatches
from .classifier import Classifier
from .methods import METHODS, Outputs
from .scores import METRICS, score
from .settings import PAPER_STEPS, Conduct, Recipe
from .task import Task

EVALUATIONS = 40  # in a run, by default


def schedule(step: int, steps: int) -> tuple[float, float]:
    """The learning rate's factor and the reversal's strength: the paper's, stretched to `steps`."""
    i = step * PAPER_STEPS / steps
    return (1 + 0.001 * i) ** -0.75, ramp(torch.tensor(i / 10_000)).item()


class Learner:
    """A classifier with its loss and optimizer. A step's randomness follows from its number."""

    def __init__(self, recipe: Recipe, classes: Sequence[str], device: torch.device) -> None:
        self.recipe, self.device = recipe, device
        seed_torch(recipe.seed)
        self.model = Classifier.for_training(recipe, classes)
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.method = METHODS[recipe.method](len(classes), recipe).to(device)
        self.optimizer = self._build_optimizer()
        self.half = fast_half(device) if recipe.precision == "mixed" else None
        self.scaler = torch.amp.GradScaler(enabled=self.half == torch.float16)
        self.step = 0

    def _build_optimizer(self) -> torch.optim.Optimizer:
        groups: dict[tuple[float, float], list[nn.Parameter]] = {}
        for name, parameter in (*self.model.named_parameters(), *self.method.named_parameters()):
            rate = self.recipe.lr * (1 if name.startswith("backbone.") else 10)
            # AutoDIAL's authors spare its gates, and RN's do not.
            spared = name.endswith(".gate") and not (
                self.recipe.norm == "rn" and self.recipe.gate_decay
            )
            groups.setdefault((rate, 0 if spared else 1e-3), []).append(parameter)
        return torch.optim.SGD(
            [{"params": p, "base_lr": r, "weight_decay": d} for (r, d), p in groups.items()],
            momentum=0.9,
            nesterov=True,
        )

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.half, enabled=self.half is not None)

    def learn(self, batch: Batch) -> dict[str, float]:
        """Update the weights once, and return the losses."""
        seed_torch(self.recipe.seed, 4, self.step)
        factor, strength = schedule(self.step, self.recipe.steps)
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * factor
        labels = batch.labels.to(self.device)
        with self.autocast(), split(self.model, sources=len(labels)):
            features = self.model.features(batch.images.to(self.device))
            logits = self.model.head(features)
            losses = self.method(Outputs(features.float(), logits.float(), labels, strength))
        values = torch.stack(list(losses.values()))
        self.scaler.scale(values.sum()).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.step += 1
        return dict(zip(losses, values.tolist(), strict=True))

    def state_dict(self) -> dict[str, Any]:
        parts = {name: part.state_dict() for name, part in self._parts().items()}
        weights = *parts["model"].values(), *parts["method"].values()
        if not all(value.isfinite().all() for value in weights):
            raise UserError(f"step {self.step} left weights that are not finite; try a lower --lr")
        return parts | {"step": self.step}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        for name, part in self._parts().items():
            if state[name]:  # a scaler that was not needed saves nothing
                part.load_state_dict(state[name])

    def _parts(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("model", "method", "optimizer", "scaler")}


class Trainer:
    """Takes a learner from its last good checkpoint to the last step.

    Attributes:
        history: the mean losses and the target's accuracy, every `eval_period` steps. It is only
            reported: nothing in training reads it.
    """

    def __init__(
        self, learner: Learner, task: Task, pictures: Pictures, conduct: Conduct, folder: Path
    ) -> None:
        self.learner, self.task, self.pictures, self.conduct = learner, task, pictures, conduct
        self.checkpoints = Checkpoints(folder)
        self.history: list[dict[str, Any]] = []
        self._losses: list[dict[str, float]] = []  # since the last entry of the history
        self._seen: dict[int, tuple[Tensor, Tensor]] = {}

    def train(self) -> None:
        learner, steps = self.learner, self.learner.recipe.steps
        self._resume()
        source = TrainingBatches(self.task, learner.recipe, self.pictures, learner.method.balanced)
        batches = ahead(
            lambda step: source.at(step, learner.method.added_sources(step)),
            range(learner.step, steps),
            THREADS,
        )
        period = self.conduct.eval_period or math.ceil(steps / EVALUATIONS)
        bar = tqdm(total=steps, initial=learner.step, unit="step", leave=False, disable=None)
        with deferred_stop() as stop_signal, bar:
            for batch in batches:
                learner.method.before_step(learner.step, lambda: self.on_target()[1])
                self._note(learner.learn(batch), batch)
                bar.update()
                last = learner.step == steps
                if last or learner.step % period == 0:
                    self._record()
                saving = last or stop_signal() or learner.step % self.conduct.checkpoint_period == 0
                if saving:
                    progress = {"history": self.history, "losses": self._losses}
                    self.checkpoints.save(learner.step, learner.state_dict() | progress)
                if saving and stop_signal():
                    raise Stopped(stop_signal(), f" and saved at step {learner.step}")

    def on_target(self) -> tuple[Tensor, Tensor]:
        """The target's features and probabilities, computed once for each step."""
        if self.learner.step not in self._seen:
            with self.learner.autocast():
                crops = self.pictures.centre_crops(self.task.target.paths)
                self._seen = {self.learner.step: self.learner.model.infer(crops)}
        return self._seen[self.learner.step]

    def _resume(self) -> None:
        if state := self.checkpoints.latest():
            self.learner.load_state_dict(state)
            self.history, self._losses = state["history"], state["losses"]
            logger.info(f"Resuming after step {self.learner.step}.")
        else:
            logger.info("There is no checkpoint: starting at step 0.")

    def _note(self, losses: dict[str, float], batch: Batch) -> None:
        if not all(map(math.isfinite, losses.values())):
            raise UserError(
                f"training diverged at step {self.learner.step} ({_describe(losses)}) on "
                f"{', '.join(map(str, dict.fromkeys(batch.paths)))}; try a lower --lr"
            )
        self._losses.append(losses)

    def _record(self) -> None:
        recent, self._losses = self._losses, []
        losses = {name: sum(each[name] for each in recent) / len(recent) for name in recent[0]}
        entry: dict[str, Any] = {"step": self.learner.step, "losses": losses}
        line = f"step {self.learner.step}/{self.learner.recipe.steps}  {_describe(losses)}"
        if self.task.target.labels:
            scores = score(self.on_target()[1], self.task.target.labels, self.task.classes)
            entry |= {key: scores[key] for key in METRICS}
            line += f"  target accuracy {scores['accuracy']:.1f}"
        self.history.append(entry)
        with tqdm.external_write_mode():
            logger.info(line)


def _describe(losses: dict[str, float]) -> str:
    return "losses: " + ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
