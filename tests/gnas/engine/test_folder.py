import shutil
from pathlib import Path

import pytest
import torch

from gnas.cli import main
from tests.commands import train


@pytest.fixture
def run(finished_run, data, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_a_key_that_a_runs_version_lacked_was_at_its_default(run, capsys):
    lines = (run / "config.yaml").read_text().splitlines(keepends=True)
    (run / "config.yaml").write_text("".join(line for line in lines if "VOTE_IOU" not in line))
    assert train(run, "SEED", "00", flags=["--resume"]) == 0
    assert train(run, "TEST.VOTE_IOU", 0.5, flags=["--resume"]) == 1
    assert "TEST.VOTE_IOU from 0.0 to 0.5" in capsys.readouterr().err


def test_results_whose_weights_were_deleted_are_kept(run, capsys):
    for weights in run.rglob("*.pth"):
        weights.unlink()
    assert train(run, flags=["--resume"]) == 1
    assert "without its weights" in capsys.readouterr().err
    assert (run / "results.json").exists()


@pytest.mark.parametrize(
    ("opts", "cause"),
    [
        (["MODEL.TIMM.NAME", "test_vit"], "need each other"),
        (["MODEL.TIMM.LORA_RANK", 4], "LORA_RANK needs a ViT"),
        (["MODEL.TIMM.STRIDE", 8], "STRIDE needs a ViT"),
        (["MODEL.RESNETS.VARIANT", "sw"], "one of IBN, SW"),
        (["MODEL.RESNETS.VARIANT", "SW", "MODEL.BACKBONE.FREEZE_AT", 2], "FREEZE_AT 0"),
        (["INPUT.CORRUPTIONS", "snow"], "one or more of weather"),
        (["INPUT.CORRUPTIONS", "physaug"], "needs corrupted views"),
        (["SOLVER.AVERAGE_DECAY", 1], "must be in [0, 1)"),
    ],
)
def test_a_setting_that_would_do_nothing_or_harm_is_refused_first(opts, cause, tmp_path, capsys):
    assert train(tmp_path / "run", *opts) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_cpu_build_on_gpu_machine_needs_explicit_device(data, tmp_path, monkeypatch, capsys):
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda p, x: [p] if x.startswith("nvidia") else glob(p, x))
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert main(["train", "--config-file", "gnas_demo.yaml", "OUTPUT_DIR", str(tmp_path)]) == 1
    assert "torch is a CPU build" in capsys.readouterr().err
    assert train(tmp_path, "DATASETS.TEST", "()") == 0
