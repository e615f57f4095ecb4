import gc
import os
import pickle
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gnas.data.files import BadFilesError
from gnas.data.voc import MAX_LIST_BYTES, read_voc, read_voc_images
from tests.voc_files import obj, write, write_voc, xml

CLASSES = ("Bus", "car")
TWO = {"a": xml(obj()), "b.02": xml()}


def ids(folder):
    return [record["image_id"] for record in read_voc(folder, "train", CLASSES)]


def test_records_are_detectron2s(tmp_path):
    write_voc(tmp_path, {"a": xml(obj("bus"))})
    bus = {"category_id": 0, "bbox": [10, 5, 30, 25], "bbox_mode": 0, "difficult": False}
    image = {
        "file_name": f"{tmp_path}/JPEGImages/a.jpg",
        "image_id": "a",
        "height": 40,
        "width": 60,
    }
    assert read_voc(tmp_path, "train", CLASSES) == [{**image, "annotations": [bus]}]
    shutil.rmtree(tmp_path / "Annotations")
    assert read_voc_images(tmp_path, "train") == [image]


@pytest.mark.parametrize(
    "listing",
    [
        "a\nb.02",
        "\ufeffa\r\nb.02\r\n",
        "a\rb.02\r",
        "\n  a \n\n\tb.02\t\n\n",
        "a\nb.02\na\nA.jpg\n",
        "A\nB.02",
        "a  1\nb.02 -1",
        "a,1\nb.02,0",
        '"a","1"\n"b.02","-1"',
        "a;1;\n;;\nb.02;0;",
        "a,,\nb.02,,\n,,",
        "a.jpg\nb.02.JPG",
        '"a"\n"b.02"',
        "./a.xml\n./._a.xml\n.DS_Store\n./b.02.xml",
        "C:\\data\\JPEGImages\\a.jpg\n/data/JPEGImages/b.02.jpg",
        "JPEGImages/a.jpg Annotations/a.xml\nJPEGImages/b.02.jpg Annotations/b.02.xml",
        "# night\na\nb.02",
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, listing):
    assert ids(write_voc(tmp_path, TWO, listing=listing)) == ["a", "b.02"]


@pytest.mark.parametrize(
    "names", [["only"], ["007", "7"], ["frame", "frame 1"], ["frame 1", "frame 2"], ["x/a", "y/a"]]
)
def test_ids_are_taken_as_written(tmp_path, names):
    assert ids(write_voc(tmp_path, dict.fromkeys(names, xml()))) == names


def test_a_missing_id_with_a_space_is_not_taken_for_two_columns(tmp_path):
    write_voc(tmp_path, dict.fromkeys(["frame", "frame 1"], xml()), listing="frame 1\nframe 2")
    with pytest.raises(BadFilesError, match=r"train\.txt:2: no image 'frame 2'"):
        ids(tmp_path)


def test_names_match_in_any_case_extension_and_composition(tmp_path):
    write_voc(tmp_path, {"caf\u00e9": xml(obj())})
    (tmp_path / "JPEGImages/caf\u00e9.jpg").unlink()
    Image.new("RGB", (50, 30)).save(tmp_path / "JPEGImages/cafe\u0301.PNG")
    (tmp_path / "Annotations/caf\u00e9.xml").rename(tmp_path / "Annotations/CAF\u00c9.XML")
    for name in ("ImageSets/Main", "ImageSets", "Annotations", "JPEGImages"):
        (tmp_path / name).rename((path := tmp_path / name).with_name(path.name.lower()))
    [record] = read_voc(tmp_path, "train", CLASSES)
    assert (record["width"], len(record["annotations"])) == (50, 1)


def test_every_bad_file_is_collected_and_the_message_is_one_line(tmp_path):
    write_voc(tmp_path, dict.fromkeys("abcdef", xml(obj())))
    write(tmp_path / "Annotations/a.xml", "<annotation>")
    (tmp_path / "Annotations/b.xml").unlink()
    (tmp_path / "JPEGImages/c.jpg").unlink()
    write(tmp_path / "JPEGImages/d.jpg", b"")
    shutil.copy(tmp_path / "JPEGImages/e.jpg", tmp_path / "JPEGImages/e.png")
    with pytest.raises(BadFilesError) as caught:
        ids(tmp_path)
    error = pickle.loads(pickle.dumps(caught.value))  # as it travels between processes
    expected = [
        "a.xml: not well",
        "b.xml: missing",
        "no image 'c'",
        "d.jpg: not a",
        "e.jpg and e.png",
    ]
    for problem, cause in zip(error.problems, expected, strict=True):
        assert cause in problem
    assert str(error) == f"{error.problems[0]} (and 4 more: `gnas check --decode` lists them)"
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("listing", "cause"),
    [("\n\n", " lists no images"), ("a".encode("utf-16"), " not UTF-8"), ("a," * 3000, "1: over")],
    ids=["empty", "utf-16", "one long line"],
)
def test_a_list_that_cannot_be_used_is_named(tmp_path, listing, cause):
    with pytest.raises(BadFilesError, match=rf"train\.txt:{cause}"):
        ids(write_voc(tmp_path, listing=listing))


def test_a_list_over_the_limit_is_not_read(tmp_path):
    os.truncate(write_voc(tmp_path) / "ImageSets/Main/train.txt", MAX_LIST_BYTES + 1)
    with pytest.raises(BadFilesError, match="over the limit of 256 MiB"):
        ids(tmp_path)


@settings(max_examples=30)
@given(
    names=st.lists(
        st.from_regex(r"[a-zé0-9][a-z0-9 ._-]{0,5}[a-z0-9]", fullmatch=True),
        min_size=1,
        max_size=3,
        unique=True,
    ),
    line=st.sampled_from(["{}", " {}\t", '"{}"', "{}.jpg", "D:\\JPEGImages\\{}.JPG", "{};1;"]),
    end=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_any_ids_in_any_spelling_of_a_list(tmp_path_factory, names, line, end, encoding):
    listing = end.join(map(line.format, names)).encode(encoding)
    files = dict.fromkeys(names, xml())
    assert ids(write_voc(tmp_path_factory.mktemp("voc"), files, listing=listing)) == names


def test_a_missing_list_is_named(tmp_path):
    with pytest.raises(BadFilesError, match=r"Main/val\.txt: No such file"):
        read_voc(write_voc(tmp_path), "val", CLASSES)
