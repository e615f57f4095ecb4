import json
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO

from gnas import Detector
from gnas.cli import main
from gnas.data import drawing
from gnas.deploy.predictions_file import PredictionsWriter
from tests.gnas.deploy.test_video import encode_video
from tests.own_files import write_video
from tests.voc_files import exif, write


@pytest.fixture
def predict(model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def predict(*arguments, output="out", threshold="0"):
        options = ["--output", output, "--threshold", threshold]
        return main(["predict", str(model_path), *map(str, arguments), *options])

    return predict


def place(photos, *names):
    for photo, name in zip(photos, names, strict=False):
        shutil.copy(photo, write(Path(name), b""))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def outputs(folder="out"):
    images = COCO(f"{folder}/predictions.json").imgs.values()
    return {image["file_name"]: image["output"] for image in images}


def test_the_json_and_the_picture_show_the_detectors_boxes(predict, model_path, pixels):
    Image.fromarray(np.rot90(pixels)).save("a.png", exif=exif(6))
    assert predict("a.png") == 0
    coco, found = COCO("out/predictions.json"), Detector.load(model_path, threshold=0)(pixels)
    assert (coco.imgs[1]["height"], coco.imgs[1]["width"]) == pixels.shape[:2]
    assert [coco.cats[a["category_id"]]["name"] for a in coco.anns.values()] == found.labels
    boxes = np.array([a["bbox"] for a in coco.anns.values()])
    np.testing.assert_allclose(boxes[:, :2], found.boxes[:, :2], atol=0.01)
    np.testing.assert_allclose(boxes[:, :2] + boxes[:, 2:], found.boxes[:, 2:], atol=0.02)
    x, y = found.boxes[0, :2].astype(int)
    assert (np.asarray(Image.open("out/a.png"))[y, x] != pixels[y, x]).any()

    assert predict("a.png", output="none", threshold="1") == 0
    assert np.array_equal(Image.open("none/a.png"), pixels)


def test_broken_inputs_are_named_and_the_others_are_done(predict, photos, capsys):
    place(photos, "in/a.jpg", "in/z.jpg")
    broken = ["in/b.jpg", "in/c.mp4", "in/d.heic"]
    for name in (*broken, "in/._a.jpg", "empty/notes.txt"):
        write(Path(name), photos[0].read_bytes()[:300] if "b" in name else b"junk")
    assert predict("in", "absent.jpg", "empty") == 1
    assert outputs() == {"in/a.jpg": "in/a.jpg", "in/z.jpg": "in/z.jpg"}
    err = capsys.readouterr().err
    assert all(f"skipped: {name}: " in err for name in (*broken, "absent.jpg", "empty"))
    assert "5 input(s) skipped" in err


def test_inputs_that_share_a_name_each_get_a_picture(predict, photos):
    names = ["x/a.jpg", "y/a.jpg", "y/a.bmp", "y/a-2.jpg"]
    place(photos, *names)
    assert predict(*names, names[0]) == 0
    assert list(outputs()) == names
    assert len({Path("out", name).read_bytes() for name in outputs().values()}) == 4


def test_no_input_is_overwritten_even_when_asked(predict, photos):
    place(photos, "in/a.jpg", "in/a-2.jpg")
    Path("link").symlink_to("in")
    before = contents("in")
    assert predict("in", "--overwrite", output="link") == 0
    assert before.items() < contents("in").items()


def test_overwrite_replaces_only_own_outputs(predict, photos, capsys):
    place(photos, "a.jpg", "out/a.jpg", "out/a-2.jpg")
    user_files = contents("out")
    assert predict("a.jpg") == 0
    assert predict("a.jpg") == 1 and "a-3.jpg exists" in capsys.readouterr().err
    assert predict("a.jpg", "--overwrite") == 0
    assert outputs() == {"a.jpg": "a-3.jpg"} and user_files.items() < contents("out").items()
    write(Path("out/predictions.json"), "[]")
    assert predict("a.jpg", "--overwrite") == 1 and "did not write" in capsys.readouterr().err


def test_a_second_run_does_not_draw_on_the_first_ones_pictures(predict, photos):
    place(photos, "a.jpg", "out/b.jpg")
    assert predict(".") == predict(".", "--overwrite") == 0
    assert outputs() == {"a.jpg": "a.jpg", "out/b.jpg": "out/b.jpg"}
    assert main(["check", "."]) == 0  # nor are its predictions taken for labels


def test_no_earlier_runs_drawing_is_an_input(predict, photos, pixels, capsys):
    place(photos, "in/a.jpg", "elsewhere.jpg")
    Image.fromarray(pixels).save("in/b.png")
    write_video(Path("in/c.avi"), [pixels] * 2, "MJPG")
    assert predict("in", output="in/first") == 0
    assert predict("elsewhere.jpg", "--overwrite", output="in/first") == 0
    assert predict("in", output="in") == 0
    assert predict(*Path("in").glob("[a-f]*"), output="in/second") == 0  # as a shell's * gives them
    assert sorted(outputs("in/second")) == ["in/a.jpg", "in/b.png", "in/c.avi"]

    assert predict("in/first") == 1
    assert "in/first: drawn by gnas predict" in capsys.readouterr().err
    place(photos, "in/first/a.jpg")  # a photo, where a drawing was
    assert predict("in/first", "--overwrite", output="in/first") == 0
    assert outputs("in/first") == {"in/first/a.jpg": "a-2.jpg"}


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_from_a_windows_archive_need_not_be_utf8(predict, photos, pixels):
    folder = Path(os.fsdecode(b"in/caf\xe9"))
    place(photos, folder / "a.jpg")
    write_video(Path("b.avi"), [pixels], "MJPG").rename(folder / "b.avi")
    assert predict("in") == 0
    assert {path.name for path in Path("out", folder.name).iterdir()} == {"a.jpg", "b.mp4"}


def test_a_video_with_too_many_pixels_is_skipped(predict, pixels, monkeypatch, capsys):
    monkeypatch.setattr("gnas.deploy.video.MAX_PIXELS", 100)
    assert predict(write_video(Path("a.avi"), [pixels], "MJPG")) == 1
    assert "a.avi: a frame has more than 100 pixels" in capsys.readouterr().err


def test_an_output_that_cannot_be_written_is_one_line(predict, photos, capsys):
    place(photos, "a.jpg")
    assert predict("a.jpg", output="a.jpg/out") == 1
    assert "cannot be written" in capsys.readouterr().err


def test_a_video_keeps_its_frames_their_order_and_its_rate(predict):
    frames = [np.full((64, 96, 3), (12 * i, 200, 30), np.uint8) for i in range(20)]
    assert predict(write_video(Path("a.avi"), frames, "MJPG", fps=12), threshold="1") == 0
    assert [image["frame"] for image in COCO("out/predictions.json").imgs.values()] == [*range(20)]
    video = cv2.VideoCapture("out/a.mp4")
    assert video.get(cv2.CAP_PROP_FPS) == 12
    drawn = [video.read()[1][..., ::-1] for _ in frames]
    assert np.abs(np.subtract(drawn, frames, dtype=int)).max() < 10 and not video.grab()


def test_a_video_that_was_cut_short_is_named_and_its_start_kept(predict, pixels, capsys):
    path = write_video(Path("a.avi"), [pixels] * 12, "MJPG")
    write(path, path.read_bytes()[: path.stat().st_size // 2])
    assert predict(path) == 1
    assert "incomplete: a.avi: damaged" in capsys.readouterr().err
    assert 0 < cv2.VideoCapture("out/a.mp4").get(cv2.CAP_PROP_FRAME_COUNT) < 12


def test_videos_are_found_by_content_and_other_files_are_counted(predict, pixels, capsys):
    for name, container_format in ("a.MTS", "mpegts"), ("b.rec", "matroska"):
        encode_video(
            write(Path("card", name), b""), [pixels] * 2, container_format=container_format
        )
    write(Path("card/a.cpi"), "metadata")
    assert predict("card") == 0
    assert outputs() == {"card/a.MTS": "a.mp4", "card/b.rec": "b.mp4"}
    assert "not images or videos: 1 .cpi" in capsys.readouterr().err


@pytest.mark.parametrize("input_name", ["in", "a.mp4"])
def test_interrupt_keeps_finished_detections(predict, photos, pixels, input_name, monkeypatch):
    place(photos[:1] * 60, *(f"in/{i}.jpg" for i in range(60)))
    encode_video(Path("a.mp4"), [pixels] * 60)
    add = PredictionsWriter.add

    def add_and_interrupt(*args):
        signal.raise_signal(signal.SIGINT)
        add(*args)

    monkeypatch.setattr(PredictionsWriter, "add", add_and_interrupt)
    assert predict(input_name) == 130
    coco = COCO("out/predictions.json")
    assert 0 < len(coco.imgs) < 60 and coco.imgToAnns.keys() == coco.imgs.keys()
    assert coco.dataset["complete"] is False
    assert all(Path("out", name).exists() for name in outputs().values())


@pytest.mark.parametrize("input_name", ["in", "a.mp4"])
def test_full_disk_keeps_finished_detections(predict, photos, pixels, input_name, capsys):
    place(photos[:1] * 40, *(f"in/{i}.jpg" for i in range(40)))
    encode_video(Path("a.mp4"), [pixels] * 40)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        status = predict(input_name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    coco = COCO("out/predictions.json")
    assert status == 1 and f"has the {len(coco.imgs)} image(s)" in capsys.readouterr().err
    assert 0 < len(coco.imgs) < 40 and coco.imgToAnns.keys() == coco.imgs.keys()
    assert not list(Path("out").glob(".*"))
    assert {path.name for path in Path("out").glob("*.jpg")} <= set(outputs().values())


def test_coco_input_keeps_dataset_ids(predict, photos, detector, model_path):
    place(photos, "images/a.jpg", "images/b.jpg")
    images = [{"id": 7, "file_name": "images/b.jpg"}, {"id": 0, "file_name": "images/a.jpg"}]
    categories = [{"id": 10 * i, "name": n} for i, n in enumerate(detector.class_names[::-1])]
    dataset = {"info": {}, "images": images, "categories": categories, "annotations": []}
    assert predict(write(Path("result.json"), json.dumps(dataset)), "--max-detections", 3) == 0
    results = COCO("result.json").loadRes("out/detections.json")
    for image in images:
        actual = [results.cats[a["category_id"]]["name"] for a in results.imgToAnns[image["id"]]]
        assert actual == Detector.load(model_path, threshold=0)(image["file_name"]).labels[:3]
    assert predict("result.json", "--overwrite") == predict("images", "--overwrite") == 0
    assert not Path("out/detections.json").exists()


def test_class_names_outside_default_font_use_installed_font(monkeypatch, request):
    request.addfinalizer(drawing.find_font.cache_clear)
    stix = drawing._FONT.with_name("STIXGeneral.ttf")  # has U+210A, which DejaVu Sans lacks
    monkeypatch.setattr(drawing.font_manager, "findSystemFonts", lambda: [str(stix)])
    assert (drawing.find_font("\u210a"), drawing.find_font("船")) == (stix, None)
    box, blank = np.array([[5.0, 30, 50, 50]]), np.zeros((60, 90, 3), np.uint8)
    without_font, numbered = (
        drawing.draw_detections(blank, box, np.array([0]), np.ones(1), [name])
        for name in ("船", "#1")
    )
    assert np.array_equal(without_font, numbered)


def test_image_with_several_frames_is_reported(predict, pixels, capsys):
    Image.fromarray(pixels).save("a.tif", save_all=True, append_images=[Image.new("RGB", (9, 9))])
    assert predict("a.tif") == 1 and "first of its 2 frames" in capsys.readouterr().err
