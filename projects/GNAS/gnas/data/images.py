"""Images as arrays that users pass, and as the records of a dataset."""

import hashlib
import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from gnas.data.files import BadFilesError
from gnas.data.output_tag import is_marked
from recipnorm.common.ahead import THREADS, ahead
from recipnorm.common.bit_depth import PixelRange, convert_to_uint8
from recipnorm.common.errors import UserError
from recipnorm.common.files import StrPath, files_under
from recipnorm.common.images import IMAGE_SUFFIXES, Header, read_header, read_image


def as_rgb(image: np.ndarray, pixel_range: PixelRange = ()) -> np.ndarray:
    """A grey, RGB or RGBA array of 8 or 16 bits, as `read_image` would give it from a file."""
    if not isinstance(image, np.ndarray):
        raise UserError(f"an image is a path or a NumPy array, not a {type(image).__name__}")
    pixels = image[..., None] if image.ndim == 2 else image
    if pixels.ndim != 3 or pixels.shape[2] > 4 or not pixels.size:
        raise UserError(f"an image has the shape (height, width[, channels]), not {image.shape}")
    is_integer = pixels.dtype.kind == "u" and pixels.itemsize <= 2
    if not (is_integer or (pixel_range and pixels.dtype.kind in "uif")):
        raise UserError(f"an image has uint8 or uint16 pixels, not {image.dtype}")
    pixels = pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]]
    return np.ascontiguousarray(convert_to_uint8(pixels, pixel_range, "the array"))


def image_record(path: str, image_id: str, header: Header) -> dict[str, Any]:
    """Detectron2's record of an image, without annotations."""
    return {"file_name": path, "image_id": image_id, "height": header.height, "width": header.width}


def list_images(folder: StrPath) -> list[dict[str, Any]]:
    """A record for every image in a folder, at any depth, sorted by its id: the relative path."""
    folder = Path(folder).absolute()
    records, problems = [], []
    for name in sorted(files_under(folder, IMAGE_SUFFIXES)):
        path = f"{folder}/{name}"
        try:
            records.append(image_record(path, name, read_header(path)))
        except UserError as error:
            problems.append(str(error))
    if problems:
        raise BadFilesError(problems)
    if not records:
        raise UserError(f"{folder}: holds no images ({', '.join(IMAGE_SUFFIXES)})")
    return records


def hash_images(records: Sequence[dict[str, Any]], pixel_range: PixelRange = ()) -> list[str]:
    """Decode every image, and return a hash of its pixels: the same for any lossless copy.

    Raises:
        BadFilesError: with every image that cannot be decoded, or has detections drawn on it.
    """

    def hash_or_fail(record: dict[str, Any]) -> str | UserError:
        path = os.path.abspath(record["file_name"])  # noqa: PTH100
        try:
            status = Path(path).stat()
            return _hash_pixels(path, tuple(pixel_range), status.st_size, status.st_ctime_ns)
        except OSError as error:
            return UserError(f"{path}: {error.strerror}")
        except UserError as error:
            return error

    outcomes = ahead(hash_or_fail, records, 8 * THREADS)
    hashes = list(tqdm(outcomes, "Checking images", len(records), leave=False, disable=None))
    if errors := [str(outcome) for outcome in hashes if isinstance(outcome, UserError)]:
        raise BadFilesError(errors)
    return list(map(str, hashes))


@lru_cache(maxsize=2**17)  # a study reads the same data for every run
def _hash_pixels(path: str, pixel_range: PixelRange, *file_version: int) -> str:
    if is_marked(Path(path)):
        raise UserError(f"{path}: has boxes drawn on it by `gnas predict`: use the original image")
    pixels = read_image(path, pixel_range)
    digest = hashlib.sha256(str(pixels.shape).encode())
    digest.update(pixels.data)
    return digest.hexdigest()[:16]
