"""Disturbing a run of `gnas train`, and comparing what it left."""

import torch

from gnas.engine.phase import PhaseTrainer
from tests.commands import stored

ONE_LIST = ("DATASETS.TEST", "night_rainy_train")


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_same_weights(folder, other):
    torch.testing.assert_close(stored(folder)["model"], stored(other)["model"], rtol=0, atol=0)


def interrupt(monkeypatch, phase, step, action):
    run_step = PhaseTrainer.run_step

    def interrupted(self, batch):
        if (self.folder.name, self.step) == (phase, step):
            monkeypatch.setattr(PhaseTrainer, "run_step", run_step)
            action(self)
        return run_step(self, batch)

    monkeypatch.setattr(PhaseTrainer, "run_step", interrupted)
