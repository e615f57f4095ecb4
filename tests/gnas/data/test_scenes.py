from collections import Counter

import numpy as np
import pytest

from gnas.data.benchmark import CLASSES, FULL_IMAGES, find_lists
from gnas.data.scenes import write_scenes
from gnas.data.sprites import SPRITES, render
from gnas.data.voc import read_voc
from gnas.evaluation.ap import box_iou
from recipnorm.common.images import read_image


def read_all(root):
    return {name: read_voc(*place, CLASSES) for name, place in find_lists(root).items()}


@pytest.mark.parametrize("size", [(128, 192), (48, 48), (64, 200)])
def test_scenes_have_the_datasets_lists_and_balanced_objects_apart(tmp_path, size):
    write_scenes(tmp_path, train=20, test=2, size=size)
    lists = read_all(tmp_path)
    assert list(lists) == list(FULL_IMAGES)
    assert [len(records) for records in lists.values()] == [20, 2, 2, 2, 2, 2]
    records = lists["daytime_clear_train"]
    counts = Counter(obj["category_id"] for record in records for obj in record["annotations"])
    assert len(counts) == 7 and max(counts.values()) - min(counts.values()) <= 1
    for record in records:
        assert (record["height"], record["width"]) == size
        boxes = np.array([obj["bbox"] for obj in record["annotations"]])
        assert np.triu(box_iou(boxes, boxes), 1).max() < 0.15


def test_paint_on_the_road_lies_inside_the_boxes_and_the_weather_shows(tmp_path):
    write_scenes(tmp_path, train=1, test=1)
    firsts = {name: records[0] for name, records in read_all(tmp_path).items()}
    images = {name: read_image(record["file_name"]) for name, record in firsts.items()}
    coloured = np.ptp(images["daytime_clear_train"], axis=2) > 90
    coloured[:56] = False  # sky and houses
    assert coloured.sum() > 200
    for obj in firsts["daytime_clear_train"]["annotations"]:
        x1, y1, x2, y2 = map(int, obj["bbox"])
        coloured[y1:y2, x1:x2] = False
    assert coloured.sum() < 5

    order = ["night_rainy", "night_sunny", "dusk_rainy", "daytime_clear", "daytime_foggy"]
    assert (np.diff([images[f"{domain}_train"].mean() for domain in order]) > 5).all()


@pytest.mark.parametrize("name", CLASSES)
def test_a_drawing_fills_its_box(name):
    ys, xs = (render(name, *SPRITES[name][1:], (200, 0, 0))[..., 3] > 0.2).nonzero()
    margins = (
        xs.min(),
        ys.min(),
        SPRITES[name].width - 1 - xs.max(),
        SPRITES[name].height - 1 - ys.max(),
    )
    assert max(margins) <= 1


def test_the_seed_alone_decides_the_files(tmp_path):
    def files(name, seed):
        write_scenes(tmp_path / name, train=1, test=1, seed=seed)
        return [path.read_bytes() for path in sorted((tmp_path / name).rglob("*.*"))]

    assert files("a", 0) == files("b", 0) != files("c", 1)
