import os

import pytest

from gnas.data.benchmark import find_domains, find_lists
from recipnorm.common.errors import UserError
from tests.voc_files import write, write_voc


@pytest.mark.parametrize(
    ("folder", "domain"),
    [
        ("Daytime_Sunny/daytime_clear/VOC2007", "daytime_clear"),
        ("DWD/Daytime_Sunny", "daytime_clear"),
        ("a/b/c/Daytime-Foggy/daytime_foggy/VOC2007", "daytime_foggy"),
        ("Dusk-rainy (1)/VOCdevkit/VOC2007", "dusk_rainy"),
        ("Night-Sunny-20240101T0900Z-001/Night-Sunny", "night_sunny"),
        ("diverseWeather/night_clear/VOC2007", "night_sunny"),
        ("dayclear_experiments/NIGHT RAINY", "night_rainy"),
    ],
)
def test_a_domain_is_found_from_above_and_from_its_own_folder(tmp_path, folder, domain):
    voc = write_voc(tmp_path / folder)
    assert find_domains(tmp_path) == {domain: voc}
    if "VOCdevkit" not in folder:
        assert find_domains(voc) == {domain: voc}


def test_every_list_is_a_dataset_and_other_folders_are_not(tmp_path):
    voc = write_voc(tmp_path / "Daytime_Sunny")
    write_voc(voc, split="Test")
    write(voc / "ImageSets/Main/._train.txt", b"\0")
    write_voc(tmp_path / "__MACOSX/Daytime_Sunny")
    write_voc(tmp_path / "VOC2007")
    assert find_lists(tmp_path) == {
        "daytime_clear_train": (voc, "train"),
        "daytime_clear_test": (voc, "Test"),
    }
    assert find_lists(tmp_path / "absent") == {}


def test_two_copies_of_a_domain_are_ambiguous(tmp_path):
    write_voc(tmp_path / "old/night_rainy")
    write_voc(tmp_path / "new/Night-Rainy")
    with pytest.raises(UserError, match=r"new/Night-Rainy and .*old/night_rainy are both"):
        find_domains(tmp_path)


def test_links_are_followed_without_looping_or_counting_twice(tmp_path):
    write_voc(tmp_path / "disk/download")
    write_voc(tmp_path / "root/pascal")
    (tmp_path / "root/night_rainy").symlink_to(tmp_path / "disk/download")
    (tmp_path / "root/z-NightRainy").symlink_to(tmp_path / "disk/download")
    (tmp_path / "disk/download/everything").symlink_to(tmp_path)
    (tmp_path / "root/itself").symlink_to("itself")
    assert find_domains(tmp_path / "root") == {"night_rainy": tmp_path / "root/night_rainy"}


def test_image_folders_are_not_searched(tmp_path, monkeypatch):
    write_voc(tmp_path / "night_rainy")
    (tmp_path / "coco/train/deeper").mkdir(parents=True)
    for index in range(60):
        write(tmp_path / f"coco/train/{index}.jpg", b"")
    opened, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: opened.append(path.name) or scandir(path))
    assert list(find_domains(tmp_path)) == ["night_rainy"]
    assert "coco" in opened and not {"JPEGImages", "Annotations", "deeper"} & set(opened)


@pytest.mark.parametrize("name", ["daytime_clear_2025_fog", "DayClearWithRain", "night_rain_snow"])
def test_find_domains_ignores_directory_with_another_condition(tmp_path, name):
    (tmp_path / name / "Annotations").mkdir(parents=True)
    assert find_domains(tmp_path) == {}
