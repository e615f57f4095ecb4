"""From a file's box coordinates to pixel corners on the displayed image.

A file may use another orientation, scale or box format than its standard says. Where the file
shows which, it is read that way. Otherwise it is rejected, unless the user names the convention.
"""

import math
from array import array
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from recipnorm.common.errors import UserError
from recipnorm.common.images import UPRIGHT, Header

Annotation = dict[str, Any]
Size = tuple[float, float]  # width, height

# Tools that count from 0, or subtract 1 twice, put the image's edge this many pixels outside it.
_EDGE_TOLERANCE = 3
_MAX_FRACTION = 2  # normalized coordinates exceed 1 where an object is truncated
_FIELD_BY_NAME = {
    **dict.fromkeys(("upright", "stored"), "orientation"),
    **dict.fromkeys(("xywh", "xyxy", "cxcywh"), "box_format"),
    **dict.fromkeys(("pixels", "fractions", "declared-size"), "units"),
}


class AnnotationError(Exception):
    """What is wrong with the file that is being read."""


class BoxConventions(NamedTuple):
    """What the user has stated about a dataset. An empty field is left to the files."""

    orientation: str = ""
    box_format: str = ""
    units: str = ""
    scale: float = 1.0


def parse_box_conventions(names: Iterable[str]) -> BoxConventions:
    """Each name is a key of `_FIELD_BY_NAME`, or a factor from the file's units to pixels."""
    fields: dict[str, Any] = {}
    for name in names:
        field, scale = _FIELD_BY_NAME.get(name, "units"), math.nan
        with suppress(ValueError):
            scale = float(name)
        if name not in _FIELD_BY_NAME and not 0 < scale < math.inf:
            choices = ", ".join(_FIELD_BY_NAME)
            raise UserError(f"the box convention {name!r} is neither a factor nor one of {choices}")
        if field in fields:
            raise UserError(f"the box convention {name!r} conflicts with {fields[field]!r}")
        fields |= {field: name} if name in _FIELD_BY_NAME else {"units": "pixels", "scale": scale}
    return BoxConventions(**fields)


def _format_advice(choices: str) -> str:
    return f"set DATASETS.BOX_CONVENTIONS (for `gnas check`, --box-conventions) to {choices}"


_SCALE_ADVICE = _format_advice(
    "their factor to image pixels, such as 0.5, or to pixels if they are right"
)


class BoxConverter:
    """Converts the boxes of one dataset, and collects them for `check_dataset`.

    Attributes:
        dropped_count: the boxes of the last image that cover no pixel of it.
    """

    def __init__(self, conventions: BoxConventions | None = None) -> None:
        self.conventions = conventions or BoxConventions()
        self.dropped_count = 0
        self._rows = array("f")  # per box, before clipping: x1, y1, x2, y2, image width and height

    def convert(
        self,
        objects: list[Annotation],
        declared_size: Size | None,
        image: Header,
        *,
        first_pixel: int = 0,
        is_upright: bool = False,
    ) -> list[Annotation]:
        """The objects with their `bbox` in pixels of the displayed image, clipped to it.

        Args:
            declared_size: the image size that the annotation file gives.
            first_pixel: what the reader subtracted from x1 and y1.
            is_upright: the file's exporter writes boxes for the displayed image.
        """
        self.dropped_count = 0
        if not objects:
            return objects
        shown_size = image.width, image.height
        stored_size = shown_size[::-1] if image.turn.transpose else shown_size
        units, orientation = self.conventions.units, self.conventions.orientation
        if not units:
            _check_units(objects, declared_size, (shown_size, stored_size), first_pixel)
        is_stored = image.turn != UPRIGHT and (
            orientation == "stored"
            if orientation or is_upright
            else _is_stored_orientation(objects, declared_size, shown_size, stored_size)
        )
        if units:
            size = stored_size if is_stored else shown_size
            self._rescale(objects, declared_size, size, first_pixel)
        for obj in objects:
            if is_stored:
                obj["bbox"] = _orient_box(obj["bbox"], image)
            self._rows.extend((*obj["bbox"], *shown_size))
        kept = _clip_boxes(objects, image, reject_outside=not units)
        self.dropped_count = len(objects) - len(kept)
        return kept

    def _rescale(
        self, objects: list[Annotation], declared_size: Size | None, size: Size, first_pixel: int
    ) -> None:
        factors, shift = (self.conventions.scale,) * 2, 0
        if self.conventions.units == "fractions":
            factors, shift = size, first_pixel
        elif self.conventions.units == "declared-size":
            if not declared_size:
                raise AnnotationError("the box convention is declared-size, but it has no size")
            factors = size[0] / declared_size[0], size[1] / declared_size[1]
        for obj in objects:
            x1, y1, x2, y2 = obj["bbox"]
            corners = x1 + shift, y1 + shift, x2, y2
            obj["bbox"] = [value * factors[i % 2] for i, value in enumerate(corners)]

    def check_dataset(self, path: object, assumed_xywh: bool = False) -> None:
        """Reject a dataset whose boxes, taken together, suggest another format or scale."""
        rows = np.frombuffer(self._rows, np.float32).reshape(-1, 6)
        starts, ends, sizes = np.hsplit(rows, 3)
        extents, limits = ends - starts, sizes + _EDGE_TOLERANCE
        overflow_count = (ends > limits).any(1).sum()
        if assumed_xywh and overflow_count and not self.conventions.box_format:
            # As xyxy, `extents` are x2 and y2. A few boxes of any export are empty or outside.
            is_xyxy = ((starts <= extents) & (extents <= limits)).all(1)
            is_cxcywh = (abs(starts - sizes / 2) + extents / 2 <= limits - sizes / 2).all(1)
            fits_xyxy = is_xyxy.mean() >= 0.8 and (~is_xyxy).sum() < overflow_count
            # One truncated object fits cxcywh by chance.
            if fits_xyxy or 5 * (~is_cxcywh).sum() + 2 < overflow_count:
                box_format = "xyxy" if fits_xyxy else "cxcywh"
                raise UserError(
                    f"{path}: {overflow_count:,} of {len(rows):,} boxes extend past their image as "
                    f"COCO's xywh, but fit as {box_format}: "
                    + _format_advice(f"{box_format} or xywh")
                )
        if self.conventions.units:
            return
        # Truncated objects extend past every edge. A wrong scale moves boxes right and down only.
        margins = np.maximum(extents / 4, _EDGE_TOLERANCE)
        far_count = (ends > sizes + margins).any(1).sum()
        if far_count > max(len(rows) / 5, 4 * (starts < -margins).any(1).sum()):
            raise UserError(
                f"{path}: {far_count:,} of {len(rows):,} boxes extend far past the right or bottom "
                f"edge, as if they were for larger images: {_SCALE_ADVICE}"
                + (", or to xyxy or cxcywh" if assumed_xywh else "")
            )
        if (ends <= 0.55 * sizes).all() and len(np.unique(rows, axis=0)) >= 30:
            raise UserError(
                f"{path}: all {len(rows):,} boxes lie in the top left quarter of their image, as "
                f"if they were for smaller images: {_SCALE_ADVICE}"
            )


def _check_units(
    objects: list[Annotation],
    declared_size: Size | None,
    sizes: tuple[Size, Size],
    first_pixel: int,
) -> None:
    for obj in objects:
        x1, y1, x2, y2 = obj["bbox"]
        is_tiny = 0 < x2 <= _MAX_FRACTION and 0 < y2 <= _MAX_FRACTION
        if is_tiny and any(corner % 1 for corner in (x1, y1, x2, y2)):
            raise AnnotationError(
                f"the box ({x1 + first_pixel:g}, {y1 + first_pixel:g}, {x2:g}, {y2:g}) looks like "
                f"fractions of the image: {_format_advice('fractions or pixels')}"
            )
    if declared_size and declared_size not in sizes:
        raise AnnotationError(
            "the size is {:g}x{:g} but the image is {}x{}: ".format(*declared_size, *sizes[0])
            + _format_advice("declared-size if the boxes are for that size, or to pixels if not")
        )


def _is_stored_orientation(
    objects: list[Annotation], declared_size: Size | None, shown_size: Size, stored_size: Size
) -> bool:
    """Whether the boxes are for the image without its EXIF orientation. Labelling tools differ."""

    def is_possible(size: Size) -> bool:
        right, bottom = size[0] + _EDGE_TOLERANCE, size[1] + _EDGE_TOLERANCE
        return all(obj["bbox"][2] <= right and obj["bbox"][3] <= bottom for obj in objects)

    candidates = [size for size in (shown_size, stored_size) if is_possible(size)]
    if declared_size:
        candidates = [s for s in candidates or (shown_size, stored_size) if s == declared_size]
    if len(candidates) != 1:
        raise AnnotationError(
            "the image has an EXIF rotation, and its size and boxes do not show whether they are "
            f"for the upright image or the stored one: {_format_advice('upright or stored')}"
        )
    return candidates[0] != shown_size


def _orient_box(box: list[float], image: Header) -> list[float]:
    x1, y1, x2, y2 = box
    if image.turn.transpose:
        x1, y1, x2, y2 = y1, x1, y2, x2
    if image.turn.mirror:
        x1, x2 = image.width - x2, image.width - x1
    if image.turn.flip:
        y1, y2 = image.height - y2, image.height - y1
    return [x1, y1, x2, y2]


def _clip_boxes(objects: list[Annotation], image: Header, reject_outside: bool) -> list[Annotation]:
    """Clip to the image, as detections are. A box that then has no area is dropped."""
    width, height = float(image.width), float(image.height)
    kept = []
    for obj in objects:
        x1, y1, x2, y2 = obj["bbox"]
        if x1 < 0 or y1 < 0 or x2 > width or y2 > height:
            if reject_outside and max(-x2, -y2, x1 - width, y1 - height) > _EDGE_TOLERANCE:
                raise AnnotationError(
                    f"the box that ends at ({x2:g}, {y2:g}) lies outside the image of "
                    f"{image.width}x{image.height}: correct it or, for all boxes, {_SCALE_ADVICE}"
                )
            x1, y1, x2, y2 = obj["bbox"] = [
                *(max(x1, 0.0), max(y1, 0.0)),
                *(min(x2, width), min(y2, height)),
            ]
        if x1 < x2 and y1 < y2:
            kept.append(obj)
    return kept
