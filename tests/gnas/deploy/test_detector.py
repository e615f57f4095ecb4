import numpy as np
import pytest
import torch
from PIL import Image

from gnas import Detector, UserError
from gnas.config import restore_config
from gnas.model_file import ModelFile
from tests.voc_files import exif


def assert_same(found, expected):
    assert len(found) and found.labels == expected.labels
    np.testing.assert_allclose(found.boxes, expected.boxes, atol=1e-2)
    np.testing.assert_allclose(found.scores, expected.scores, atol=1e-5)


def test_it_finds_what_the_model_does_in_the_images_own_pixels(detector, model_path, pixels):
    file = ModelFile.load(model_path)
    opts = ["MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0, "MODEL.DEVICE", "cpu"]
    _, model = file.build(restore_config(file.config, "", opts))
    with torch.no_grad():
        expected = model([{"image": torch.tensor(pixels).permute(2, 0, 1)}])[0]["instances"]
    found = detector(pixels.repeat(3, axis=0).repeat(3, axis=1))
    assert found.labels == [file.class_names[index] for index in expected.pred_classes]
    np.testing.assert_allclose(found.boxes, 3 * expected.pred_boxes.tensor.numpy(), atol=1e-2)
    np.testing.assert_allclose(found.scores, expected.scores.numpy(), atol=1e-5)


def test_a_list_of_paths_and_arrays_of_any_size_gives_what_each_does_alone(
    detector, photos, pixels
):
    images = [*photos[:5], pixels[:100, :70], str(photos[5]), pixels[..., ::-1]]
    for image, found in zip(images, detector(images), strict=True):
        assert_same(found, detector(image))
    assert detector([]) == []


def test_grey_alpha_deep_and_turned_images_are_the_plain_one(detector, pixels, tmp_path):
    grey = pixels[..., 1]
    expected = detector(np.dstack([grey] * 3))
    for number, array in enumerate([grey, grey.astype(np.uint16) * 257, np.dstack([grey] * 4)]):
        Image.fromarray(array).save(path := tmp_path / f"{number}.png")
        assert_same(detector(array), expected)
        assert_same(detector(path), expected)
    Image.fromarray(np.rot90(grey)).save(path, exif=exif(6))
    assert_same(detector(path), expected)


def test_the_threshold_keeps_the_scores_above_it(detector, model_path, pixels):
    scores = detector(pixels).scores
    options = {"threshold": float(scores[4:6].mean()), "device": "cpu", "mixed_precision": False}
    assert Detector.load(model_path, **options)(pixels).scores.tolist() == scores[:5].tolist()
    assert Detector.load(model_path, threshold=1)(pixels).boxes.shape == (0, 4)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((9, 9, 3)), "not float64"),
        (np.zeros((3, 9, 9), np.uint8), r"not \(3, 9, 9\)"),
        (None, "not a NoneType"),
        ("absent.jpg", "absent.jpg: No such file"),
    ],
)
def test_what_is_not_an_image_is_refused(detector, image, cause):
    with pytest.raises(UserError, match=cause):
        detector([image])


@pytest.mark.parametrize("options", [{"threshold": 50}, {"batch_size": 0}, {"device": "cuda:99"}])
def test_a_bad_option_is_refused(model_path, options):
    with pytest.raises(UserError, match=str(*options.values())):
        Detector.load(model_path, **options)
