import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from gnas.cli import main
from gnas.data.benchmark import CLASSES, FULL_IMAGES
from gnas.report import probe
from tests.commands import TINY, results_of, train
from tests.manual import SMALL, commands
from tests.pages import page_of
from tests.voc_files import obj, write_voc, xml

pytestmark = pytest.mark.usefixtures("data")


def titles(page):
    return [image["alt"] for image in page.all("img")]


@pytest.fixture
def pageless(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    (run / "report.html").unlink()
    return run


def test_the_page_is_one_file_that_shows_the_results_and_the_search(finished_run):
    page, results = page_of(finished_run), results_of(finished_run)
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert all(link.startswith("data:") for link in links)
    assert not page.all("script")

    night = results["domains"]["night_rainy"]
    row = next(row for row in page.rows if row[0] == "night_rainy")
    for i, entry in enumerate(night["classes"].values()):
        figure, interval, boxes = row[1 + 3 * i : 4 + 3 * i]
        assert (figure, boxes.split()[0]) == (f"{entry['AP50']:.1f}", str(entry["boxes"]))
        assert re.fullmatch(r"[\d.]+–[\d.]+", interval)

    assert titles(page).count("night_rainy") == 2  # its curves and its Grad-CAM
    assert sum(title.endswith(".jpg") for title in titles(page)) == 5 * 3
    for title in ("Backbone", "Box head", "reduction cell, search", "search", "retrain"):
        assert title in titles(page)
    assert [svg["aria-label"] for svg in page.all("svg")] == ["normal cell", "reduction cell"]
    assert "ublished" not in page.text
    assert "gates" not in page.text


def test_a_model_with_rn_that_finds_nothing_in_classes_with_awkward_names(tmp_path):
    name = r"<script>$\x$ & 車"
    boxes = obj(name.replace("&", "&amp;").replace("<", "&lt;")), obj("car")
    day = write_voc(tmp_path / "day", {"a": xml(*boxes)})
    night = write_voc(tmp_path / "<b>night", {"<u>": xml(boxes[1])})
    opts = ["DATASETS.TRAIN", [str(day)], "DATASETS.TEST", [str(night)]]
    opts += ["MODEL.RESNETS.NORM", "RN", "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 1]
    assert train(tmp_path / "run", *opts) == 0
    page = page_of(tmp_path / "run")
    assert name in page.rows[0]
    assert page.rows[1][0] == "<b>night"
    assert not page.all("script")
    assert {"<u>.jpg", "Gates of the variance"} <= set(titles(page))
    assert "detects nothing" in page.text


def test_a_failure_is_one_line_and_resuming_makes_up_for_it(tmp_path, monkeypatch, capsys):
    def fail(*_):
        raise RuntimeError("out of\nluck")

    with monkeypatch.context() as patch:
        patch.setattr(probe, "grad_cam", fail)
        assert train(tmp_path) == 0
    assert capsys.readouterr().out.splitlines()[-1].endswith("RuntimeError: out of luck")
    assert not (tmp_path / "report.html").exists()
    saved = [tmp_path / name for name in ("results.json", "model_final.pth")]
    times = [path.stat().st_mtime_ns for path in saved]

    assert train(tmp_path, flags=["--resume"]) == 0
    assert "Precision and recall" in page_of(tmp_path).text
    assert [path.stat().st_mtime_ns for path in saved] == times


def test_a_slow_model_shows_fewer_images(pageless, monkeypatch):
    monkeypatch.setattr(probe, "SECONDS", -1)
    (pageless / "rankings.npz").unlink()
    assert train(pageless, flags=["--resume"]) == 0
    page = page_of(pageless)
    assert sum(title.endswith(".jpg") for title in titles(page)) == 1
    assert "rankings.npz is missing" in page.text


def test_published_figures_join_a_run_on_the_full_dataset(pageless):
    results = results_of(pageless)
    for domain in results["domains"].values():
        domain["images"] = FULL_IMAGES[domain["dataset"]]
    (pageless / "results.json").write_text(json.dumps(results))
    assert train(pageless, flags=["--resume"]) == 0
    assert sum(row[0].endswith("(published)") for row in page_of(pageless).rows) == 4


def test_scoring_alone_has_a_page_of_its_own(pageless):
    opts = ["MODEL.WEIGHTS", str(pageless / "model_final.pth"), "DATASETS.TEST", "dusk_rainy_train"]
    assert main(["train", "--eval-only", *opts]) == 0
    header, row, settings = page_of(pageless / "eval").rows[:3]
    assert (header[1:8], row[0], settings) == (list(CLASSES), "dusk_rainy", ["key", "value"])


def test_the_demo_draws_a_column_for_each_kind_of_weather(finished_run, scenes, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "demo")
    shutil.copytree(scenes, run / "scenes")
    assert main(["demo", "--output", str(run), *TINY]) == 0
    with Image.open(run / "demo.jpg") as picture:
        day, fog, dusk, night, rain = picture.convert("L").resize((5, 1), Image.BOX).tobytes()
    assert min(day, fog) > dusk > max(night, rain)


def test_the_commands_of_the_manual(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    small = [*SMALL, "DATASETS.TEST", "night_rainy_train"]
    for program, *words in commands("docs/report.md"):
        if program == "rm":
            Path(*words).unlink()
        else:
            assert main(words + small * (words[0] == "train")) == 0
    assert Path("output/gnas_0/report.html").exists()
    assert re.search(r"\| gnas +\| +2 +\| +[\d.]+ ± ", capsys.readouterr().out)
    assert "AP on night" in Path("tables/comparison.tex").read_text()
