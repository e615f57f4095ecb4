import pytest

from gnas import load_config
from gnas.data.benchmark import CLASSES
from gnas.engine.datasets import find_datasets
from recipnorm.common.errors import UserError
from tests.own_files import write_harbour
from tests.voc_files import obj, write_voc, xml


@pytest.fixture
def find(tmp_path, monkeypatch, data):
    monkeypatch.chdir(write_harbour(tmp_path))

    def find(model_classes=(), **keys):
        opts = [part for key, value in keys.items() for part in (f"DATASETS.{key}", value)]
        return find_datasets(load_config("gnas_mini.yaml", opts), not model_classes, model_classes)

    return find


def class_ids(records):
    return {obj["category_id"] for record in records for obj in record["annotations"]}


def test_the_benchmarks_lists_are_scored_only_with_its_classes(find, tmp_path):
    assert find(TRAIN="day").test == {}
    write_voc(tmp_path / "2024", {"a": xml(*(obj(name.title()) for name in CLASSES))})
    datasets = find(TRAIN="2024")
    assert (datasets.class_names, len(datasets.test)) == (list(CLASSES), 5)
    with pytest.raises(UserError, match=r"night_rainy.* is labelled with the class"):
        find(TRAIN="day", TEST="night_rainy_train")


def test_test_sets_are_numbered_as_the_model_is(find):
    assert class_ids(find(TRAIN="day", TEST="night").test["night"]) == {0, 2}
    assert class_ids(find(["Buoy", "Crane", "x", "Boat"], TEST="night").test["night"]) == {1, 3}


def test_several_training_sets_pool_their_classes(find):
    datasets = find(TRAIN="[night, day]")
    assert (datasets.class_names, len(datasets.train)) == (["crane", "boat", "buoy"], 6)


def test_a_class_that_the_model_lacks_is_refused_until_the_classes_are_chosen(find):
    with pytest.raises(UserError, match=r"day/0\.jpg is labelled with the class 'buoy'"):
        find(TRAIN="night", TEST="day")
    [first, *_] = find(TRAIN="night", TEST="day", CLASSES="[boat, crane]").test["day"]
    assert len(first["annotations"]) == 2


def test_unlabelled_images_come_from_any_path(find):
    images = find(TRAIN="day", UNLABELLED="[fog, night/_annotations.coco.json]").unlabelled
    assert len(images) == 4 and not any("annotations" in record for record in images)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"TRAIN": "dya"}, "DATASETS.TRAIN: no dataset dya"),
        ({"TRAIN": "fog"}, "fog: holds neither"),
        ({"TRAIN": "."}, "several datasets"),
        ({"TRAIN": "day", "CLASSES": "[bout]"}, "CLASSES has 'bout'"),
        ({"TRAIN": "day", "SOURCE_TEST": "a,b"}, r"SOURCE_TEST: no dataset a,b.*'\[a, b\]'"),
        ({"model_classes": ["boat"]}, "nothing to score"),
    ],
)
def test_a_mistake_is_named(find, keys, cause):
    with pytest.raises(UserError, match=cause):
        find(**keys)
