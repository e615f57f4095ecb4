"""The mark in each file that `gnas predict` draws, by which a later run passes over it."""

import os
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

_MARK = b"Drawn by gnas predict"
_REACH = 128  # bytes from either end of a file, within which the mark lies


def write_marked_picture(pixels: np.ndarray, file: BinaryIO, suffix: str) -> None:
    """RGB pixels as a PNG or a JPEG, with the mark as its comment."""
    image = Image.fromarray(pixels)
    if suffix.lower() == ".png":
        text = PngImagePlugin.PngInfo()
        text.add_text("Comment", _MARK)
        image.save(file, "PNG", pnginfo=text, compress_level=1)
    else:
        image.save(file, "JPEG", comment=_MARK, quality=95)


def write_video_tag(file: BinaryIO) -> None:
    """End an MP4 file with a `free` box, which players skip."""
    file.seek(0, os.SEEK_END)
    file.write((8 + len(_MARK)).to_bytes(4) + b"free" + _MARK)


def is_marked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(_REACH)
            file.seek(-_REACH, os.SEEK_END)
            return _MARK in start + file.read()
    except OSError:  # whoever reads it will name the cause
        return False
