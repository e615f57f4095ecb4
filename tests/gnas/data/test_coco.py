import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gnas.data import coco
from gnas.data.coco import read_coco
from recipnorm.common.errors import UserError
from tests.voc_files import SIZE, exif, write

CLEAN = {
    "images": [
        {"id": 1, "file_name": "a.jpg", "width": 60, "height": 40},
        {"id": 2, "file_name": "b.jpg", "width": 60, "height": 40},
    ],
    "categories": [{"id": 3, "name": "boat"}, {"id": 7, "name": "bouée"}],
    "annotations": [
        {"id": 1, "image_id": 1, "category_id": 7, "bbox": [10, 5, 20, 15]},
        {"id": 2, "image_id": 1, "category_id": 3, "bbox": [0, 0, 60, 40], "iscrowd": 1},
    ],
}
MEANING = ["boat", "bouée"], [[(1, [10, 5, 30, 20], False), (0, [0, 0, 60, 40], True)], []]
TEXT = json.dumps(CLEAN, indent=1, ensure_ascii=False)


def write_images(folder):
    for name in ("a.jpg", "b.jpg"):
        Image.new("RGB", SIZE).save(write(folder / name, b""))


def meaning(path):
    names, records = read_coco(path)
    objects = [record["annotations"] for record in records]
    return names, [[(o["category_id"], o["bbox"], o["difficult"]) for o in os] for os in objects]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    write_images(folder := tmp_path_factory.mktemp("coco"))
    return lambda content: meaning(write(folder / "set.json", content))


def changed(table, row, **fields):
    data = copy.deepcopy(CLEAN)
    data[table][row:] = data[table][row:] or [{}]
    data[table][row].update(fields)
    return json.dumps(data)


PLAIN = {
    "clean": TEXT,
    "notepad": "\ufeff" + TEXT.replace("\n", "\r\n"),
    "powershell": TEXT.encode("utf-16"),
    "ids as text": changed("annotations", 0, image_id="1", category_id=7.0),
    "a repeated annotation id": changed("annotations", 1, id=1),
    "numbers as text": changed("annotations", 0, bbox=["10", "5.0", 20, 15]),
    "a box drawn backwards": changed("annotations", 0, bbox=[30, 20, -20, -15]),
    "a box over the edge": changed("annotations", 1, bbox=[-5, -1, 70, 50], iscrowd=True),
    "a click": changed("annotations", 2, image_id=2, category_id=3, bbox=[4, 4, 0, 0]),
    "cvat": changed("annotations", 0, attributes={"occluded": False, "rotation": 0.0}),
    "no size": changed("images", 0, width=0, height=None),
    "spaces around a name": changed("images", 0, file_name=" a.jpg "),
    "other case": changed("images", 0, file_name=".\\A.JPG"),
    "another machine": TEXT.replace('"file_name": "', '"file_name": "C:\\\\Users\\\\me\\\\'),
    "one path from another machine": changed("images", 0, file_name="/home/me/a.jpg"),
    "a class in two spellings": changed("categories", 2, id=9, name="Boat "),
    "roboflow": changed("categories", 2, id=0, name="all", supercategory="none").replace(
        '"boat"', '"boat", "supercategory": "all"'
    ),
}
REFUSED = {
    "cut short": (TEXT[:-9], "not valid JSON"),
    "ansi": (TEXT.encode("cp1252"), "not valid JSON in UTF-8"),
    "results": ("[]", 'no list of "images"'),
    "too deep": ("[" * 200_000, "nested too deeply"),
    "no name": (changed("categories", 0, name=" "), r'categories\[0\] has no "name"'),
    "repeated image id": (changed("images", 1, id=1), "several images have the id 1"),
    "repeated class id": (changed("categories", 1, id=3), "several categories have the id 3"),
    "unknown image": (changed("annotations", 0, image_id=5), "id 5, not in its images"),
    "unknown class": (changed("annotations", 0, category_id=0), "id 0, not in its categories"),
    "missing image": (changed("images", 1, file_name="c.jpg"), "'c.jpg': no such image"),
    "image twice": (changed("images", 1, file_name="a.jpg"), "listed twice"),
    "no box": (changed("annotations", 0, bbox=[]), "'a.jpg': the bbox of a bouée is not four"),
    "fractions": (changed("annotations", 0, bbox=[0.1, 0.1, 0.5, 0.5]), "fractions"),
    "resized": (changed("images", 0, width=120, height=80), "120x80 but the image is 60x40"),
}


@pytest.mark.parametrize("case", PLAIN)
def test_a_file_of_plain_meaning_reads_like_the_clean_one(read, case):
    assert read(PLAIN[case]) == MEANING


@pytest.mark.parametrize("case", REFUSED)
def test_a_broken_or_ambiguous_file_is_named_with_its_cause(read, case):
    content, cause = REFUSED[case]
    with pytest.raises(UserError, match=rf"set\.json: .*{cause}"):
        read(content)


def test_a_file_over_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(coco, "MAX_BYTES", 100)
    with pytest.raises(UserError, match="larger than the limit"):
        read(TEXT)


def test_a_rotated_box_becomes_the_box_around_it(read):
    content = changed("annotations", 0, bbox=[10, 15, 20, 10], attributes={"rotation": 90})
    assert read(content)[1][0][0][1] == pytest.approx([15, 10, 25, 30])


def test_boxes_drawn_before_an_exif_turn_are_turned(tmp_path):
    write_images(tmp_path)
    Image.new("RGB", SIZE).save(tmp_path / "a.jpg", exif=exif(6))
    assert meaning(write(tmp_path / "set.json", TEXT))[1][0][0][1] == [20, 10, 35, 30]


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("annotations/instances_default.json", "images/default"),
        ("annotations/instances_default.json", "images"),
        ("annotations/instances_val2017.json", "val2017"),
        ("labels.json", "data"),
        ("val.json", "Images"),
    ],
)
def test_images_are_found_where_tools_put_them(tmp_path, file, images):
    write_images(tmp_path / images)
    assert meaning(write(tmp_path / file, TEXT)) == MEANING


def test_two_folders_that_both_fit_are_refused(tmp_path):
    write_images(tmp_path / "images")
    write_images(tmp_path / "data")
    with pytest.raises(UserError, match=r"both .*images and .*data"):
        read_coco(write(tmp_path / "set.json", TEXT))


@settings(max_examples=150)
@given(
    table=st.sampled_from(list(CLEAN)),
    key=st.sampled_from(["id", "image_id", "file_name", "name", "width", "bbox", "attributes"]),
    value=st.recursive(
        st.none() | st.integers() | st.floats() | st.text(max_size=3),
        lambda values: st.lists(values, min_size=4, max_size=4),
        max_leaves=4,
    ),
)
def test_any_value_gives_boxes_inside_the_image_or_one_line(read, table, key, value):
    try:
        _, images = read(changed(table, 0, **{key: value}))
    except UserError as error:
        assert "set.json" in str(error) and "\n" not in str(error)
    else:
        boxes = [box for objects in images for _, box, _ in objects]
        assert all(0 <= x1 < x2 <= 60 and 0 <= y1 < y2 <= 40 for x1, y1, x2, y2 in boxes)
