import numpy as np
import pytest
from PIL import Image

from gnas import Detector


@pytest.fixture(scope="session")
def model_path(finished_run):
    return finished_run / "model_final.pth"


@pytest.fixture(scope="session")
def detector(model_path):
    """After three steps no score is high, so there is no threshold."""
    return Detector.load(model_path, threshold=0, device="cpu", mixed_precision=False)


@pytest.fixture(scope="session")
def photos(scenes):
    return sorted(scenes.glob("daytime_clear/*/JPEGImages/*.jpg"))


@pytest.fixture(scope="session")
def pixels(photos):
    return np.asarray(Image.open(photos[0]))
