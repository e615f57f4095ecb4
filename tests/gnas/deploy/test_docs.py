"""Follows docs/own-data.md and docs/deploy.md as they are written, but for the models' size."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from gnas.cli import main
from gnas.model_file import ModelFile
from tests.manual import SMALL, blocks, commands
from tests.own_files import write_harbour, write_video


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    shutil.copy(write_harbour(folder / "harbour") / "night/0.jpg", folder / "night.jpg")
    write_video(folder / "drive.mp4", np.zeros((3, 64, 96, 3), np.uint8))
    (folder / "harbour.yaml").write_text(*blocks("docs/own-data.md", "yaml"))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for program, *arguments in commands("docs/own-data.md", "docs/deploy.md"):
            assert program == "gnas"
            assert main(arguments + SMALL * ("--config-file" in arguments)) == 0, arguments
    return folder


def read(folder, name):
    return json.loads((folder / "output" / name).read_text())


@pytest.mark.parametrize("run", ["harbour", "harbour/eval"])
def test_own_data_is_scored_by_class_name_with_the_source_apart(folder, run):
    results = read(folder, f"{run}/results.json")
    assert (results["sources"], results["targets"]) == (["day_val"], ["night"])
    boxes = {name: entry["boxes"] for name, entry in results["domains"]["night"]["classes"].items()}
    assert boxes == {"boat": 2, "buoy": 0, "crane": 2}


def test_the_config_file_adapts_with_the_chosen_classes(folder):
    file = ModelFile.load(folder / "output/adapted/model_final.pth")
    assert (file.class_names, file.protocol) == (["boat", "buoy"], "adaptation")
    assert len(file.model["roi_heads.box_predictor.cls_score.bias"]) == 3


def test_predictions_have_the_documented_keys(folder):
    [shown] = map(json.loads, blocks("docs/deploy.md", "json"))
    written = read(folder, "found/predictions.json")
    assert written["categories"][0] == shown["categories"][0]
    assert len(written["images"]) == 5 and written["images"][0].keys() == shown["images"][0].keys()


def test_the_snippets_run_and_the_onnx_one_needs_no_torch(folder, monkeypatch):
    monkeypatch.chdir(folder)
    with_gnas, with_onnx = blocks("docs/deploy.md", "python")
    exec(with_gnas, {})
    without_torch = "import sys; sys.modules.update(torch=None, detectron2=None, gnas=None)\n"
    subprocess.run([sys.executable, "-c", without_torch + with_onnx], check=True)
