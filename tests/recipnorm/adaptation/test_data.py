import shutil
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from recipnorm.adaptation import domains as reader
from recipnorm.adaptation.batches import Pictures, TrainingBatches
from recipnorm.adaptation.domains import Domain, read_domain
from recipnorm.adaptation.settings import Recipe
from recipnorm.adaptation.task import Selection, make_task
from recipnorm.common.errors import UserError
from tests.recipnorm.adaptation.domain_files import COLOURS

CLASSES = list(COLOURS)


def task_of(*paths, **selection):
    *sources, target = map(read_domain, paths)
    return make_task(sources, target, Selection(**selection))


def write_list(root, domain, line="{path} {label}\n", order=CLASSES, name=None, **options):
    files = sorted((root / domain).glob("*/*.png"), reverse=True)
    entries = [(f.relative_to(root).as_posix(), order.index(f.parent.name)) for f in files]
    text = "".join(line.format(path=p, back=p.replace("/", "\\"), label=k) for p, k in entries)
    file = root / (name or f"{domain}.txt")
    file.parent.mkdir(exist_ok=True)
    file.write_text(text, newline="", **options)
    return file


def assert_labelled_by_folder(task):
    for images in task.source, task.target:
        assert [task.classes[k] for k in images.labels] == [p.parent.name for p in images.paths]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize(
    "line",
    [
        *("{path} {label}\n", "{path} {label}\r\n", "{path}\t{label} \n\n", "{back} {label}\r\n"),
        *('"{path}",{label}\r\n', "{path};{label};\n;;\n", "./{path} 0{label}\n# a remark\n"),
        *("/data/of/an author/{path} {label}\n", "D:\\data\\{back} {label}\n"),
        "{path} {label}\nnight/mug/._0.png 0\n",
    ],
)
def test_a_list_however_saved_is_the_same_as_its_folder(root, line, encoding):
    listed = task_of(root / "day", write_list(root, "night", line, encoding=encoding))
    assert listed.target[1:] == task_of(root / "day", root / "night").target[1:]


def test_lists_that_number_their_classes_differently_are_matched_by_name(root):
    task = task_of(write_list(root, "day"), write_list(root, "night", order=CLASSES[::-1]))
    assert_labelled_by_folder(task)


def test_the_first_classes_are_the_first_by_name_and_not_by_number(root):
    lists = (write_list(root, domain, order=CLASSES[::-1]) for domain in ("day", "night"))
    task = task_of(*lists, first_classes=2)
    assert {path.parent.name for path in task.target.paths} == {"bike", "desk lamp"}
    assert task.classes == CLASSES and len(task.source.paths) == 12


def test_office_31s_layout_with_litter_and_other_spellings(root):
    (root / "webcam").mkdir()
    images = (root / "night").rename(root / "webcam/images")
    (images / "desk lamp").rename(images / "Desk_Lamp")
    shutil.copytree(images / "mug", root / "webcam/__MACOSX/mug")
    for name in "._0.png", "Thumbs.db", "notes.txt":
        (images / "mug" / name).write_bytes(b"litter")
    assert task_of(root / "day", root / "webcam").target.labels == [1] * 4 + [0] * 4 + [2] * 4


def test_imageclefs_layout_of_flat_folders_is_matched_by_number(root):
    (root / "list").mkdir()
    for domain, class_name in ("b", "mug"), ("c", "bike"):
        shutil.copytree(root / "day" / class_name, root / domain)
        lines = (f"/home/author/clef/{domain}/{i}.png {[10, 2][i % 2]}\n" for i in range(4))
        (root / f"list/{domain}List.txt").write_text("".join(lines))
    task = task_of(root / "list/bList.txt", root / "list/cList.txt")
    assert task.classes == ["2", "10"] and task.target.labels == [1, 0, 1, 0]
    assert task.target.paths == [root / f"c/{i}.png" for i in range(4)]


def test_visdas_layout_has_the_list_inside_the_domain(root):
    assert_labelled_by_folder(task_of(root / "day", write_list(root, "night", name="night/a.txt")))


def test_sources_are_pooled_and_target_classes_are_chosen(domains):
    task = task_of(domains / "day", domains / "dusk", domains / "night", target_classes=["MUG"])
    assert (len(task.source.paths), task.target.labels) == (24, [2] * 4)
    assert_labelled_by_folder(task)


def test_a_target_may_have_no_labels(root):
    shutil.copytree(root / "night/mug", root / "camera/images")
    lists = [write_list(root, "night", "{path}\n"), write_list(root, "dusk", "{path} -1\n")]
    for target in root / "camera", root / "camera/images", *lists:
        images = task_of(root / "day", target).target
        assert images.paths and not images.labels
    assert not task_of(root / "day", root / "night", unlabelled=True).target.labels


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "a.txt: lists no images"),
        (b"path label\n", "a.txt:1: not an image's path and a class number"),
        (b"night/mug/0.png 1\nnight/mug/1.png 1.5\n", "a.txt:2: not an image's path"),
        (b"night/mug/0.png 1\nnight/mug/1.png\n", "a.txt:2: some lines have a label"),
        (b"nowhere/0.png 1\n", "such as nowhere/0.png, are not found"),
        ("night/mug/0.png 1\n".encode("utf-16"), "a.txt: neither a folder nor a list saved as UTF"),
        (b"night/mug/0.png 1\nnight/mug/1.png 2\n", "has classes that the source lacks: 1, 2"),
        (b"day/mug/0.png 1\n", "0.png is in both the source and the target"),
        (b"#" * 2**20 + b"\n", "may have 1 MiB at most"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_list_is_named_with_its_cause(root, content, cause, monkeypatch):
    monkeypatch.setattr(reader, "MAX_LIST_BYTES", 2**20)
    (root / "a.txt").write_bytes(content)
    with pytest.raises(UserError, match=cause):
        task_of(root / "day", root / "a.txt")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("night/mug", "night/cup", "night has classes that the source lacks: cup"),
        ("dusk/mug", "mug", "day has classes that .*dusk lacks: mug"),
        ("day/mug", "mug", "dusk has classes that .*day lacks: mug"),
        ("night/mug/0.png", "night/0.png", "night/0.png lies outside the class folders"),
        ("day/mug/0.png", "day/0.png", "a source needs labels: .*day/0.png lies outside"),
        ("night", "gone", "night: No such file"),
    ],
)
def test_folders_that_do_not_match_are_named(root, old, new, cause):
    (root / old).rename(root / new)
    with pytest.raises(UserError, match=cause):
        task_of(root / "day", root / "dusk", root / "night")


@given(st.lists(st.text("ab1 _", min_size=1, max_size=3), min_size=1), st.randoms())
def test_an_image_keeps_its_class_under_any_names_and_order(names, random):
    names = [*names, "x", "y"]
    others = random.sample([name.upper() for name in names], len(names))
    source = Domain(Path("s"), [Path("s", name) for name in names], names)
    target = Domain(Path("t"), [Path("t", name) for name in others], others)
    with patch("recipnorm.adaptation.task._check_disjoint"):  # the files do not exist
        task = make_task([source], target, Selection())
    label = dict(zip(names, task.source.labels, strict=True))
    assert task.target.labels == [label[name.lower()] for name in others]
    assert sorted({*task.source.labels}) == list(range(len(task.classes)))


def test_every_broken_image_is_named(root):
    (root / "day/mug/1.png").write_bytes((root / "day/mug/1.png").read_bytes()[:200])
    (root / "day/mug/2.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"(?s)2 of the images.*1\.png.*2\.png"):
        Pictures(16).check(read_domain(root / "day").paths)


@pytest.mark.parametrize("cache_bytes", [0, 2**20])
def test_crops_are_the_centre_or_any_window_either_way_round(tmp_path, cache_bytes):
    pixels = np.random.default_rng(0).integers(256, size=(16, 16, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path := tmp_path / "a.png")
    pictures, image = Pictures(14, cache_bytes), torch.from_numpy(pixels).permute(2, 0, 1)
    centres = torch.cat([*pictures.centre_crops([path] * 70)])
    assert torch.equal(centres, image[:, 1:15, 1:15].expand(70, -1, -1, -1))
    windows = [image[:, y : y + 14, x : x + 14] for y in range(3) for x in range(3)]
    crops = pictures.random_crops([path] * 200, np.random.default_rng(0))
    windows += [window.flip(2) for window in windows]
    assert torch.equal(crops.unique(dim=0), torch.stack(windows).unique(dim=0))


def test_batches_can_balance_the_classes_and_add_source_images(root):
    for i in range(3):
        (root / f"day/mug/{i}.png").unlink()
    task = task_of(root / "day", root / "night")
    batch = TrainingBatches(task, Recipe(batch_size=9), Pictures(16), balanced=True).at(5, added=2)
    assert Counter(batch.labels[:9].tolist()) == {0: 3, 1: 3, 2: 3}
    assert [path.parts[-3] for path in batch.paths] == ["day"] * 11 + ["night"] * 9
    assert [CLASSES[k] for k in batch.labels] == [path.parent.name for path in batch.paths[:11]]
