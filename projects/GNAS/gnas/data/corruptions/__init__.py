"""Corrupted views of an image: the second domain when there are no target images.

A family maps a uint8 RGB image and a random generator to a new image of the same shape, on
which the image's boxes are still true.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator

from gnas.data.corruptions import divalign, physaug, weather

FAMILIES: dict[str, Callable[[np.ndarray, Generator], np.ndarray]] = {
    "weather": weather.view,
    "divalign": divalign.view,
    "physaug": physaug.view,
}


def corrupt(
    image: np.ndarray, rng: Generator, families: Sequence[str] = ("weather",)
) -> np.ndarray:
    """A view from one of these families. One that is named twice is drawn twice as often."""
    name = families[int(rng.integers(len(families)))] if len(families) > 1 else families[0]
    return FAMILIES[name](image, rng)
