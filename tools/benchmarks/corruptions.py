"""The time that a corrupted view takes, which a step on the CPU pays once an image."""

from functools import partial
from typing import Any

import cv2
import numpy as np

from benchmarks.timing import race
from gnas.data.corruptions import FAMILIES, divalign

SIZES = [(640, 360), (1067, 600)]
DRAWS = 160


def corruption_times() -> list[dict[str, Any]]:
    """Milliseconds on one thread: each family's mean, then DivAlign's kinds at severity 5."""
    rng = np.random.default_rng(0)
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    rows: dict[str, dict[str, float]] = {}
    for width, height in SIZES:
        image = cv2.resize(rng.integers(0, 256, (90, 160, 3), np.uint8), (width, height))
        families = {name: partial(_draw, name, image) for name in FAMILIES}
        kinds = {kind: partial(divalign.apply, kind, 5, image, rng) for kind in divalign.KINDS}
        times = {name: seconds / DRAWS for name, seconds in race(families, seconds=0).items()}
        for name, seconds in (times | race(kinds, seconds=1)).items():
            rows.setdefault(name, {})[f"{width}×{height}, ms"] = 1e3 * seconds
    cv2.setNumThreads(threads)
    return [{"corruption": name} | row for name, row in rows.items()]


def _draw(family: str, image: np.ndarray) -> None:
    rng = np.random.default_rng(0)
    for _ in range(DRAWS):
        FAMILIES[family](image, rng)
