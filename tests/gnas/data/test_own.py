import json
import subprocess
import sys

import pytest

from gnas.cli import main
from gnas.data.own import read_labelled, read_unlabelled, short_names
from recipnorm.common.errors import UserError
from tests.own_files import write_harbour, write_labelimg, write_roboflow
from tests.voc_files import obj, write, write_voc, xml


def labels(path):
    names, records = read_labelled(path)
    return [[(names[o["category_id"]], o["bbox"]) for o in r["annotations"]] for r in records]


def test_voc_and_coco_give_the_same_boxes_for_the_same_images(tmp_path):
    names = ["crane", "boat", "buoy"]
    write_labelimg(tmp_path / "voc", 3, names)
    write_roboflow(tmp_path / "coco", 3, names)
    write(tmp_path / "voc/copy.json", '{"images": [{"file_name": "0.jpg"}]}')
    assert labels(tmp_path / "voc") == labels(tmp_path / "coco")
    assert read_labelled(tmp_path / "voc").class_names == ["boat", "buoy", "crane"]
    assert read_labelled(tmp_path / "coco").class_names == names


def test_spellings_of_a_class_are_one_class(tmp_path):
    write_voc(tmp_path, {"a": xml(obj("Fishing  boat"), obj(" fishing boat"), obj("Anchor"))})
    assert [name for name, _ in labels(tmp_path)[0]] == ["Fishing boat", "Fishing boat", "Anchor"]


def test_a_folder_stands_for_its_one_list_and_never_for_several(tmp_path):
    write_voc(tmp_path, {"a": xml(obj()), "b": xml(), "c": xml()}, listing="a\nb")
    train = tmp_path / "ImageSets/Main/train.txt"
    write(train.with_name("car_train.txt"), "a  1\nb -1")
    assert len(labels(tmp_path)) == 2
    other = write(train.with_name("night_train.txt"), "c")
    assert labels(other) == [[]]
    with pytest.raises(UserError, match=r"several datasets: .*night_train\.txt, .*/train\.txt"):
        labels(tmp_path)
    for path in train.parent.iterdir():
        path.unlink()
    assert len(labels(tmp_path)) == 3


def test_cvats_lists_by_class_are_no_datasets(tmp_path):
    write_voc(tmp_path, {"frame one": xml(obj()), "frame two": xml()}, split="default")
    write(tmp_path / "ImageSets/Main/background_default.txt", "")
    write(tmp_path / "ImageSets/Main/car_default.txt", "frame one  1\nframe two -1\n")
    assert len(labels(tmp_path)) == 2


def test_cvats_own_format_is_named_with_the_way_out(tmp_path):
    (write_voc(tmp_path / "voc") / "JPEGImages").rename(tmp_path / "images")
    write(tmp_path / "annotations.xml", "<annotations><version>1.1</version></annotations>")
    with pytest.raises(UserError, match=r"annotations\.xml: .*export as PASCAL VOC or COCO"):
        labels(tmp_path)


@pytest.mark.parametrize("saved_in", ["annotations", "Labels", "xml"])
def test_labelimg_may_save_in_a_folder_beside_the_images(tmp_path, saved_in):
    expected = labels(write_labelimg(tmp_path / "images", 2))
    (tmp_path / saved_in).mkdir()
    for path in list(tmp_path.glob("images/*.xml")):
        path.rename(tmp_path / saved_in / path.name)
    assert labels(tmp_path) == expected


@pytest.mark.parametrize("write_dataset", [write_labelimg, write_roboflow])
def test_the_litter_of_macos_and_windows_changes_nothing(tmp_path, write_dataset):
    write_dataset(tmp_path / "day", 2, ["boat"])
    expected = labels(tmp_path)
    for path in list(tmp_path.glob("day/*")):
        for name in (f"day/._{path.name}", f"__MACOSX/day/._{path.name}"):
            write(tmp_path / name, b"\0\5\26\7")
        write(tmp_path / f"day/{path.name}:Zone.Identifier", "[ZoneTransfer]")
        write(tmp_path / f"$RECYCLE.BIN/{path.name}", path.read_bytes())
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "Icon\r"):
        write(tmp_path / "day" / name, "")
    assert labels(tmp_path) == expected
    assert len(read_unlabelled(tmp_path)) == 2


def test_an_image_without_a_file_is_refused_until_a_list_leaves_it_out(tmp_path):
    (write_labelimg(tmp_path, 2) / "1.xml").unlink()
    with pytest.raises(UserError, match=r"1\.xml: missing: .* \.txt list"):
        labels(tmp_path)
    assert len(labels(write(tmp_path / "labelled.txt", "0.xml\n"))) == 1
    assert len(read_unlabelled(tmp_path)) == 2
    assert len(read_unlabelled(tmp_path / "labelled.txt")) == 1


def test_labels_without_their_image_are_refused(tmp_path):
    (write_labelimg(tmp_path, 2) / "1.jpg").unlink()
    with pytest.raises(UserError, match=r"1\.xml: no image"):
        labels(tmp_path)


def test_datasets_are_called_by_what_tells_them_apart(tmp_path):
    names = {
        "fog/_annotations.coco.json": "fog",
        "rain/annotations/instances_default.json": "rain",
        "dusk.json": "dusk",
        "day/VOC2007/ImageSets/Main/test.txt": "day_test",
        "night/ImageSets/Main/test.txt": "night_test",
    }
    assert short_names([write(tmp_path / path, "") for path in names]) == list(names.values())


def test_check_counts_each_dataset_without_torch(tmp_path):
    write(write_harbour(tmp_path) / "settings.json", '{"theme": "dark"}')
    code = "import sys, gnas.cli; sys.exit(gnas.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    command = [sys.executable, "-c", code, "check", ".", "--json"]
    assert json.loads(subprocess.check_output(command, cwd=tmp_path)) == {
        "day": {"images": 4, "boxes": {"boat": 4, "buoy": 4, "crane": 4}},
        "day_val": {"images": 2, "boxes": {"boat": 2, "buoy": 2, "crane": 2}},
        "night/_annotations.coco.json": {"images": 2, "boxes": {"crane": 2, "boat": 2}},
    }


def test_check_names_the_bad_files_of_every_dataset(tmp_path, capsys):
    write(write_harbour(tmp_path) / "day/0.xml", "<")
    (path := tmp_path / "night/_annotations.coco.json").write_text(path.read_text()[:-5])
    assert main(["check", str(tmp_path)]) == 1
    out, err = capsys.readouterr()
    assert "day_val" in out and "0.xml: not well-formed" in err and "json: not valid JSON" in err


def test_check_takes_a_folder_with_a_benchmark_name_as_ones_own_when_told(tmp_path, capsys):
    write_voc(tmp_path / "night_rain", {"a": xml(obj("boat"))})
    assert main(["check", str(tmp_path)]) == 1
    assert "add --own" in capsys.readouterr().out
    assert main(["check", str(tmp_path), "--own"]) == 0


def test_split_lists_beside_images_must_be_named(tmp_path):
    write_labelimg(tmp_path, 6)
    write(tmp_path / "classes.txt", "boat\nbuoy\ncrane\n")
    write(tmp_path / "0.txt", "0 0.5 0.5 0.1 0.1\n")
    assert len(labels(tmp_path)) == 6
    write(tmp_path / "test.txt", "4\n5\n")
    with pytest.raises(UserError, match=r"has the split .*test\.txt"):
        read_labelled(tmp_path, for_training=True)
    write(tmp_path / "day.txt", "0.jpg\n1.jpg\n2.jpg\n3.jpg\n")
    with pytest.raises(UserError, match=r"several datasets: .*day\.txt, .*test\.txt"):
        labels(tmp_path)
    assert [len(labels(tmp_path / name)) for name in ("day.txt", "test.txt")] == [4, 2]


@pytest.mark.parametrize(
    ("images", "annotations"),
    [
        ("JPEGImages/{}", "Annotations/{}"),
        ("images/{}", "labels/{}"),
        ("{}", "{}"),
        ("{}/images", "{}/xml"),
    ],
)
def test_split_subdirectories_must_be_named(tmp_path, images, annotations):
    for split, count in ("train", 3), ("val2024", 2):
        for path in list(write_labelimg(tmp_path / images.format(split), count).glob("*.xml")):
            content = path.read_bytes()
            path.unlink()
            write(tmp_path / annotations.format(split) / path.name, content)
    with pytest.raises(UserError, match=r"several datasets: .*train, .*val2024"):
        labels(tmp_path)
    for template in (images, annotations):
        prefix = template.partition("{}")[0]
        assert [len(labels(tmp_path / prefix / split)) for split in ("train", "val2024")] == [3, 2]


def test_labels_beside_a_split_subdirectory_are_rejected(tmp_path):
    write_labelimg(write_labelimg(tmp_path, 2) / "test", 1)
    with pytest.raises(UserError, match="outside any split"):
        labels(tmp_path)


def test_check_skips_coco_files_of_other_tasks(tmp_path, capsys):
    path = write_roboflow(tmp_path, 1, ["boat"]).rename(tmp_path / "instances_val.json")
    write(tmp_path / "person_keypoints_val.json", path.read_bytes())
    write(tmp_path / "captions_val.json", '{"images": [{"id": 0, "file_name": "0.jpg"}]}')
    assert main(["check", str(tmp_path), "--json"]) == 0
    out, err = capsys.readouterr()
    assert list(json.loads(out)) == [str(path)] and err.count("skipped") == 2


@pytest.mark.parametrize("directory", ["splits", "ImageSets", "ImageSets/Main"])
def test_split_lists_in_subdirectory_must_be_named(tmp_path, directory):
    write(write_labelimg(tmp_path, 4) / directory / "test.txt", "3\n")
    with pytest.raises(UserError, match="has the split"):
        read_labelled(tmp_path, for_training=True)
    path = write(tmp_path / directory / "train.txt", "0\n1\n2\n")
    with pytest.raises(UserError, match="several datasets"):
        labels(tmp_path)
    assert len(labels(path)) == 3


def test_names_that_resemble_splits_are_accepted(tmp_path):
    write_labelimg(write_labelimg(tmp_path, 2) / "crash_test", 1)
    write(tmp_path / "dev.txt", "notes for developers\n")
    assert len(labels(tmp_path)) == 3
