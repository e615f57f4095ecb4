import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gnas.cli import main
from gnas.data.box_conventions import parse_box_conventions
from gnas.data.own import read_labelled
from recipnorm.common.errors import UserError
from tests.voc_files import exif, obj, size, write, xml

WIDTH, HEIGHT = 160, 90
ENCODINGS = {
    "xyxy": lambda x1, y1, x2, y2: [x1, y1, x2, y2],
    "cxcywh": lambda x1, y1, x2, y2: [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1],
    "0.5": lambda x1, y1, x2, y2: [2 * x1, 2 * y1, 2 * (x2 - x1), 2 * (y2 - y1)],
    "2": lambda x1, y1, x2, y2: [x1 / 2, y1 / 2, (x2 - x1) / 2, (y2 - y1) / 2],
    "fractions": lambda x1, y1, x2, y2: [x1 / 160, y1 / 90, (x2 - x1) / 160, (y2 - y1) / 90],
}


def write_image(directory, orientation=1):
    Image.new("RGB", (WIDTH, HEIGHT)).save(write(directory / "a.jpg", b""), exif=exif(orientation))


def write_coco(directory, boxes, orientation=1, info=None, **fields):
    write_image(directory, orientation)
    data = {
        "info": info,
        "images": [{"id": 0, "file_name": "a.jpg", "width": WIDTH, "height": HEIGHT}],
        "categories": [{"id": 0, "name": "car"}],
        "annotations": [{"image_id": 0, "category_id": 0, "bbox": b, **fields} for b in boxes],
    }
    return write(directory / "c.json", json.dumps(data))


def read_boxes(path, *conventions):
    [record] = read_labelled(path, parse_box_conventions(conventions)).records
    return [annotation["bbox"] for annotation in record["annotations"]]


def generate_boxes(seed):
    rng = np.random.default_rng(seed)
    starts = rng.integers(0, (WIDTH - 30, HEIGHT - 20), (200, 2))
    ends = np.minimum(starts + rng.integers(12, 45, (200, 2)), (WIDTH, HEIGHT))
    return np.hstack([starts, ends]).tolist()


@pytest.mark.parametrize("convention", ENCODINGS)
@settings(max_examples=10)
@given(seed=st.integers(0, 2**16))
def test_other_convention_is_rejected_until_named(tmp_path_factory, convention, seed):
    expected = generate_boxes(seed)
    path = write_coco(tmp_path_factory.mktemp("c"), [ENCODINGS[convention](*b) for b in expected])
    with pytest.raises(UserError, match=r"c\.json: .*DATASETS\.BOX_CONVENTIONS"):
        read_boxes(path)
    np.testing.assert_allclose(read_boxes(path, convention), expected, atol=1e-6)


@settings(max_examples=20)
@given(seed=st.integers(0, 2**16))
def test_truncated_objects_are_clipped_not_rejected(tmp_path_factory, seed):
    centres = np.random.default_rng(seed).uniform(0, (WIDTH, HEIGHT), (100, 2))
    boxes = [[x - 15, y - 10, 30, 20] for x, y in centres.tolist()]
    expected = np.hstack([centres - (15, 10), np.add(centres, (15, 10))]).clip(
        0, (WIDTH, HEIGHT) * 2
    )
    np.testing.assert_allclose(
        read_boxes(write_coco(tmp_path_factory.mktemp("c"), boxes)), expected
    )


def test_bbox_mode_selects_box_format(tmp_path):
    box = [100, 50, 150, 80]
    assert read_boxes(write_coco(tmp_path, [box], bbox_mode=0)) == [box]
    with pytest.raises(UserError, match="bbox_mode is 4"):
        read_boxes(write_coco(tmp_path, [box], bbox_mode=4))


@pytest.mark.parametrize(
    ("declared", "box", "convention", "expected"),
    [
        (size(160, 90), (0.1, 0.2, 1.002, 0.6), "fractions", [16, 18, 160, 54]),
        ("", (101, 61, 300, 170), "0.5", [50, 30, 150, 85]),
        (size(160, 90), (101, 61, 300, 170), "pixels", [100, 60, 160, 90]),
        (size(320, 180), (21, 21, 60, 60), "declared-size", [10, 10, 30, 30]),
    ],
)
def test_voc_scale_is_rejected_until_named(tmp_path, declared, box, convention, expected):
    write_image(tmp_path)
    write(tmp_path / "a.xml", xml(declared, obj(box=box)))
    assert main(["check", str(tmp_path)]) == 1
    assert main(["check", str(tmp_path), "--box-conventions", convention]) == 0
    np.testing.assert_allclose(read_boxes(tmp_path, convention), [expected])


@pytest.mark.parametrize("orientation", [3, 6, 8])
def test_label_studio_boxes_are_upright(tmp_path, orientation):
    path = write_coco(tmp_path, [[6, 20, 16, 24]], orientation, {"contributor": "Label Studio"})
    assert read_boxes(path) == [[6, 20, 22, 44]]
    owner = "<owner><name>Label Studio</name></owner>"
    write(tmp_path / "a.xml", xml(owner, size(WIDTH, HEIGHT), obj(box=(7, 21, 22, 44))))
    assert read_boxes(tmp_path) == [[6, 20, 22, 44]]


@pytest.mark.parametrize(
    ("orientation", "box", "convention", "expected"),
    [
        (3, (11, 11, 50, 50), "stored", [110, 40, 150, 80]),
        (3, (11, 11, 50, 50), "upright", [10, 10, 50, 50]),
        (6, (11, 61, 50, 150), "upright", [10, 60, 50, 150]),
    ],
)
def test_ambiguous_orientation_is_rejected_until_named(
    tmp_path, orientation, box, convention, expected
):
    write_image(tmp_path, orientation)
    write(tmp_path / "a.xml", xml(size(WIDTH, HEIGHT), obj(box=box)))
    with pytest.raises(UserError, match="upright or stored"):
        read_boxes(tmp_path)
    assert read_boxes(tmp_path, convention) == [expected]


def test_check_counts_boxes_without_area(tmp_path, capsys):
    assert main(["check", str(write_coco(tmp_path, [[5, 5, 20, 20], [9, 9, 0, 4]]))]) == 0
    assert "1 box(es) cover no pixel" in capsys.readouterr().out


@pytest.mark.parametrize("names", [["xyx"], ["-1"], ["xyxy", "xywh"], ["0.5", "fractions"]])
def test_parse_box_conventions_rejects_unknown_and_conflicting_names(names):
    with pytest.raises(UserError, match="box convention"):
        parse_box_conventions(names)


@pytest.mark.parametrize("outlier", [[0, 0, 0, 0], [20, 10, 20, 50], [10, 10, 166, 80]])
def test_xyxy_is_rejected_despite_one_bad_box(tmp_path, outlier):
    with pytest.raises(UserError, match="fit as xyxy"):
        read_boxes(write_coco(tmp_path, [[20, 10, 150, 85]] * 7 + [outlier]))
