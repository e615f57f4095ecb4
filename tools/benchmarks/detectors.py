"""What trained detectors cost at inference, side by side."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import cv2

from benchmarks.timing import race
from gnas.deploy.agreement import sample_images
from gnas.deploy.detector import Detector


def detector_times(paths: Sequence[str], device: str) -> Iterator[dict[str, Any]]:
    """From a made-up array of 1280×720 to its boxes, against the first model."""
    detectors = {path: Detector.load(path, device=device) for path in paths}
    image = cv2.resize(sample_images(detectors[paths[0]])[0], (1280, 720))
    times = race({path: partial(detector, image) for path, detector in detectors.items()}, 5)
    for path, seconds in times.items():
        yield {"model": path, "ms": 1000 * seconds, "against the first": seconds / times[paths[0]]}
