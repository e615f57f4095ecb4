import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gnas.data.annotation import MAX_BYTES, MAX_DEPTH, read_annotation
from gnas.data.box_conventions import BoxConverter
from recipnorm.common.errors import UserError
from recipnorm.common.images import UPRIGHT, Header, read_header, read_image
from tests.voc_files import SIZE, exif, obj, size, write, xml

CLEAN = xml(obj())
CAR = {"category_id": 1, "bbox": [10, 5, 30, 25], "bbox_mode": 0, "difficult": False}
IMAGE = Header(*SIZE, UPRIGHT)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("annotation") / "a.xml"
    return lambda content, image=IMAGE: read_annotation(
        str(write(path, content)), image, {"bus": 0, "car": 1}, BoxConverter()
    )


def nested(depth):
    return xml(obj(), "<a>" * (depth - 1), "</a>" * (depth - 1))


def rotated(degrees, box=(11, 6, 30, 25)):
    attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
    return xml(obj(box=box, extra=f"<attributes>{attribute}</attributes>"))


PLAIN = {
    "clean": CLEAN,
    "right size": xml(size(60, "40.0"), obj()),
    "zero size": xml(size(0, 0), obj()),
    "empty size": xml(size("", ""), obj()),
    "empty fields": xml(obj(extra="<pose/><truncated/><difficult/>")),
    "difficult in words": xml(obj(extra="<difficult> False </difficult>")),
    "class in capitals": xml(obj("Car")),
    "class among spaces": xml(obj("\n  car\u00a0")),
    "float corners": xml(obj(box=("11.0", " 6 ", "3e1", "25.00"))),
    "inverted corners": xml(obj(box=(30, 25, 11, 6))),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows line ends": CLEAN.replace("><", ">\r\n\t<"),
    "blank line first": '\n<?xml version="1.0"?>' + CLEAN,
    "utf-16": CLEAN.encode("utf-16"),
    "declared latin-1": b'<?xml version="1.0" encoding="latin-1"?><!--\xe9-->' + CLEAN.encode(),
    **{
        f"declared {declared}": (
            f'<?xml version="1.0" encoding="{declared}"?><!--{text}-->{CLEAN}'.encode(actual)
        )
        for declared, actual, text in [
            ("gb2312", "gbk", "雾天鎔"),
            ("utf8", "utf-8", "雾天"),
            ("Shift_JIS", "cp932", "霧①"),
            ("big5", "big5", "霧"),
            ("UTF-16", "utf-8", "saved by .NET"),
        ]
    },
    "namespace": CLEAN.replace("<annotation", '<annotation xmlns="urn:voc"'),
    "tags in capitals": CLEAN.replace("object", "Object"),
    "voc parts": xml(obj(extra=obj("head", (1, 1, 5, 5)).replace("object", "part"))),
    "cvat attributes": xml(
        obj(extra="<attributes><attribute><name>bus</name></attribute></attributes>")
    ),
    "cvat without rotation": rotated("0.0"),
    "labelimg verified": CLEAN.replace("<annotation", '<annotation verified="yes"'),
    "roboflow polygon": xml(obj(extra="<polygon><x1>3</x1><y1>4</y1></polygon>")),
    "a sliver on the edge": xml(obj(), obj("bus", (-1, 3, 0, 9))),
    "an all-zero box": xml(obj(), obj("bus", (0, 0, 0, 0))),
    "at the nesting limit": nested(MAX_DEPTH),
    "long": xml("<!--", "x" * 100_000, "-->", obj()),
}

REFUSED = {
    "unknown class": (xml(obj("tram")), "'tram' is not one of bus, car"),
    "no class": (xml(obj("")), "'' is not one of"),
    "no box": (xml("<object><name>car</name></object>"), "0 <bndbox>"),
    "two boxes": (xml(obj(extra="<bndbox/>")), "2 <bndbox>"),
    "empty corner": (xml(obj(box=(1, "", 5, 5))), "ymin=''"),
    "decimal comma": (xml(obj(box=(1, 1, "5,500", 5))), "xmax='5,500'"),
    "nan": (xml(obj(box=("nan", 1, 5, 5))), "not four numbers"),
    "fractions": (xml(obj(box=(0.1, 0.2, 0.5, 1))), "fractions"),
    "outside": (xml(obj(box=(100, 1, 120, 5))), "outside the image of 60x40"),
    "wrong size": (xml(size(120, 80), obj()), "120x80 but the image is 60x40"),
    "odd flag": (xml(obj(extra="<difficult>maybe</difficult>")), "'maybe'"),
    "empty file": ("", "is empty"),
    "cut short": (CLEAN[:-5], "not well-formed"),
    "another format": ("<project/>", "not a VOC annotation"),
    "odd rotation": (rotated("inf"), "rotation of a box is 'inf'"),
    "defaults": ('<!DOCTYPE a [<!ATTLIST object b CDATA "c">]>' + CLEAN, "not expanded"),
    "entity": ('<!DOCTYPE a [<!ENTITY c "car">]>' + xml(obj("&c;")), "entities"),
    "entity in utf-16": (('<!DOCTYPE a [<!ENTITY c "x">]>' + CLEAN).encode("utf-16"), "entities"),
    "too deep": (nested(MAX_DEPTH + 1), "nested deeper"),
    "too large": (CLEAN + " " * MAX_BYTES, "larger than"),
}


@pytest.mark.parametrize("case", PLAIN)
def test_a_file_of_plain_meaning_reads_like_the_clean_one(read, case):
    assert read(PLAIN[case]) == [CAR]


@pytest.mark.parametrize("case", REFUSED)
def test_a_broken_or_ambiguous_file_is_named_with_its_cause(read, case):
    content, cause = REFUSED[case]
    with pytest.raises(UserError, match=rf"a\.xml: .*{cause}"):
        read(content)


@given(st.floats(0, 360))
def test_cvats_rotated_box_becomes_the_box_around_its_corners(read, degrees):
    corners = np.array([-10 - 5j, 10 - 5j, 10 + 5j, -10 + 5j]) * np.exp(1j * np.radians(degrees))
    xs, ys = corners.real + 30, corners.imag + 20
    [found] = read(rotated(degrees, (21, 16, 40, 25)))
    assert found["bbox"] == pytest.approx([xs.min(), ys.min(), xs.max(), ys.max()])


@pytest.mark.parametrize("flag", ["1", "true", " 1.0\n"])
def test_difficult_boxes_are_kept_and_marked(read, flag):
    assert read(xml(obj(extra=f"<difficult>{flag}</difficult>"))) == [{**CAR, "difficult": True}]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    xs=st.tuples(st.integers(1, 60), st.integers(-9, 70)), ys=st.tuples(*[st.integers(1, 40)] * 2)
)
def test_a_box_covers_the_pixels_that_it_names(read, xs, ys):
    [found] = read(xml(obj(box=(xs[0], ys[0], xs[1], ys[1]))))
    x1, y1, x2, y2 = map(int, found["bbox"])
    assert list(range(x1, x2)) == [x - 1 for x in range(1, 61) if min(xs) <= x <= max(xs)]
    assert list(range(y1, y2)) == [y - 1 for y in range(1, 41) if min(ys) <= y <= max(ys)]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(start=st.integers(0, len(CLEAN)), cut=st.integers(0, 9), junk=st.binary(max_size=4))
def test_any_damage_gives_boxes_inside_the_image_or_one_line(read, start, cut, junk):
    try:
        boxes = [
            o["bbox"] for o in read(CLEAN[:start].encode() + junk + CLEAN[start + cut :].encode())
        ]
    except UserError as error:
        assert "a.xml" in str(error) and "\n" not in str(error)
    else:
        assert all(0 <= x1 < x2 <= 60 and 0 <= y1 < y2 <= 40 for x1, y1, x2, y2 in boxes)


def turned_image(folder, orientation):
    """Stored as 60x40, black with a white block at the VOC box (41, 6, 55, 15)."""
    pixels = np.zeros((40, 60, 3), np.uint8)
    pixels[5:15, 40:55] = 255
    Image.fromarray(pixels).save(folder / "a.png", exif=exif(orientation))
    return folder / "a.png"


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("has_size", [True, False])
@pytest.mark.parametrize("labelled", ["as stored", "as displayed"])
def test_boxes_land_on_the_object_of_a_turned_image(
    read, tmp_path, orientation, has_size, labelled
):
    path = turned_image(tmp_path, orientation)
    ys, xs = read_image(path)[..., 0].nonzero()
    block = [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]
    if labelled == "as stored":
        declared, box = size(60, 40), (41, 6, 55, 15)
    else:
        declared, box = size(40, 60), (block[0] + 1, block[1] + 1, *block[2:])
    # Without a size, only a box that reaches along the longer side tells the two apart.
    tall = obj("bus", (1, 1, 60, 40) if labelled == "as stored" else (1, 1, 40, 60))
    found = read(xml(obj(box=box), declared if has_size else tall), read_header(path))
    assert found[0]["bbox"] == block


@pytest.mark.parametrize(("orientation", "declared"), [(3, size(60, 40)), (2, ""), (6, "")])
def test_a_turn_that_the_boxes_fit_either_way_is_refused(read, tmp_path, orientation, declared):
    image = read_header(turned_image(tmp_path, orientation))
    with pytest.raises(UserError, match="EXIF rotation"):
        read(xml(declared, obj()), image)
    assert read(xml(declared), image) == []
