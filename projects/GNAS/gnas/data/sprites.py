"""The seven classes as flat drawings, each with an outline that no other has."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

Colour = tuple[int, int, int]  # RGB
Point = tuple[float, float]

_TYRE, _STEEL, _WHITE = (24, 24, 30), (196, 200, 208), (244, 242, 234)
_GLASS, _LAMP, _DENIM = (186, 226, 244), (255, 240, 160), (36, 52, 104)
_SKIN = (226, 172, 132)
_FINENESS = 4  # drawn this much larger and shrunk, for smooth edges


class _Pen:
    """Draws on an RGBA image. x and y run from 0 to 1; radii are fractions of the height."""

    def __init__(self, height: int, width: int) -> None:
        self.image = np.zeros((height, width, 4), np.uint8)
        self._height, self._width = height, width

    def _pixels(self, points: Sequence[Point]) -> np.ndarray:
        return np.round(np.multiply(points, (self._width, self._height))).astype(np.int32)

    def shape(self, colour: Colour, *points: Point) -> None:
        cv2.fillPoly(self.image, [self._pixels(points)], (*colour, 255))

    def block(self, colour: Colour, x1: float, y1: float, x2: float, y2: float) -> None:
        self.shape(colour, (x1, y1), (x2, y1), (x2, y2), (x1, y2))

    def line(self, colour: Colour, width: float, *points: Point) -> None:
        thickness = max(1, round(width * self._height))
        cv2.polylines(self.image, [self._pixels(points)], False, (*colour, 255), thickness)

    def disc(self, colour: Colour, centre: Point, radius: float, rim: float = 0) -> None:
        """Filled, or only a ring as wide as `rim`."""
        x, y = self._pixels([centre])[0].tolist()
        thickness = max(1, round(rim * self._height)) if rim else cv2.FILLED
        cv2.circle(self.image, (x, y), round(radius * self._height), (*colour, 255), thickness)

    def wheels(self, radius: float, *xs: float) -> None:
        for x in xs:
            self.disc(_TYRE, (x, 1 - radius), radius)
            self.disc(_STEEL, (x, 1 - radius), 0.42 * radius)


def _bus(pen: _Pen, paint: Colour) -> None:
    pen.shape(paint, (0, 0.06), (0.03, 0), (0.96, 0), (1, 0.12), (1, 0.86), (0, 0.86))
    for x in np.linspace(0.05, 0.81, 5):
        pen.block(_GLASS, x, 0.14, x + 0.14, 0.46)
    pen.block(_WHITE, 0, 0.56, 1, 0.61)
    pen.block(_LAMP, 0.96, 0.66, 1, 0.76)
    pen.wheels(0.16, 0.2, 0.78)


def _bike(pen: _Pen, paint: Colour) -> None:
    for x in (0.21, 0.79):
        pen.disc(_WHITE, (x, 0.67), 0.29, rim=0.07)
    frame = (0.38, 0.26), (0.21, 0.67), (0.48, 0.67), (0.71, 0.26), (0.38, 0.26), (0.48, 0.67)
    pen.line(paint, 0.08, *frame)
    pen.line(paint, 0.08, (0.79, 0.67), (0.67, 0.05), (0.78, 0.04))
    pen.line(_TYRE, 0.09, (0.29, 0.15), (0.43, 0.15))


def _car(pen: _Pen, paint: Colour) -> None:
    roof = (0.16, 0.38), (0.28, 0), (0.62, 0), (0.77, 0.38)
    pen.shape(paint, (0, 0.82), (0, 0.44), *roof, (0.97, 0.47), (1, 0.82))
    pen.shape(_GLASS, (0.23, 0.38), (0.31, 0.1), (0.59, 0.1), (0.7, 0.38))
    pen.line(paint, 0.07, (0.45, 0.06), (0.45, 0.4))
    pen.block(_LAMP, 0.92, 0.52, 0.98, 0.63)
    pen.wheels(0.21, 0.22, 0.77)


def _motor(pen: _Pen, paint: Colour) -> None:
    pen.wheels(0.29, 0.18, 0.82)
    pen.block(_STEEL, 0.38, 0.55, 0.62, 0.82)
    tank = (0.42, 0.36), (0.52, 0.18), (0.76, 0.18), (0.78, 0.42)
    pen.shape(paint, (0.03, 0.26), *tank, (0.62, 0.64), (0.3, 0.6))
    pen.line(_TYRE, 0.12, (0.12, 0.24), (0.42, 0.32))
    pen.line(_STEEL, 0.08, (0.82, 0.71), (0.7, 0.05), (0.6, 0.04))
    pen.disc(_LAMP, (0.82, 0.26), 0.09)


def _person(pen: _Pen, paint: Colour) -> None:
    pen.line(_DENIM, 0.11, (0.26, 0.95), (0.5, 0.52), (0.74, 0.95))
    pen.line(paint, 0.075, (0.08, 0.54), (0.26, 0.28), (0.74, 0.28), (0.92, 0.54))
    pen.block(paint, 0.28, 0.24, 0.72, 0.6)
    pen.disc(_SKIN, (0.5, 0.11), 0.11)


def _rider(pen: _Pen, paint: Colour) -> None:
    pen.wheels(0.15, 0.19, 0.81)
    pen.line(_STEEL, 0.055, (0.3, 0.6), (0.19, 0.85), (0.56, 0.8), (0.76, 0.46), (0.81, 0.85))
    pen.line(_DENIM, 0.1, (0.32, 0.54), (0.56, 0.6), (0.5, 0.8))
    pen.line(paint, 0.19, (0.33, 0.5), (0.46, 0.29))
    pen.line(paint, 0.07, (0.48, 0.28), (0.76, 0.45))
    pen.disc(_WHITE, (0.55, 0.11), 0.11)
    pen.block(_TYRE, 0.57, 0.09, 0.69, 0.15)


def _truck(pen: _Pen, paint: Colour) -> None:
    pen.block(_WHITE, 0, 0, 0.66, 0.72)
    pen.block(_TYRE, 0, 0.72, 0.98, 0.83)
    pen.shape(paint, (0.69, 0.3), (0.89, 0.3), (1, 0.56), (1, 0.83), (0.69, 0.83))
    pen.shape(_GLASS, (0.76, 0.37), (0.87, 0.37), (0.94, 0.55), (0.76, 0.55))
    pen.block(_LAMP, 0.96, 0.64, 1, 0.72)
    pen.wheels(0.14, 0.13, 0.31, 0.82)


class Sprite(NamedTuple):
    draw: Callable[[_Pen, Colour], None]
    height: int  # in pixels, at a middle distance in a scene that is 128 high
    width: int


SPRITES = {
    "bus": Sprite(_bus, 25, 56),
    "bike": Sprite(_bike, 21, 33),
    "car": Sprite(_car, 20, 41),
    "motor": Sprite(_motor, 21, 34),
    "person": Sprite(_person, 37, 18),
    "rider": Sprite(_rider, 35, 28),
    "truck": Sprite(_truck, 31, 52),
}


def render(name: str, height: int, width: int, paint: Colour) -> np.ndarray:
    """A class's drawing, facing right: (height, width, 4) RGBA from 0 to 1, times its alpha."""
    pen = _Pen(_FINENESS * height, _FINENESS * width)
    SPRITES[name].draw(pen, paint)
    small = cv2.resize(pen.image, (width, height), interpolation=cv2.INTER_AREA)
    return small.astype(np.float32) / 255
