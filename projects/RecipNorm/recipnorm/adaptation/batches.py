"""From image files to the batches of training and of evaluation."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..common.ahead import THREADS, ahead
from ..common.bit_depth import PixelRange
from ..common.errors import UserError
from ..common.images import read_image
from ..common.seeding import Order
from .settings import Recipe
from .task import Task

CACHE_BYTES = 2**30
_EVAL_BATCH = 64
_PROBLEMS_SHOWN = 20


class Pictures:
    """Crops of `size`, from images resized to a square of 8/7 of that: 224 from 256."""

    def __init__(
        self, size: int, cache_bytes: int = CACHE_BYTES, pixel_range: PixelRange = ()
    ) -> None:
        self.pixel_range = pixel_range
        self.size, self.side = size, round(size * 8 / 7)
        # Training visits every image equally often, so nothing is gained by evicting any.
        self._cache: dict[Path, np.ndarray] = {}
        self._room = cache_bytes // (3 * self.side**2)
        self._checked: set[Path] = set()

    def check(self, paths: Iterable[Path]) -> None:
        """Decode each image once, so that none can end a run halfway."""
        new = [path for path in dict.fromkeys(paths) if path not in self._checked]
        outcomes = ahead(self._problem, new, 4 * THREADS)
        bar = tqdm(outcomes, "Reading images", len(new), leave=False, disable=None)
        if problems := [problem for problem in bar if problem]:
            count = f"{len(problems):,} of the images cannot be read:"
            raise UserError("\n  ".join([count, *problems[:_PROBLEMS_SHOWN]]))
        self._checked.update(new)

    def random_crops(self, paths: Sequence[Path], rng: np.random.Generator) -> Tensor:
        spare = self.side - self.size
        draws = rng.integers([spare + 1, spare + 1, 2], size=(len(paths), 3))
        return _stack([self._crop(path, *draw) for path, draw in zip(paths, draws, strict=True)])

    def centre_crops(self, paths: Sequence[Path]) -> Iterator[Tensor]:
        margin = (self.side - self.size) // 2

        def batch(start: int) -> Tensor:
            part = paths[start : start + _EVAL_BATCH]
            return _stack([self._crop(path, margin, margin) for path in part])

        return ahead(batch, range(0, len(paths), _EVAL_BATCH), THREADS)

    def _crop(self, path: Path, top: int, left: int, mirror: int = 0) -> np.ndarray:
        crop = self._square(path)[top : top + self.size, left : left + self.size]
        return cv2.flip(crop, 1) if mirror else crop

    def _square(self, path: Path) -> np.ndarray:
        if path in self._cache:
            return self._cache[path]
        image = read_image(path, self.pixel_range)
        method = cv2.INTER_AREA if min(image.shape[:2]) >= self.side else cv2.INTER_LINEAR
        image = cv2.resize(image, (self.side, self.side), interpolation=method)
        if len(self._cache) < self._room:
            self._cache[path] = image
        return image

    def _problem(self, path: Path) -> str | None:
        try:
            self._square(path)
        except UserError as error:
            return str(error)
        return None


def _stack(crops: list[np.ndarray]) -> Tensor:
    """(N, 3, H, W) uint8, channels-last."""
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2)


class Batch(NamedTuple):
    """The source's images come first, and only they have labels."""

    images: Tensor
    labels: Tensor
    paths: list[Path]


class TrainingBatches:
    """A step's images and crops follow from the seed and the step's number.

    Args:
        balanced: draw every source class equally often.
    """

    def __init__(self, task: Task, recipe: Recipe, pictures: Pictures, balanced: bool) -> None:
        self.source, self.target_paths = task.source, task.target.paths
        self.recipe, self.pictures = recipe, pictures
        labels = np.array(task.source.labels)
        weights = 1 / np.bincount(labels)[labels] if balanced else np.ones(len(labels))
        self._sources = Order(weights, [recipe.seed, 1])
        self._targets = Order(np.ones(len(self.target_paths)), [recipe.seed, 2])

    def at(self, step: int, added: int = 0) -> Batch:
        """`added` more source images follow the usual ones."""
        size = self.recipe.batch_size
        rng = np.random.default_rng([self.recipe.seed, 3, step])
        positions = range(step * size, (step + 1) * size)
        chosen = [self._sources[position] for position in positions]
        chosen += rng.integers(len(self.source.paths), size=added).tolist()
        paths = [self.source.paths[i] for i in chosen]
        if self.recipe.sees_target:
            paths += [self.target_paths[self._targets[position]] for position in positions]
        labels = torch.tensor([self.source.labels[i] for i in chosen])
        return Batch(self.pictures.random_crops(paths, rng), labels, paths)
