"""Pictures of what the detector finds, and of why."""

from collections.abc import Mapping, Sequence
from io import BytesIO
from pathlib import Path

import numpy as np
from detectron2.structures import Instances
from matplotlib import colormaps
from PIL import Image, ImageDraw, ImageFont

from gnas.data.drawing import draw_detections
from gnas.data.transforms import rescale
from gnas.report.probe import Explanation, Picture, Sight
from recipnorm.page.figures import Group, Panel, picture
from recipnorm.page.palette import INK

THRESHOLD = 0.5
SIDE, SHEET_SIDE = 560, 352  # a picture's long side, in pixels

Sights = Mapping[str, Sequence[Sight]]  # by domain


def detections(sights: Sequence[Sight], classes: Sequence[str]) -> Group:
    panels = []
    for shown in _pictures(sights):
        caption = f"{len(_confident(shown)) or 'nothing'} found"
        panels.append(Panel(Path(shown.file_name).name, picture(_boxed(shown, classes)), caption))
    return Group(panels, {})


def grad_cams(sights: Sights, classes: Sequence[str]) -> Group:
    panels = []
    for domain, seen in sights.items():
        explained = [(p.pixels, p.explanation) for p in _pictures(seen) if p.explanation]
        if explained:
            image, explanation = max(explained, key=lambda pair: pair[1].detection.scores[0])
            panels.append(Panel(domain, picture(_close_up(image, explanation, classes))))
    return Group(panels, {})


def contact_sheet(sights: Sights, classes: Sequence[str]) -> bytes:
    """A JPEG with a column of pictures under each domain's name. They must be of one size."""
    columns = []
    for domain, seen in sights.items():
        heading = Image.new("RGB", (SHEET_SIDE, 36), "white")
        font = ImageFont.load_default(22)
        ImageDraw.Draw(heading).text((SHEET_SIDE / 2, 20), domain, INK, font, anchor="mm")
        tiles = [np.asarray(heading), *(_boxed(p, classes, SHEET_SIDE) for p in _pictures(seen))]
        margins = ((0, 6), (3, 3), (0, 0))
        columns.append(np.vstack([np.pad(tile, margins, constant_values=255) for tile in tiles]))
    buffer = BytesIO()
    Image.fromarray(np.hstack(columns)).save(buffer, "JPEG", optimize=True)
    return buffer.getvalue()


def _pictures(sights: Sequence[Sight]) -> list[Picture]:
    return [sight.picture for sight in sights if sight.picture]


def _confident(shown: Picture) -> Instances:
    return shown.found[shown.found.scores >= THRESHOLD]


def _boxed(shown: Picture, classes: Sequence[str], side: int = SIDE) -> np.ndarray:
    image, found = shown.pixels, _confident(shown)
    boxes = found.pred_boxes.tensor.numpy() * side / max(found.image_size)
    return _draw(rescale(image, side / max(image.shape[:2])), boxes, found, classes)


def _close_up(image: np.ndarray, explanation: Explanation, classes: Sequence[str]) -> np.ndarray:
    """The heat over the detection and its surroundings, in a window of the image's own shape."""
    detection, heat = explanation
    size = np.array(heat.shape[::-1])  # x and y, as in a box
    corners = detection.pred_boxes.tensor.numpy().reshape(2, 2)
    window = size * np.clip(3 * (np.ptp(corners, axis=0) / size).max(), 0.35, 1)
    origin = np.clip(corners.mean(0) - window / 2, 0, size - window)
    zoom = SIDE / window.max()

    def cut(pixels: np.ndarray) -> np.ndarray:
        whole = Image.fromarray(pixels)
        bounds = np.array([origin, origin + window]) / size * whole.size
        shape = np.ceil(zoom * window).astype(int).tolist()
        return np.asarray(whole.resize(shape, box=tuple(np.minimum(bounds, whole.size).flat)))

    heat = cut(heat)
    opacity = 0.25 + 0.4 * heat[..., None]
    image = cut(image) * (1 - opacity)
    image += 255 * colormaps["turbo"](heat)[..., :3] * opacity
    return _draw(
        image.astype(np.uint8), zoom * (corners - origin).reshape(1, 4), detection, classes
    )


def _draw(
    image: np.ndarray, boxes: np.ndarray, found: Instances, classes: Sequence[str]
) -> np.ndarray:
    scores = found.scores.float().numpy()
    return draw_detections(image, boxes, found.pred_classes.numpy(), scores, classes)
