"""From pixels to the detector's input."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import torch


def resize(image: np.ndarray, short_side: int, max_side: int) -> np.ndarray:
    """Detectron2's rule: this short side, unless the long one would pass its limit. 0 keeps it."""
    return rescale(image, get_resize_scale(image.shape[:2], short_side, max_side))


def get_resize_scale(size: Sequence[int], short_side: int, max_side: int) -> float:
    return min(short_side / min(size), max_side / max(size)) if short_side else 1.0


def rescale(image: np.ndarray, scale: float) -> np.ndarray:
    height, width = (max(1, int(side * scale + 0.5)) for side in image.shape[:2])
    if (height, width) == image.shape[:2]:
        return image
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_LINEAR
    return cv2.resize(image, (width, height), interpolation=method)


def to_tensor(image: np.ndarray, channel_order: str) -> torch.Tensor:
    """[H, W, 3] RGB → [3, H, W] in the order "RGB" or "BGR"."""
    if channel_order == "BGR":
        image = image[..., ::-1]
    return torch.from_numpy(np.ascontiguousarray(image.transpose(2, 0, 1)))


def inference_input(image: np.ndarray, input_cfg: Any) -> dict[str, Any]:
    """What a detector with this ``cfg.INPUT`` takes for an RGB image."""
    resized = resize(image, input_cfg.MIN_SIZE_TEST, input_cfg.MAX_SIZE_TEST)
    height, width = image.shape[:2]
    return {"image": to_tensor(resized, input_cfg.FORMAT), "height": height, "width": width}
