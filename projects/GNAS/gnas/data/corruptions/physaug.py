"""PhysAug's uneven illumination (Xu et al., AAAI 2025): a random filter of the image."""

import cv2
import numpy as np
from numpy.random import Generator

MAX_SIGMA = 4.0


def view(image: np.ndarray, rng: Generator) -> np.ndarray:
    """|image ∗ (identity + noise)| for one 3×3 filter, with each channel stretched to 0…255."""
    kernel = rng.normal(0, rng.uniform(0, MAX_SIGMA), (3, 3))
    kernel[1, 1] += 1
    channels = [np.abs(cv2.filter2D(channel, cv2.CV_32F, kernel)) for channel in cv2.split(image)]
    return cv2.merge([_stretch(channel) for channel in channels])


def _stretch(channel: np.ndarray) -> np.ndarray:
    low, high, _, _ = cv2.minMaxLoc(channel)
    gain = 255 / (high - low) if high > low else 0
    return cv2.convertScaleAbs(channel, alpha=gain, beta=-gain * low)
