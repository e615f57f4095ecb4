"""Domains whose splits, labels or images would give a wrong accuracy."""

import shutil

import pytest
from PIL import Image

from recipnorm.common.errors import UserError
from tests.recipnorm.adaptation.domain_files import COLOURS, train, write_domain
from tests.recipnorm.adaptation.test_data import (
    CLASSES,
    assert_labelled_by_folder,
    task_of,
    write_list,
)


@pytest.fixture
def root(tmp_path):
    write_domain(tmp_path / "day")
    write_domain(tmp_path / "night", 0.4)
    return tmp_path


def test_directory_of_splits_is_rejected(root):
    for name, light in ("train", 0.9), ("val", 0.8):
        write_domain(root / "splits" / name, light)
    with pytest.raises(UserError, match=r"name one of .*splits/train, .*splits/val"):
        task_of(root / "splits", root / "night")
    assert task_of(root / "splits/train", root / "night").classes == CLASSES


def test_class_named_train_is_not_a_split(root):
    for name in ("day", "night"):
        (root / name / "mug").rename(root / name / "train")
    assert "train" in task_of(root / "day", root / "night").classes


def test_corrected_label_keeps_matching_by_name(root):
    source, target = write_list(root, "day"), write_list(root, "night", order=CLASSES[::-1])
    source.write_text(source.read_text().replace("mug/0.png 2", "mug/0.png 0"))
    task = task_of(source, target)
    labels = dict(zip(task.source.paths, task.source.labels, strict=True))
    assert task.classes[labels[root / "day/mug/0.png"]] == "bike"
    assert [task.classes[k] for k in task.target.labels] == [
        p.parent.name for p in task.target.paths
    ]


def test_contradictory_numbering_is_rejected_without_names(root):
    source, target = write_list(root, "day"), write_list(root, "night", order=CLASSES[::-1])
    source.write_text(source.read_text().replace("png 1", "png 0"))  # two directories, one class
    with pytest.raises(UserError, match="number both lists alike"):
        task_of(source, target)


def test_list_finds_directory_with_other_spelling(root):
    write_domain(root / "Real World", 0.7, colours=COLOURS)
    path = write_list(root, "Real World", "/home/author/{path} {label}\n")
    path.write_text(path.read_text().replace("Real World", "real_world"))
    assert_labelled_by_folder(task_of(root / "day", path))


@pytest.mark.parametrize("method", ["symlink_to", "hardlink_to", "copy"])
def test_source_image_in_target_is_rejected(root, method):
    source, target = root / "day/mug/0.png", root / "night/mug/other.png"
    shutil.copy(source, target) if method == "copy" else getattr(target, method)(source)
    with pytest.raises(UserError, match="in both the source and the target"):
        task_of(root / "day", root / "night")
    assert train(root, root / "run", "--allow-duplicates") == (0 if method == "copy" else 1)


def test_resume_rejects_changed_pixels_of_equal_file_size(root, capsys):
    path = root / "day/mug/extra.bmp"
    Image.new("RGB", (24, 20), "blue").save(path)
    assert train(root, root / "run") == 0
    Image.new("RGB", (24, 20), "red").save(path)
    assert train(root, root / "run", "--resume") == 1
    assert "--source has other images" in capsys.readouterr().err


@pytest.mark.parametrize(
    "names",
    [("train_split", "test_split"), ("trainA", "testA"), ("train", "extra"), ("art", "real")],
)
def test_directories_with_the_same_class_directories_are_rejected(root, names):
    for name, light in zip(names, (0.9, 0.8), strict=True):
        write_domain(root / "all" / name, light)
    with pytest.raises(UserError, match="several splits or domains"):
        task_of(root / "all", root / "night")


def test_splits_inside_classes_are_rejected(root):
    for name in ("cat", "dog"):
        write_domain(root / "all" / name, colours=dict.fromkeys(["train", "test"], (9, 9, 9)))
    with pytest.raises(UserError, match="test and train inside each class"):
        task_of(root / "all", root / "night")
