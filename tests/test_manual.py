"""The manual's commands and snippets, at tiny size. Three pages have their tests elsewhere."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from detectron2.config import get_cfg

import gnas
from gnas.cli import main
from gnas.config import PACKAGED, flatten
from gnas.nas.genotype import parse
from tests.commands import TINY, results_of
from tests.detectors import small_vit
from tests.manual import ROOT, SMALL, blocks, commands

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("*s/**/README.md")]


@pytest.fixture
def home(scenes, tmp_path, monkeypatch):
    """A working directory with the files that the manual speaks of."""
    data = shutil.copytree(scenes, tmp_path / "data")
    lists = next(data.glob("night_sunny/**/Main"))
    shutil.copy(lists / "train.txt", lists / "unlabelled.txt")
    shutil.copytree(next(data.glob("night_rainy/**/JPEGImages")), tmp_path / "my/night/images")
    shutil.copy(next(data.rglob("*.jpg")), tmp_path / "night.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("DETECTRON2_DATASETS", str(data))
    return tmp_path


def follow(*pages):
    """Run the pages' `gnas` commands, apart from synopses."""
    for program, *words in commands(*pages):
        if program == "gnas" and not any("…" in word for word in words):
            words = [os.path.expandvars(word) for word in words]
            if "--config-file" in words:
                words += SMALL + small_vit(words[words.index("--config-file") + 1])
            elif words[0] == "study":  # only planned here: its own tests train
                words.insert(2, "--no-train")
            assert main(words) == 0, words


def test_the_readme_and_scoring(home):
    follow("README.md", "docs/training.md")
    for name in (
        "output/found/night.jpg",
        "detector.onnx",
        "output/gnas_robust_mini/eval/results.json",
    ):
        assert Path(name).exists()


def test_backbones(home):
    follow("docs/backbones.md")
    assert results_of(home / "output/gnas_robust_mini")["settings"]["MODEL.TIMM.NAME"]


def test_two_domains(home):
    follow("docs/two-domains.md")
    assert results_of(home / "output/rn")["protocol"] == "source-only"
    assert results_of(home / "output/adapt_night_mini")["protocol"] == "adaptation"


def test_the_commands_behind_the_results(home, capsys):
    follow("docs/results.md")
    assert len(list(home.glob("output/*/results.json"))) >= 6
    assert "adaptation" in capsys.readouterr().out


def test_extending(home, capsys):
    one_half, script = blocks("docs/extending.md", "python")
    exec(one_half, {})
    assert parse(json.loads(capsys.readouterr().out))

    Path("my_train.py").write_text(script)
    [[_, *words]] = commands("docs/extending.md")
    subprocess.run([sys.executable, *words, *TINY], check=True, capture_output=True)
    assert len(results_of(home / "output/gnas_demo")["domains"]) == 5


def test_the_genotype_and_config_shown_are_valid(tmp_path):
    assert parse(json.loads(*blocks("docs/method.md", "json")))
    (tmp_path / "mine.yaml").write_text(*blocks("docs/configs.md", "yaml"))
    assert gnas.load_config(tmp_path / "mine.yaml").MODEL.G_LOSS.WEIGHT == 0.1


def test_recipnorms_snippets():
    names = {}
    for block in blocks("projects/RecipNorm/README.md", "python"):
        exec(block, names)
    assert names["predictions"].shape == (8, 31)


def test_every_config_and_key_is_documented():
    ours = flatten(gnas.load_config("gnas_search.yaml")).keys() - flatten(get_cfg()).keys()
    page = (ROOT / "docs/configs.md").read_text("utf-8")
    names = [*ours, *(path.name for path in PACKAGED.glob("*.yaml"))]
    assert [name for name in names if f"`{name}`" not in page] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
