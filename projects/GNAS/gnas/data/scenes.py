"""Small synthetic street scenes in five kinds of weather, in the dataset's layout."""

import xml.etree.ElementTree as ET
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from gnas.data.benchmark import CLASSES, SOURCE, TARGETS
from gnas.data.sprites import SPRITES, Colour, render

Box = tuple[int, int, int, int]  # XYXY


class Weather(NamedTuple):
    zenith: Colour
    horizon: Colour
    light: tuple[float, float, float] = (1, 1, 1)  # what is left of red, green and blue
    lamps: bool = False
    fog: float = 0
    rain: float = 0
    noise: float = 0.008


WEATHER = {
    "daytime_clear": Weather((84, 156, 232), (204, 230, 248)),
    "daytime_foggy": Weather((176, 184, 194), (214, 218, 222), fog=0.6),
    "dusk_rainy": Weather((72, 66, 116), (236, 150, 108), (0.8, 0.66, 0.66), lamps=True, rain=0.7),
    "night_sunny": Weather((6, 10, 34), (34, 44, 92), (0.36, 0.39, 0.54), lamps=True, noise=0.015),
    "night_rainy": Weather(
        (8, 12, 22), (30, 38, 56), (0.27, 0.31, 0.42), lamps=True, rain=1, noise=0.022
    ),
}

# Any class comes in any paint, so that a detector has to learn shapes.
_PAINTS = [(222, 56, 52), (244, 148, 36), (246, 206, 48), (52, 180, 104), (44, 132, 232)]
_PAINTS += [(168, 92, 216), (36, 190, 196), (238, 104, 164)]
_WALLS = [(206, 180, 156), (180, 142, 126), (166, 176, 190), (218, 208, 188), (146, 156, 168)]
_KERB = 0.4  # where the buildings stand, as a fraction of the height


def write_scenes(
    root: Path, *, train: int, test: int, size: tuple[int, int] = (128, 192), seed: int = 0
) -> None:
    """Draw a stand-in for the Diverse Weather Dataset under `root`.

    Args:
        train: the number of images in the source domain's training list.
        test: the number in its test list, and in each target domain's list.
        size: height and width. Objects scale with them.
    """
    lists = [(SOURCE, "train", train), (SOURCE, "test", test)]
    lists += [(domain, "train", test) for domain in TARGETS]
    for number, (domain, split, count) in enumerate(lists):
        rng = np.random.default_rng([seed, number])
        names = _balanced_classes(rng)
        voc = root / domain / "VOC2007"
        for folder in ("Annotations", "ImageSets/Main", "JPEGImages"):
            (voc / folder).mkdir(parents=True, exist_ok=True)
        ids = [f"{split}_{index:05d}" for index in range(count)]
        for image_id in ids:
            image, objects = _draw_scene(rng, size, WEATHER[domain], names)
            _, jpeg = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
            (voc / "JPEGImages" / f"{image_id}.jpg").write_bytes(jpeg.tobytes())
            _annotation(size, objects).write(voc / "Annotations" / f"{image_id}.xml")
        (voc / "ImageSets/Main" / f"{split}.txt").write_text("".join(f"{i}\n" for i in ids))


def _balanced_classes(rng: Generator) -> Iterator[str]:
    while True:
        yield from rng.permutation(CLASSES).tolist()


def _draw_scene(
    rng: Generator, size: tuple[int, int], weather: Weather, names: Iterator[str]
) -> tuple[np.ndarray, list[tuple[str, Box]]]:
    light = np.array(weather.light, np.float32)
    image = _street(rng, size, weather)
    objects: list[tuple[str, Box]] = []
    for _ in range(rng.integers(4, 7)):
        name = next(names)
        objects.append((name, _place(rng, name, size, [box for _, box in objects])))
    for name, (x1, y1, x2, y2) in sorted(objects, key=lambda obj: obj[1][3]):  # far ones first
        sprite = render(name, y2 - y1, x2 - x1, _PAINTS[rng.integers(len(_PAINTS))])
        sprite = sprite[:, :: rng.choice((-1, 1))]
        image[y1:y2, x1:x2] *= 1 - sprite[..., 3:]
        image[y1:y2, x1:x2] += sprite[..., :3] * light
    image = _add_weather(rng, image, weather)
    return np.round(255 * image.clip(0, 1)).astype(np.uint8), objects


def _place(rng: Generator, name: str, size: tuple[int, int], taken: list[Box]) -> Box:
    """A box on the road, larger when nearer: the least covered of some random ones."""
    height, width = size
    nearness, across = rng.random((2, 40))
    scale = min(height / 128, width / 192) * (0.82 + 0.32 * nearness)
    h, w = (np.maximum(scale * side, 2).astype(int) for side in SPRITES[name][1:])
    x1 = (across * (width - w)).astype(int)
    y2 = (height * (_KERB + 0.08 + (0.91 - _KERB) * nearness)).astype(int)
    x2, y1 = x1 + w, y2 - h
    covered = np.zeros(len(x1))
    for left, top, right, bottom in taken:
        dx = np.minimum(x2, right) - np.maximum(x1, left)
        dy = np.minimum(y2, bottom) - np.maximum(y1, top)
        covered += dx.clip(0) * dy.clip(0)
    best = covered.argmin()
    return int(x1[best]), int(y1[best]), int(x2[best]), int(y2[best])


def _street(rng: Generator, size: tuple[int, int], weather: Weather) -> np.ndarray:
    """Sky, houses, trees and an empty road: (H, W, 3) RGB from 0 to 1."""
    height, width = size
    kerb, unit = round(_KERB * height), max(1, round(height / 64))
    image = np.empty((height, width, 3), np.float32)

    def lit(colour: Colour) -> np.ndarray:
        return np.multiply(colour, weather.light)

    image[:kerb] = np.linspace(weather.zenith, weather.horizon, kerb)[:, None]
    left = -int(rng.integers(6 * unit))
    while left < width:
        right, top = left + unit * int(rng.integers(9, 18)), int(kerb * rng.uniform(0.12, 0.65))
        wall = _WALLS[rng.integers(len(_WALLS))]
        image[top:kerb, max(left, 0) : right] = lit(wall)
        for y in range(top + 2 * unit, kerb - 3 * unit, 4 * unit):
            for x in range(max(left, 0) + unit, right - 2 * unit, 3 * unit):
                is_lit = weather.lamps and rng.random() < 0.35
                window = (250, 214, 124) if is_lit else 0.72 * lit(wall)
                image[y : y + 2 * unit, x : x + 2 * unit] = window
        left = right + unit * int(rng.integers(4))
    for x in rng.integers(width, size=rng.integers(1, 4)).tolist():
        leaves = lit((84, int(rng.integers(132, 164)), 88)).tolist()
        image[kerb - 4 * unit : kerb, x : x + unit] = lit((104, 80, 60))
        cv2.circle(image, (x, kerb - 7 * unit), 4 * unit, leaves, cv2.FILLED)

    asphalt = rng.uniform(0.9, 1.1) * lit((112, 114, 122))
    image[kerb:] = np.linspace(1.08 * asphalt, 0.9 * asphalt, height - kerb)[:, None]
    image[kerb : kerb + 3 * unit] = lit((186, 182, 174))
    for lane in (0.62, 0.82):
        y, dashes = round(lane * height), (np.arange(width) + rng.integers(width)) // (7 * unit)
        image[y : y + unit, dashes % 2 == 0] = lit((178, 178, 172))
    return image / 255


def _add_weather(rng: Generator, image: np.ndarray, weather: Weather) -> np.ndarray:
    height, width = image.shape[:2]
    if weather.fog:  # thicker with distance
        density = weather.fog * rng.uniform(0.8, 1.15) * np.linspace(1.35, 0.65, height)
        image = image + density[:, None, None] * (np.divide(weather.horizon, 255) - image)
    if weather.rain:
        streaks = np.zeros((height, width), np.uint8)
        slant, fall = int(rng.integers(-3, 4)), max(2, height // 14)
        drops = round(weather.rain * height * width / 220)
        for x, y, brightness in rng.integers(
            (0, -fall, 20), (width, height, 64), (drops, 3)
        ).tolist():
            cv2.line(streaks, (x, y), (x + slant, y + fall), brightness, 1, cv2.LINE_AA)
        image = cv2.GaussianBlur(image, (0, 0), 0.6)
        image = image + streaks[..., None] / 255 * (0.9 - image)
    return image + weather.noise * rng.standard_normal(image.shape, np.float32)


def _annotation(size: tuple[int, int], objects: list[tuple[str, Box]]) -> ET.ElementTree:
    def add(parent: ET.Element, tag: str, **fields: object) -> ET.Element:
        element = ET.SubElement(parent, tag)
        for key, value in fields.items():
            ET.SubElement(element, key).text = str(value)
        return element

    root = ET.Element("annotation")
    add(root, "size", width=size[1], height=size[0], depth=3)
    for name, (x1, y1, x2, y2) in objects:
        obj = add(root, "object", name=name, pose="Unspecified", truncated=0, difficult=0)
        add(obj, "bndbox", xmin=x1 + 1, ymin=y1 + 1, xmax=x2, ymax=y2)
    return ET.ElementTree(root)
