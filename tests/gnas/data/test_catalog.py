import shutil

import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.detection_utils import annotations_to_instances

from gnas.data.catalog import register_benchmark, register_voc, unlabelled_records
from recipnorm.common.errors import UserError
from tests.voc_files import write_voc, xml


@pytest.fixture(autouse=True)
def own_catalogs(monkeypatch):
    monkeypatch.setattr(DatasetCatalog, "data", {})
    monkeypatch.setattr(MetadataCatalog, "data", {})


def test_files_are_read_on_first_use_and_only_then(tmp_path):
    register_voc("mine", tmp_path / "voc", "train", ["bus", "car"])
    write_voc(tmp_path / "voc")
    [record] = DatasetCatalog.get("mine")
    shutil.rmtree(tmp_path / "voc")
    assert DatasetCatalog.get("mine") == [record]
    instances = annotations_to_instances(record["annotations"], (40, 60))
    assert instances.gt_boxes.tensor.tolist() == [[10, 5, 30, 25]]
    assert MetadataCatalog.get("mine").thing_classes[instances.gt_classes[0]] == "car"


def test_another_root_replaces_the_benchmark_but_not_the_users_datasets(tmp_path):
    for folder in ("one/night_rainy", "one/dusk_rainy", "two/night_rainy", "two/night_sunny"):
        write_voc(tmp_path / folder)
    register_voc("night_sunny_train", write_voc(tmp_path / "mine", {"own": xml()}), "train", ["x"])

    assert register_benchmark(tmp_path / "one") == ["dusk_rainy_train", "night_rainy_train"]
    [record] = DatasetCatalog.get("night_rainy_train")
    register_benchmark(tmp_path / "one")
    assert DatasetCatalog.get("night_rainy_train")[0] is record

    assert register_benchmark(tmp_path / "two") == ["night_sunny_train", "night_rainy_train"]
    assert "/two/" in DatasetCatalog.get("night_rainy_train")[0]["file_name"]
    assert MetadataCatalog.get("night_rainy_train").dirname == str(tmp_path / "two/night_rainy")
    assert "dusk_rainy_train" not in DatasetCatalog

    assert register_benchmark(tmp_path / "absent") == []
    assert DatasetCatalog.get("night_sunny_train")[0]["image_id"] == "own"


def test_unlabelled_records_come_from_a_list_any_dataset_or_a_folder(tmp_path):
    register_voc("list", write_voc(tmp_path, {"a": "not XML"}), "train", ["car"])
    DatasetCatalog.register("other", lambda: [{"image_id": 1, "annotations": []}])
    image = {"file_name": f"{tmp_path}/JPEGImages/a.jpg", "height": 40, "width": 60}
    assert unlabelled_records("list") == [{**image, "image_id": "a"}]
    assert unlabelled_records(tmp_path / "JPEGImages") == [{**image, "image_id": "a.jpg"}]
    assert unlabelled_records("other") == [{"image_id": 1}]
    with pytest.raises(UserError, match="nowhere is neither"):
        unlabelled_records("nowhere")
