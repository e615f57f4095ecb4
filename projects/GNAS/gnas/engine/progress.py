"""A phase's losses: kept on the device, and read back together for the log."""

import json
import math
import time
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from detectron2.utils import comm
from torch import Tensor, nn

from gnas.data.loader import Batch
from gnas.nas.genotype import derive, describe, entropy
from gnas.nas.network import alphas_of
from recipnorm.common.errors import UserError
from recipnorm.common.log import clock, logger

PERIOD = 20  # steps between two lines of the log
SEARCH_REPORTS = 50  # at most, in one search


class _Step(NamedTuple):
    number: int
    files: list[str]
    values: dict[str, Any]  # tensors on the device, until they are read back


class Progress:
    """Writes a line to the log and to ``metrics.json``, and notices divergence as it does.

    Args:
        kept_bytes: how much of ``metrics.json`` belongs to the steps that are done.
    """

    def __init__(self, folder: Path, model: nn.Module, steps: int, kept_bytes: int) -> None:
        self.name, self.file, self.steps = folder.name, folder / "metrics.json", steps
        self.alphas = alphas_of(model)
        self._pending: list[_Step] = []
        self._last: _Step | None = None
        self._rate = 0.0
        self._times = [time.perf_counter()]
        if comm.is_main_process():
            folder.mkdir(parents=True, exist_ok=True)
            with self.file.open("ab") as file:
                file.truncate(min(kept_bytes, file.tell()))

    def add(self, step: int, values: dict[str, Tensor], batch: Batch, rate: float) -> None:
        self._last, self._rate = _Step(step, _files(batch), values), rate
        self._pending.append(self._last)
        self._times = [*self._times[-5 * PERIOD :], time.perf_counter()]

    def write(self) -> None:
        """Report the steps since the last call, if any. Every process must call this."""
        if not self._pending:
            return
        steps = [step for share in comm.all_gather(self._read_back()) for step in share]
        if failed := _first_failure(steps):
            raise self._diverged(failed)
        step, _, names = steps[-1]
        record: dict[str, Any] = {name: fmean(s.values[name] for s in steps) for name in names}
        losses = {name[5:]: value for name, value in record.items() if name.startswith("loss_")}
        pace = (self._times[-1] - self._times[0]) / (len(self._times) - 1)
        record |= {"iteration": step, "total_loss": sum(losses.values())}
        record |= {"lr": self._rate, "time": pace}

        parts = ", ".join(f"{name} {value:.3f}" for name, value in losses.items())
        logger.info(
            f"{self.name} {step}/{self.steps}  loss {record['total_loss']:.3f} ({parts})  "
            f"{pace:.2f} s/step  {clock(pace * (self.steps - step))} left"
        )
        period = PERIOD * max(5, -(-self.steps // (PERIOD * SEARCH_REPORTS)))
        if self.alphas:
            record |= self._search_state(show=step % period == 0 or step in (PERIOD, self.steps))
        if comm.is_main_process():
            with self.file.open("a", encoding="utf-8") as file:
                print(json.dumps(record), file=file)

    def _search_state(self, show: bool) -> dict[str, Any]:
        alphas = {kind: table.detach().cpu() for kind, table in self.alphas.items()}
        state: dict[str, Any] = {f"entropy/{k}": entropy(a).item() for k, a in alphas.items()}
        for kind, nodes in derive(alphas).items() if show else ():
            logger.info(f"  {kind} cell, entropy {state[f'entropy/{kind}']:.4f}: {describe(nodes)}")
        rounded = {kind: a.double().round(decimals=4).tolist() for kind, a in alphas.items()}
        return state | {"alphas": rounded}

    def divergence(self, sign: str, step: int, batch: Batch) -> UserError:
        """The error for another sign of it at this step, from what this process alone knows."""
        if failed := _first_failure(self._read_back()):
            return self._diverged(failed)
        latest = _Step(step, _files(batch), self._last.values if self._last else {})
        return self._diverged(latest, f"{sign}; last losses: " if self._last else sign)

    def _diverged(self, step: _Step, sign: str = "") -> UserError:
        values = ", ".join(f"{name} {value:.4g}" for name, value in step.values.items())
        return UserError(
            f"the {self.name} diverged at step {step.number} ({sign}{values}) on "
            f"{', '.join(step.files)}; try a lower SOLVER.BASE_LR, in another OUTPUT_DIR"
        )

    def _read_back(self) -> list[_Step]:
        """Takes the pending steps, with one wait for the device."""
        steps, self._pending = self._pending, []
        rows = [torch.stack(list(step.values.values())) for step in steps]
        return [
            step._replace(values=dict(zip(step.values, row, strict=True)))
            for step, row in zip(steps, torch.stack(rows).tolist() if rows else (), strict=True)
        ]


def _files(batch: Batch) -> list[str]:
    return list(dict.fromkeys(sample["file_name"] for sample in batch))


def _first_failure(steps: list[_Step]) -> _Step | None:
    failures = (step for step in steps if not all(map(math.isfinite, step.values.values())))
    return min(failures, key=lambda step: step.number, default=None)
