"""Image files: their size without decoding them, and their pixels as a viewer shows them."""

import os
import re
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from .bit_depth import PixelRange, convert_to_uint8
from .errors import UserError, is_out_of_memory
from .files import StrPath

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif")
MAX_PIXELS = 80_000_000

_FORMATS = ("JPEG", "PNG", "BMP", "WEBP")
_END_OF_JPEG = b"\xff\xd9"
_AVIF_SIGNATURE = re.compile(rb"....ftyp(?:....){0,8}?avi[fs]", re.DOTALL)
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# libjpeg's warnings that mean lost pixels. Its other warnings are about metadata.
_JPEG_DATA_LOSS = re.compile(
    r"premature end|bad \w+ code|instead of RST|inconsistent progression"
    r"|(\d+) extraneous bytes before marker 0xd[0-79]",
    re.IGNORECASE,
)
_MAX_JPEG_PADDING = 16  # bytes that cameras leave before a marker


class Turn(NamedTuple):
    """What takes stored pixels to displayed ones, in this order."""

    transpose: bool = False
    mirror: bool = False  # left to right
    flip: bool = False  # top to bottom


UPRIGHT = Turn()
_EXIF_TURNS = {
    2: Turn(mirror=True),
    3: Turn(mirror=True, flip=True),
    4: Turn(flip=True),
    5: Turn(transpose=True),
    6: Turn(transpose=True, mirror=True),
    7: Turn(transpose=True, mirror=True, flip=True),
    8: Turn(transpose=True, flip=True),
}


class Header(NamedTuple):
    """An image's size as displayed, and the turn that its EXIF orientation asks for."""

    width: int
    height: int
    turn: Turn


def read_header(path: StrPath) -> Header:
    """The header of an image that is whole and within `MAX_PIXELS`; a `UserError` otherwise."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            if _AVIF_SIGNATURE.match(signature := file.peek(64)):
                return _read_avif_header(file.read(), path)
            if signature.startswith(_TIFF_SIGNATURES):
                return _read_tiff_header(file.read(), path)
            return _read_header(file)
    except Image.DecompressionBombError:
        raise UserError(f"{path}: the image has more than {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise UserError(f"{path}: not a JPEG, PNG, BMP, TIFF, WebP or AVIF image") from None
    except (OSError, SyntaxError, ValueError) as error:
        cause = getattr(error, "strerror", None) or f"the image is damaged: {error}"
        raise UserError(f"{path}: {cause}") from None


def _read_header(file: BinaryIO) -> Header:
    with Image.open(file, formats=_FORMATS) as image:
        width, height = image.size
        if width * height > MAX_PIXELS:
            raise Image.DecompressionBombError
        turn = _read_orientation(image)
        # An interrupted copy is the usual damage. A JPEG that ends in its end marker is
        # whole; one that does not may only carry a phone's trailer, which decoding tells.
        if image.format == "PNG":
            image.verify()
        else:
            file.seek(-2, os.SEEK_END)
            if file.read() != _END_OF_JPEG:
                image.load()
    return Header(height, width, turn) if turn.transpose else Header(width, height, turn)


def _read_orientation(image: Image.Image) -> Turn:
    exif = Image.Exif()
    try:
        if "exif" in image.info:
            exif.load(image.info["exif"])
    except (SyntaxError, struct.error):  # viewers show such an image as it is stored
        return UPRIGHT
    return _EXIF_TURNS.get(exif.get(ExifTags.Base.Orientation, 1), UPRIGHT)


def _read_tiff_header(data: bytes, path: StrPath) -> Header:
    """Pillow cannot open a TIFF with RGB or 64-bit floats, but reads the tags of any."""
    tags, name = _read_tiff_tags(data), ExifTags.Base
    if tags.get(name.ImageWidth, 0) * tags.get(name.ImageLength, 0) > MAX_PIXELS:
        raise Image.DecompressionBombError
    height, width = _decode_with_opencv(data, path, keep_depth=True).shape[:2]  # as displayed
    return Header(width, height, _EXIF_TURNS.get(tags.get(name.Orientation, 1), UPRIGHT))


def _read_tiff_tags(data: bytes) -> Image.Exif:
    tags = Image.Exif()
    with suppress(SyntaxError, struct.error):  # decoding reports a corrupt file
        tags.load(data)
    return tags


def count_frames(path: StrPath) -> int:
    """Of an animation or a multi-page TIFF. `read_image` gives the first."""
    with suppress(OSError, SyntaxError), Image.open(path, formats=("PNG", "TIFF", "WEBP")) as image:
        return getattr(image, "n_frames", 1)
    return 1


def _read_avif_header(data: bytes, path: StrPath) -> Header:
    """conda-forge's Pillow has no AVIF decoder, and OpenCV ignores the `irot` and `imir` boxes."""
    metadata = data.partition(b"mdat")[0]
    sizes = re.findall(rb"ispe\0{4}(.{8})", metadata, re.DOTALL)
    if any(int.from_bytes(size[:4]) * int.from_bytes(size[4:]) > MAX_PIXELS for size in sizes):
        raise Image.DecompressionBombError
    height, width = _decode_with_opencv(data, path, keep_depth=False).shape[:2]
    rotation, axis = (
        re.search(rb"\0\0\0\t%b([\0-\3])" % box, metadata) for box in (b"irot", b"imir")
    )
    turn = _EXIF_TURNS.get((1, 8, 3, 6)[ord(rotation[1])], UPRIGHT) if rotation else UPRIGHT
    if axis and ord(axis[1]):
        turn = turn._replace(mirror=not turn.mirror)
    elif axis:
        turn = turn._replace(flip=not turn.flip)
    return Header(height, width, turn) if turn.transpose else Header(width, height, turn)


def read_image(path: StrPath, pixel_range: PixelRange = ()) -> np.ndarray:
    """The image as displayed: (H, W, 3) uint8 RGB, of the size that `read_header` gives.

    Args:
        pixel_range: for images of more than 8 bits. It overrides the bit depth that they declare.
    """
    turn, data = read_header(path).turn, Path(path).read_bytes()
    image = _decode_jpeg(data, path) if data.startswith(b"\xff\xd8") else None
    if image is None:
        image = _decode_with_opencv(data, path, keep_depth=not _AVIF_SIGNATURE.match(data))
    if image.dtype != np.uint8:
        pixel_range = pixel_range or _read_declared_range(data, image)
        image = convert_to_uint8(image, pixel_range, str(path))
    # OpenCV always applies a TIFF's orientation.
    return image if data.startswith(_TIFF_SIGNATURES) else apply_orientation(image, turn)


def apply_orientation(image: np.ndarray, turn: Turn) -> np.ndarray:
    import cv2  # slow to import, and `gnas check` seldom needs it

    if turn.transpose:
        image = cv2.transpose(image)
    if turn.mirror:
        image = cv2.flip(image, 1)
    return cv2.flip(image, 0) if turn.flip else image


def _decode_jpeg(data: bytes, path: StrPath) -> np.ndarray | None:
    """None for a valid JPEG that needs OpenCV. OpenCV fills in corrupt data without an error."""
    try:
        return simplejpeg.decode_jpeg(data, strict=True)
    except ValueError as error:
        if not (loss := _JPEG_DATA_LOSS.search(str(error))):
            return None
        if (extra_bytes := int(loss[1] or 0)) and (
            extra_bytes <= _MAX_JPEG_PADDING or bytes(extra_bytes) + _END_OF_JPEG in data
        ):
            return None
        raise UserError(f"{path}: the image is damaged: {error}") from None


def _decode_with_opencv(data: bytes, path: StrPath, keep_depth: bool) -> np.ndarray:
    """RGB pixels as stored, because OpenCV's versions differ in the formats that they orient."""
    import cv2

    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)  # errors are raised below
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH if keep_depth else cv2.IMREAD_COLOR
    try:
        image = cv2.imdecode(np.frombuffer(data, np.uint8), flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except cv2.error as error:
        if is_out_of_memory(error):
            raise
        image = None
    if image is None:
        raise UserError(f"{path}: the image is damaged and cannot be decoded")
    if image.ndim == 2:
        return np.dstack([image] * 3)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB) if image.dtype == np.uint8 else image[..., 2::-1]


def _read_declared_range(data: bytes, pixels: np.ndarray) -> PixelRange:
    """From a PNG's `sBIT` chunk or a TIFF's tags. Empty if the file declares no range."""
    if data.startswith(_TIFF_SIGNATURES):
        tags, name = _read_tiff_tags(data), ExifTags.Base
        for low, high in (
            (name.SMinSampleValue, name.SMaxSampleValue),
            (name.MinSampleValue, name.MaxSampleValue),
        ):
            bounds = float(np.min(tags.get(low, 0))), float(np.max(tags.get(high, 0)))
            if high in tags and bounds[0] < bounds[1] and bounds != (0, 2**16 - 1):  # the default
                return bounds
        # OpenCV expands packed samples of 10, 12 or 14 bits to 16.
        return (0, 2**16 - 1) if np.max(tags.get(name.BitsPerSample, 16)) < 16 else ()
    chunk = re.search(rb"\0\0\0[\1-\4]sBIT([\1-\17])", data.partition(b"IDAT")[0])
    if chunk is None:
        return ()
    # The PNG standard scales the samples up to 16 bits, and some cameras leave them unscaled.
    max_value = 2 ** ord(chunk[1]) - 1
    return 0, max_value if pixels.max() <= max_value else 2**16 - 1
