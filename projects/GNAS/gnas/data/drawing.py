"""Detections, drawn on an image."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager, ft2font
from PIL import Image, ImageDraw, ImageFont

from recipnorm.page.palette import PALETTE

# Pillow's own font lacks most of the letters that users' class names may have.
_FONT = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")


@cache
def find_font(text: str) -> Path | None:
    """DejaVu Sans, or else the first installed font with a glyph for every character of `text`."""

    def list_fonts() -> Iterator[Path]:
        yield _FONT
        # Regular weights first. The Last Resort font has a placeholder for every character.
        paths = (
            path for path in font_manager.findSystemFonts() if "lastresort" not in path.lower()
        )
        yield from map(Path, sorted(paths, key=lambda path: ("Regular" not in path, path)))

    for path in list_fonts():
        with suppress(OSError, RuntimeError):  # a corrupt font, or one of fixed size
            font = ft2font.FT2Font(str(path))
            if all(
                font.get_char_index(ord(character)) for character in "".join(text.split()) + "0."
            ):
                ImageFont.truetype(path, 13)
                return path
    return None


def draw_detections(
    image: np.ndarray,
    boxes: np.ndarray,
    classes: np.ndarray,
    scores: np.ndarray,
    class_names: Sequence[str],
) -> np.ndarray:
    """A copy of an [H, W, 3] RGB image with these [N, 4] XYXY boxes, in their classes' colours.

    A box goes without its label where that would cover a better box's. A class name that no
    font can draw is replaced by its number, from 1.
    """
    canvas = Image.fromarray(image)
    pen = ImageDraw.Draw(canvas)
    unit = max(1.0, max(canvas.size) / 640)
    paths = {index: find_font(class_names[index]) for index in set(classes.tolist())}
    fonts = {
        path: ImageFont.truetype(path or _FONT, round(13 * unit)) for path in {*paths.values()}
    }
    inks = [PALETTE[k % len(PALETTE)] for k in classes]
    best_first = np.argsort(-scores, kind="stable")
    for i in best_first[::-1]:
        pen.rectangle(boxes[i].tolist(), outline=inks[i], width=round(2 * unit))
    taken = np.empty((0, 4))
    for i in best_first:
        name = class_names[classes[i]] if paths[classes[i]] else f"#{classes[i] + 1}"
        text, font = f"{' '.join(name.split())} {scores[i]:.2f}", fonts[paths[classes[i]]]
        width, height = font.getlength(text) + 6 * unit, 17 * unit
        left, top = max(0, min(boxes[i, 0], canvas.width - width)), max(0, boxes[i, 1] - height)
        label = np.array([left, top, left + width, top + height])
        if not ((label[:2] < taken[:, 2:]) & (taken[:, :2] < label[2:])).all(1).any():
            taken = np.vstack([taken, label])
            pen.rectangle(label.tolist(), fill=inks[i])
            pen.text((left + 3 * unit, top + height / 2), text, "white", font, anchor="lm")
    return np.asarray(canvas)
