"""How far AP would move on another draw of as many images.

Matching happens within an image, so a resample needs none: it only counts each image's detections
and boxes as often as the image was drawn.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gnas.evaluation.ap import area_ap, eleven_point_ap
from recipnorm.common.storage import replacing

RANKINGS_FILE = "rankings.npz"
RESAMPLES = 500

Interval = tuple[float, float]


class Ranking(NamedTuple):
    """One class's detections in a domain at IoU 0.5, best first, down to the last true one."""

    images: np.ndarray  # (D,) the image of each detection that counts
    hits: np.ndarray  # (H,) the true positives, as indices into `images`
    boxes: np.ndarray  # (N,) how many boxes each image has to find
    by_area: bool = False  # the dataset's AP is not the 11-point one

    def curve(self, counts: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Precision and recall at each true positive, with image i taken ``counts[i]`` times."""
        counts = np.ones(len(self.boxes), np.int32) if counts is None else counts
        weights = counts.take(self.images)
        hits = self.hits[weights[self.hits] > 0]
        true_positives = weights[hits].cumsum()
        detections = weights.cumsum(dtype=weights.dtype)[hits]
        return true_positives / detections, true_positives / (counts @ self.boxes)

    def ap(self, counts: np.ndarray) -> float:
        """In percent. NaN if these images have no box of the class."""
        if not counts @ self.boxes:
            return np.nan
        average = area_ap if self.by_area else eleven_point_ap
        return 100 * average(*self.curve(counts)) if len(self.hits) else 0.0


def resample(classes: Sequence[Ranking], rng: np.random.Generator) -> np.ndarray:
    """[RESAMPLES, classes]: the AP of each class on each draw of the domain's images."""
    size = len(classes[0].boxes)
    draws = (np.bincount(rng.choice(size, size), minlength=size) for _ in range(RESAMPLES))
    narrow = (counts.astype(np.int32) for counts in draws)
    return np.array([[ranking.ap(counts) for ranking in classes] for counts in narrow])


def mean_ap(samples: np.ndarray) -> np.ndarray:
    """Each draw's mean over the classes that have boxes in it."""
    return np.ma.masked_invalid(samples).mean(1).filled(np.nan)


def interval(samples: np.ndarray) -> Interval | None:
    """The middle 95% of the draws in which the figure exists."""
    known = samples[np.isfinite(samples)]
    return tuple(np.percentile(known, [2.5, 97.5]).tolist()) if len(known) else None


def save_rankings(domains: Mapping[str, Sequence[Ranking]], path: Path) -> None:
    """By the domains' and classes' places in ``results.json``: names need not suit a zip file."""
    arrays = {
        f"{d}.{k}.{field}": array
        for d, classes in enumerate(domains.values())
        for k, ranking in enumerate(classes)
        for field, array in ranking._asdict().items()
    }
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)


def load_rankings(path: Path, domains: Sequence[str], classes: int) -> dict[str, list[Ranking]]:
    with np.load(path) as arrays:
        return {
            domain: [
                Ranking(*(arrays[f"{d}.{k}.{field}"] for field in Ranking._fields))
                for k in range(classes)
            ]
            for d, domain in enumerate(domains)
        }
