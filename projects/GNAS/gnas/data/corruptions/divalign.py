"""DivAlign's 16 corruptions (Danish et al., CVPR 2024), none of which is weather.

Each maps a uint8 RGB image, a strength and a random generator to a new uint8 image. The five
strengths of a kind follow ImageNet-C, except where those would move an object out of its box:
motion blur is centred, and glass and elastic carry no pixel further than two along an axis.
"""

from collections.abc import Callable
from functools import cache
from statistics import NormalDist
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator

from gnas.data.transforms import rescale

Image = np.ndarray

# Blurs are given in pixels at this short side, the paper's, and scale with the image.
SHORT_SIDE = 600

LEVELS = np.arange(256) / 255
QUANTILES = (np.arange(256) + 0.5) / 256
NORMAL = np.array([NormalDist().inv_cdf(quantile) for quantile in QUANTILES])


def defocus_blur(image: Image, radius: float, rng: Generator) -> Image:
    # Past 11×11, OpenCV filters several times slower: a wide disc is applied to a smaller image.
    shrink = min(1, 5 / (radius * _scale(image)))
    radius *= shrink * _scale(image)
    offsets = np.arange(-round(radius), round(radius) + 1)
    disc = (radius + 0.5 - np.hypot(offsets, offsets[:, None])).clip(0, 1)
    blurred = cv2.filter2D(rescale(image, shrink), -1, disc / disc.sum())
    return cv2.resize(blurred, image.shape[1::-1])


def glass_blur(image: Image, strength: tuple[float, int], rng: Generator) -> Image:
    """Each pixel is taken from a random neighbour, between two blurs."""
    sigma, reach = strength
    steps = np.floor((2 * reach + 1) * QUANTILES).astype(np.float32) - reach
    shifts = cv2.LUT(_random_bytes((*image.shape[:2], 2), rng), steps)
    return gaussian_blur(_displace(gaussian_blur(image, sigma, rng), shifts), sigma, rng)


def gaussian_blur(image: Image, sigma: float, rng: Generator) -> Image:
    return cv2.GaussianBlur(image, (0, 0), sigma * _scale(image))


def motion_blur(image: Image, radius: float, rng: Generator) -> Image:
    """The mean along a line within 45° of the horizontal, as a sum of shifted copies."""
    height, width = image.shape[:2]
    angle = rng.uniform(-np.pi / 4, np.pi / 4)
    reach = max(1, round(radius * _scale(image) * np.cos(angle)))
    padded = cv2.copyMakeBorder(image, reach, reach, reach, reach, cv2.BORDER_REPLICATE)
    total = np.zeros(image.shape, np.float32)
    for step in range(-reach, reach + 1):
        top, left = reach + round(step * np.tan(angle)), reach + step
        cv2.accumulate(padded[top : top + height, left : left + width], total)
    return cv2.convertScaleAbs(total, alpha=1 / (2 * reach + 1))


def _noise(outcomes: Callable[[float], np.ndarray]) -> Callable[[Image, float, Generator], Image]:
    """A corruption, from the table of a noise's [256 levels, 256 equally likely outcomes].

    Looking a random byte up is many times faster than drawing from the distribution itself.
    """
    table = cache(lambda strength: _to_bytes(outcomes(strength)))

    def corruption(image: Image, strength: float, rng: Generator) -> Image:
        return table(strength).take(image * np.uint16(256) + _random_bytes(image.shape, rng))

    return corruption


@_noise
def speckle_noise(sigma: float) -> np.ndarray:
    return LEVELS[:, None] * (1 + sigma * NORMAL)


@_noise
def shot_noise(photons: float) -> np.ndarray:
    """A Poisson count, of which white expects this many."""
    rate, counts = photons * LEVELS[:, None], np.arange(1, photons)
    masses = np.cumprod(np.hstack([np.exp(-rate), rate / counts]), axis=1)
    return np.array([np.searchsorted(below, QUANTILES) for below in masses.cumsum(1)]) / photons


@_noise
def impulse_noise(share: float) -> np.ndarray:
    return np.where(abs(QUANTILES - 0.5) > (1 - share) / 2, QUANTILES.round(), LEVELS[:, None])


@_noise
def gaussian_noise(sigma: float) -> np.ndarray:
    return LEVELS[:, None] + sigma * NORMAL


def jpeg(image: Image, quality: int, rng: Generator) -> Image:
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return cv2.cvtColor(np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR)), cv2.COLOR_BGR2RGB)


def pixelate(image: Image, scale: float, rng: Generator) -> Image:
    # The plain INTER_NEAREST shifts the image towards its bottom right.
    return cv2.resize(
        rescale(image, scale), image.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT
    )


def elastic(image: Image, reach: float, rng: Generator) -> Image:
    """A smooth random warp, which changes direction every 8 pixels or so."""
    height, width = image.shape[:2]
    knots = rng.uniform(-reach, reach, (height // 8 + 1, width // 8 + 1, 2)).astype(np.float32)
    return _displace(image, cv2.resize(knots, (width, height)))


def brightness(image: Image, gain: float, rng: Generator) -> Image:
    return _map_hsv(image, LEVELS, LEVELS + gain)


def saturation(image: Image, strength: tuple[float, float], rng: Generator) -> Image:
    factor, offset = strength
    return _map_hsv(image, factor * LEVELS + offset, LEVELS)


def contrast(image: Image, factor: float, rng: Generator) -> Image:
    means = np.array(cv2.mean(image)[:3]) / 255
    return cv2.LUT(image, _to_bytes(means + factor * (LEVELS[:, None, None] - means)))


def high_pass(image: Image, share: float, rng: Generator) -> Image:
    """|The image less its frequencies below this share of the height, in cycles an image|."""
    height, width = image.shape[:2]
    rows = np.arange(height, dtype=np.float32)[:, None]
    cycles = np.hypot(np.minimum(rows, height - rows), np.arange(width // 2 + 1, dtype=np.float32))
    kept = cycles >= max(1, int(share * height))
    return cv2.convertScaleAbs(_map_spectra(image, lambda spectrum: spectrum * kept))


def phase_scaling(image: Image, factor: float, rng: Generator) -> Image:
    def turn(spectrum: np.ndarray) -> np.ndarray:
        # NumPy's complex exponential is several times slower than its sine and cosine.
        phase = factor * np.angle(spectrum)
        return np.abs(spectrum) * (np.cos(phase) + 1j * np.sin(phase))

    return cv2.convertScaleAbs(_map_spectra(image, turn).clip(0))


# Each kind's strengths at the severities 1 to 5.
KINDS: dict[str, tuple[Callable[[Image, Any, Generator], Image], tuple[Any, ...]]] = {
    "defocus blur": (defocus_blur, (3, 4, 6, 8, 10)),
    "glass blur": (glass_blur, ((0.7, 1), (0.9, 1), (1.0, 2), (1.1, 2), (1.5, 2))),
    "Gaussian blur": (gaussian_blur, (1, 2, 3, 4, 6)),
    "motion blur": (motion_blur, (3, 5, 8, 12, 15)),
    "speckle noise": (speckle_noise, (0.15, 0.2, 0.35, 0.45, 0.6)),
    "shot noise": (shot_noise, (60, 25, 12, 5, 3)),
    "impulse noise": (impulse_noise, (0.03, 0.06, 0.09, 0.17, 0.27)),
    "Gaussian noise": (gaussian_noise, (0.08, 0.12, 0.18, 0.26, 0.38)),
    "JPEG": (jpeg, (25, 18, 15, 10, 7)),
    "pixelation": (pixelate, (0.6, 0.5, 0.4, 0.3, 0.25)),
    "elastic": (elastic, (0.8, 1.1, 1.4, 1.7, 2.0)),
    "brightness": (brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "saturation": (saturation, ((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2))),
    "contrast": (contrast, (0.4, 0.3, 0.2, 0.1, 0.05)),
    "high-pass": (high_pass, (0.01, 0.02, 0.03, 0.04, 0.05)),
    "phase scaling": (phase_scaling, (0.9, 0.8, 0.7, 0.6, 0.5)),
}
SEVERITIES = range(1, 6)


def apply(kind: str, severity: int, image: Image, rng: Generator) -> Image:
    corruption, strengths = KINDS[kind]
    return corruption(image, strengths[SEVERITIES.index(severity)], rng)


def view(image: Image, rng: Generator) -> Image:
    """A view with one kind of corruption, at one severity."""
    return apply(str(rng.choice(list(KINDS))), int(rng.choice(SEVERITIES)), image, rng)


def _scale(image: Image) -> float:
    return min(image.shape[:2]) / SHORT_SIDE


def _to_bytes(values: np.ndarray) -> np.ndarray:
    return (255 * values.clip(0, 1)).round().astype(np.uint8)


def _random_bytes(shape: tuple[int, ...], rng: Generator) -> np.ndarray:
    size = np.prod(shape)
    return rng.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size].reshape(shape)


def _displace(image: Image, shifts: np.ndarray) -> Image:
    """Each pixel from where its (x, y) in these [H, W, 2] points."""
    height, width = image.shape[:2]
    x = shifts[..., 0] + np.arange(width, dtype=np.float32)
    y = shifts[..., 1] + np.arange(height, dtype=np.float32)[:, None]
    return cv2.remap(image, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)


def _map_hsv(image: Image, saturations: np.ndarray, values: np.ndarray) -> Image:
    table = _to_bytes(np.dstack([LEVELS, saturations, values]))
    return cv2.cvtColor(cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table), cv2.COLOR_HSV2RGB)


def _map_spectra(image: Image, change: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """The float image whose channels have the changed spectra, each [H, W // 2 + 1]."""
    spectra = (np.fft.rfft2(plane.astype(np.float32), norm="ortho") for plane in cv2.split(image))
    return cv2.merge([np.fft.irfft2(change(one), image.shape[:2], norm="ortho") for one in spectra])
