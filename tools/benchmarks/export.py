"""An exported model in ONNX Runtime against PyTorch, on the CPU."""

from functools import partial
from pathlib import Path

import cv2

from benchmarks.timing import race
from gnas.deploy.agreement import ExportedDetector, sample_images
from gnas.deploy.detector import Detector
from gnas.deploy.export import to_onnx
from gnas.runtime import half_precision
from recipnorm.common.images import read_image


def export_speed(model_path: str | Path, image_path: str | Path | None = None) -> dict[str, float]:
    """Milliseconds from an array to its boxes, with as many threads in each runtime.

    Without an image, one of 1280×720 is made up.
    """
    exact = Detector.load(model_path, device="cpu", mixed_precision=False)
    mixed = Detector.load(model_path, device="cpu")
    made_up = cv2.resize(sample_images(exact)[0], (1280, 720))
    image = read_image(image_path) if image_path else made_up
    rivals = {
        "ONNX Runtime, float32": partial(ExportedDetector(to_onnx(exact)), image),
        "PyTorch, float32": partial(exact, image),
    }
    if half_precision(mixed.cfg):
        rivals["PyTorch, bfloat16"] = partial(mixed, image)
    # Several calls a turn, because a runtime's threads spin on into the next one's first call.
    return {name: 1000 * seconds for name, seconds in race(rivals, calls=5).items()}
