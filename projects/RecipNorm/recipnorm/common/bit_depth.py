"""Converting pixels of more than 8 bits to uint8."""

from collections.abc import Sequence

import numpy as np

from .errors import UserError

# The values that map to 0 and to 255. Empty: as each file declares.
PixelRange = Sequence[float]

_FULL_RANGE = (0, 2**16 - 1)
# Cameras store 10 to 14 bits in a 16-bit file, and thermal cameras use a narrow band of it.
_MAX_SENSOR_VALUE = 2**14 - 1
_MIN_FULL_RANGE_SPREAD = 2**14


def check_pixel_range(pixel_range: PixelRange, option: str) -> None:
    if pixel_range and not (
        len(pixel_range) == 2
        and all(type(value) in (int, float) for value in pixel_range)
        and -np.inf < pixel_range[0] < pixel_range[1] < np.inf
    ):
        raise UserError(f"{option} takes two numbers LOW < HIGH, not {list(pixel_range)}")


def convert_to_uint8(pixels: np.ndarray, pixel_range: PixelRange, source_name: str) -> np.ndarray:
    """Map `pixel_range` linearly to 0–255. uint8 pixels are returned unchanged.

    Args:
        pixel_range: may be empty for uint16 pixels that use their full range.
        source_name: the image's path or description, for the error message.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if not pixel_range and not _uses_full_range(pixels):
        raise UserError(
            f"{source_name}: has {pixels.dtype} values from {np.nanmin(pixels):g} to "
            f"{np.nanmax(pixels):g} and declares no bit depth: give the values of black and white "
            "with INPUT.PIXEL_RANGE '[LOW, HIGH]' or --pixel-range LOW HIGH (0 4095 for 12 bits)"
        )
    if tuple(pixel_range or _FULL_RANGE) == _FULL_RANGE and pixels.dtype.str[1:] == "u2":
        return (pixels >> 8).astype(np.uint8)
    low, high = pixel_range
    scaled = (np.nan_to_num(pixels.astype(np.float32)) - low) * (255 / (high - low))
    return scaled.clip(0, 255).round().astype(np.uint8)


def _uses_full_range(pixels: np.ndarray) -> bool:
    if pixels.dtype.str[1:] != "u2":
        return False
    sample = pixels[:: len(pixels) // 256 + 1]
    low, high = np.percentile(sample, [0.1, 99.9])  # without dead and hot pixels
    if high > _MAX_SENSOR_VALUE and (high - low >= _MIN_FULL_RANGE_SPREAD or high == low):
        return True
    return not (sample % 257).any() or not (sample % 256).any()  # converted from 8 bits
