"""One PASCAL VOC annotation file, as labelling tools write it."""

import codecs
import math
import re
import xml.etree.ElementTree as ET
from collections.abc import Mapping
from typing import Any

from gnas.data.box_conventions import Annotation, AnnotationError, BoxConverter
from gnas.data.classes import class_key
from recipnorm.common.errors import UserError
from recipnorm.common.images import Header

MAX_BYTES = 8 * 2**20
MAX_DEPTH = 500

LABEL_STUDIO = "Label Studio"  # exports the stored size with upright boxes
XYXY_ABS = 0  # detectron2.structures.BoxMode.XYXY_ABS, whose module imports torch

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_CAPITAL_TAG = re.compile(rb"<[A-Z]")
_DECLARED_ENCODING = re.compile(rb"<\?xml[^>]{0,99}?encoding\s*=\s*[\"']([\w.-]{1,40})")
# Windows declares the standard's name, and writes its own superset.
_ENCODING_SUPERSETS = {
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "shift_jis": "cp932",
    "euc_kr": "cp949",
}
_FLAGS = {
    **dict.fromkeys(("", "0", "0.0", "false", "no", "none", "unspecified"), False),
    **dict.fromkeys(("1", "1.0", "true", "yes"), True),
}


def read_annotation(
    path: str, image: Header, class_ids: Mapping[str, int], converter: BoxConverter
) -> list[Annotation]:
    """The objects of a file, as Detectron2's annotations on the image as it is displayed.

    Args:
        class_ids: the category id of each `class_key`, or a `Vocabulary` that takes any class.
    """
    root = read_xml(path)
    try:
        objects = [_read_object(element, class_ids) for element in root.iter("object")]
        is_upright = root.findtext("owner/name") == LABEL_STUDIO if any(image.turn) else True
        return converter.convert(
            objects, _size_of(root), image, first_pixel=1, is_upright=is_upright
        )
    except AnnotationError as fault:
        raise UserError(f"{path}: {fault}") from None


def read_xml(path: str) -> ET.Element:
    """The `<annotation>` of a file that is within the limits."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            # Asking for the limit at once would allocate that much for every small file.
            data = file.read(2**16)
            if len(data) == 2**16:
                data += file.read(MAX_BYTES)
        return _parse(data)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    except AnnotationError as fault:
        raise UserError(f"{path}: {fault}") from None


def sort_corners(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    """The top left corner, then the bottom right."""
    if x1 > x2:
        x1, x2 = x2, x1
    if y1 > y2:
        y1, y2 = y2, y1
    return [x1, y1, x2, y2]


def upright_corners(corners: list[float], rotation: Any) -> list[float]:
    """The box around one that CVAT stores as it was before a rotation about its centre."""
    try:
        angle = math.radians(float(rotation or 0))
        cos, sin = abs(math.cos(angle)), abs(math.sin(angle))
    except (TypeError, ValueError, OverflowError):
        cos = sin = math.nan
    if math.isnan(cos):
        raise AnnotationError(f"the rotation of a box is {rotation!r:.60}, not degrees")
    x1, y1, x2, y2 = corners
    width, height = x2 - x1, y2 - y1
    dx, dy = (width * (cos - 1) + height * sin) / 2, (height * (cos - 1) + width * sin) / 2
    return [x1 - dx, y1 - dy, x2 + dx, y2 + dy]


def read_flag(name: str, text: str) -> bool:
    flag = _FLAGS.get(text)
    if flag is None and (flag := _FLAGS.get(text.strip().lower())) is None:
        raise AnnotationError(f"{name} is {text.strip()[:60]!r}, not 0 or 1")
    return flag


def declared_size(width: Any, height: Any) -> tuple[float, float] | None:
    """(width, height), unless the file leaves them out, empty or zero."""
    try:
        size = float(width), float(height)
    except (TypeError, ValueError, OverflowError):
        return None
    return size if size[0] > 0 and size[1] > 0 else None


def _parse(data: bytes) -> ET.Element:
    if not data:
        raise AnnotationError("the file is empty; an image without objects has <annotation/>")
    if len(data) > MAX_BYTES:
        raise AnnotationError(f"larger than the limit of {MAX_BYTES // 2**20} MiB")
    try:
        text = _decode_declared_encoding(data.lstrip())
        # Without NUL bytes, the searches below hold for UTF-16 too.
        markup = text.encode() if isinstance(text, str) else text.replace(b"\0", b"")
        if b"<!ENTITY" in markup or b"<!ATTLIST" in markup:
            raise AnnotationError("declares XML entities or defaults, which are not expanded")
        root = ET.fromstring(text)
    except (ET.ParseError, ValueError, LookupError) as error:
        raise AnnotationError(
            f"not well-formed XML in UTF-8 or the encoding it declares: {error}"
        ) from None
    if len(markup) > MAX_DEPTH * len("<a></a>") and _is_too_deep(root):
        raise AnnotationError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    if b"xmlns" in markup or _CAPITAL_TAG.search(markup):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag == "annotations":
        raise AnnotationError("not a VOC annotation: from CVAT, export as PASCAL VOC or COCO")
    if root.tag != "annotation":
        raise AnnotationError(
            f"not a VOC annotation: it starts with <{root.tag}>, not <annotation>"
        )
    return root


def _decode_declared_encoding(data: bytes) -> str | bytes:
    """expat knows few encodings, and only by their exact names. Undeclared data is left to it."""
    if not (declaration := _DECLARED_ENCODING.match(data.removeprefix(codecs.BOM_UTF8))):
        return data
    name = "utf-8-sig" if data.startswith(codecs.BOM_UTF8) else declaration[1].decode()
    encoding = codecs.lookup(name).name
    if encoding.startswith("utf-16"):  # .NET declares it for UTF-8; the declaration was ASCII
        encoding = "utf-8"
    return data.decode(_ENCODING_SUPERSETS.get(encoding, encoding))


def _is_too_deep(root: ET.Element) -> bool:
    level = [root]
    for _ in range(MAX_DEPTH):
        if not (level := [child for element in level for child in element]):
            return False
    return True


def _read_object(element: ET.Element, class_ids: Mapping[str, int]) -> Annotation:
    name = element.findtext("name", "")
    try:
        category = class_ids[name]
    except KeyError:
        if (category := class_ids.get(class_key(name), -1)) < 0:
            known = ", ".join(class_ids)
            raise AnnotationError(
                f"the class {name.strip()[:60]!r} is not one of {known}"
            ) from None

    difficult = read_flag("<difficult>", element.findtext("difficult", ""))
    boxes = element.findall("bndbox")
    if len(boxes) != 1:
        raise AnnotationError(f"a {name.strip()} has {len(boxes)} <bndbox> elements instead of one")
    text = boxes[0].findtext
    try:
        x1, y1 = float(text("xmin", "")), float(text("ymin", ""))
        x2, y2 = float(text("xmax", "")), float(text("ymax", ""))
    except ValueError:
        x1 = y1 = x2 = y2 = math.nan
    if not math.isfinite(x1 + y1 + x2 + y2):
        corners = ", ".join(f"{tag}={text(tag, '').strip()[:20]!r}" for tag in _CORNERS)
        raise AnnotationError(f"the box of a {name.strip()} is not four numbers: {corners}")
    x1, y1, x2, y2 = sort_corners(x1, y1, x2, y2)
    # VOC numbers pixels from 1 and includes both ends; Detectron2 measures from the image's edge.
    bbox = [x1 - 1, y1 - 1, x2, y2]
    for attribute in element.iter("attribute"):
        if attribute.findtext("name") == "rotation":
            bbox = upright_corners(bbox, attribute.findtext("value"))
    return {"category_id": category, "bbox": bbox, "bbox_mode": XYXY_ABS, "difficult": difficult}


def _size_of(root: ET.Element) -> tuple[float, float] | None:
    size = root.find("size")
    return None if size is None else declared_size(size.findtext("width"), size.findtext("height"))
