"""Bad weather and poor light, seen through a poor camera.

Each corruption maps an RGB image in [0, 1], a severity in [0, 1] and a random generator to an
image of the same shape, and moves no pixel, so the boxes stay true.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

Image = np.ndarray


def darkness(image: Image, severity: float, rng: Generator) -> Image:
    """Less light, deeper shadows, and the colour cast of street lamps."""
    cast = 1 + 0.3 * severity * rng.uniform(-1, 1, 3)
    return cv2.transform(cv2.pow(image, 1 + 1.5 * severity), np.diag(cast * (1 - 0.7 * severity)))


def fog(image: Image, severity: float, rng: Generator) -> Image:
    """Scattering, I·t + A·(1 − t), through a patchy haze."""
    patches = rng.uniform(0.6, 1, (3, 4)).astype(np.float32)
    haze = 0.85 * severity * cv2.resize(patches, image.shape[1::-1])
    return cv2.blendLinear(image, np.full_like(image, rng.uniform(0.6, 0.9)), 1 - haze, haze)


def rain(image: Image, severity: float, rng: Generator) -> Image:
    """Bright slanted streaks before a duller scene."""
    height, width = image.shape[:2]
    count = round(severity * height * width / 500)
    starts = rng.uniform(0, 1, (count, 1, 2)) * (width, height)
    fall = np.array([rng.uniform(-0.4, 0.4), 1]) * height * rng.uniform(0.02, 0.08, (count, 1, 1))
    streaks = np.zeros_like(image)
    lines = np.concatenate([starts, starts + fall], axis=1).astype(np.int32)
    cv2.polylines(streaks, list(lines), isClosed=False, color=(1, 1, 1))
    return image * (1 - 0.3 * severity) + 0.4 * cv2.GaussianBlur(streaks, (3, 3), 0)


def low_contrast(image: Image, severity: float, rng: Generator) -> Image:
    return image + 0.7 * severity * (float(image.mean()) - image)


def noise(image: Image, severity: float, rng: Generator) -> Image:
    return image + 0.08 * severity * rng.standard_normal(image.shape, np.float32)


def defocus(image: Image, severity: float, rng: Generator) -> Image:
    return cv2.GaussianBlur(image, (0, 0), 0.3 + severity * len(image) / 240)


def motion_blur(image: Image, severity: float, rng: Generator) -> Image:
    radius = 1 + round(severity * len(image) / 120)
    angle = rng.uniform(0, np.pi)
    dx, dy = round(radius * np.cos(angle)), round(radius * np.sin(angle))
    path = np.zeros((2 * radius + 1,) * 2, np.float32)
    cv2.line(path, (radius - dx, radius - dy), (radius + dx, radius + dy), (1,))
    return cv2.filter2D(image, -1, path / path.sum())


Corruption = Callable[[Image, float, Generator], Image]
SCENE: tuple[Corruption, ...] = (darkness, fog, rain, low_contrast)
CAMERA: tuple[Corruption, ...] = (noise, defocus, motion_blur)


def view(image: Image, rng: Generator) -> Image:
    """A view of a uint8 image with one corruption of the scene, then one of the camera."""
    pixels = image.astype(np.float32) / 255
    for corruptions, mildest in ((SCENE, 0.3), (CAMERA, 0.0)):
        corruption = corruptions[rng.integers(len(corruptions))]
        pixels = corruption(pixels, rng.uniform(mildest, 1), rng)
    return (pixels.clip(0, 1) * 255 + 0.5).astype(np.uint8)
