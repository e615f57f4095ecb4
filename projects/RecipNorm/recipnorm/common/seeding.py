"""Randomness as a function of the seed and the step alone, so that a run can resume anywhere."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch


def seed_torch(*key: int) -> None:
    torch.manual_seed(int(np.random.SeedSequence(key).generate_state(1)[0]))


class Order:
    """An endless sequence of indices. Each epoch has an index in proportion to its weight."""

    def __init__(self, weights: np.ndarray, seed: Sequence[int]) -> None:
        self._bounds = np.cumsum(weights) * len(weights) / weights.sum()
        self._seed = seed
        self._epoch = lru_cache(maxsize=2)(self._draw_epoch)

    def __getitem__(self, position: int) -> int:
        epoch, offset = divmod(position, len(self._bounds))
        return int(self._epoch(epoch)[offset])

    def _draw_epoch(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([*self._seed, epoch])
        # Systematic sampling: with equal weights, that is every index exactly once.
        points = np.arange(len(self._bounds)) + rng.random()
        return rng.permutation(np.searchsorted(self._bounds[:-1], points, "right"))
