import json
import subprocess
import sys

import pytest

from gnas.data import check as check_module
from gnas.data.check import check
from recipnorm.common.errors import UserError
from tests.voc_files import obj, write, write_voc, xml


def test_json_is_alone_on_standard_output_and_torch_is_not_imported(tmp_path):
    difficult = obj("bus", extra="<difficult>1</difficult>")
    write_voc(tmp_path / "Night_rainy", {"a": xml(obj(), obj(), difficult), "b": xml()})
    before = sorted(tmp_path.rglob("*"))
    code = (
        "import sys, pathlib; from gnas.data.check import check;"
        "sys.exit(check(pathlib.Path(sys.argv[1]), True) or 'torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, check=True)
    assert json.loads(run.stdout) == {"night_rainy_train": {"images": 2, "boxes": {"car": 2}}}
    assert b"images 2 instead of 2,494" in run.stderr
    assert b"dusk_rainy_train was not found" in run.stderr
    assert sorted(tmp_path.rglob("*")) == before


def test_other_boxes_in_a_list_of_full_length_are_noted(tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(check_module.FULL_IMAGES, "night_rainy_train", 1)
    assert check(write_voc(tmp_path / "night_rainy"), False) == 0
    assert "car 1 instead of 21,655" in capsys.readouterr().out


def test_every_bad_file_of_every_domain_is_listed_once(tmp_path, capsys):
    for split in ("train", "test"):
        write_voc(tmp_path / "daytime_clear", {"a": "<", "b": xml(obj("tram"))}, split=split)
    write_voc(tmp_path / "dusk_rainy", listing="a\nlost")
    (tmp_path / "night_sunny/JPEGImages").mkdir(parents=True)
    write_voc(tmp_path / "night_rainy")
    assert check(tmp_path, False) == 1
    out, err = capsys.readouterr()
    assert "night_rainy_train" in out
    assert [err.count(text) for text in ("a.xml", "b.xml", "'lost'", "has no list")] == [1] * 4


def test_an_unlabelled_list_needs_no_annotations(tmp_path, capsys):
    (write_voc(tmp_path / "night_sunny", split="unlabelled") / "Annotations/a.xml").unlink()
    assert check(tmp_path, True) == 0
    counts = json.loads(capsys.readouterr().out)
    assert counts == {"night_sunny_unlabelled": {"images": 1, "boxes": {}}}


def test_decoding_finds_damage_that_the_header_hides(tmp_path, capsys):
    path = write_voc(tmp_path / "night_rainy") / "JPEGImages/a.jpg"
    data = bytearray(path.read_bytes())
    table = data.index(b"\xff\xc4") + 5
    data[table : table + 16] = b"\xff" * 16  # an impossible Huffman table
    write(path, data)
    assert check(tmp_path, False) == 0
    assert check(tmp_path, False, decode=True) == 1
    assert "a.jpg: the image is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(("folder", "cause"), [(".", "holds no VOC"), ("absent", "no such folder")])
def test_a_root_without_the_dataset_is_a_mistake(tmp_path, folder, cause):
    with pytest.raises(UserError, match=cause):
        check(tmp_path / folder, False)
