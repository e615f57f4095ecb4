"""Kills, signals, full disks, damage and divergence. tools/reliability.py has the slow checks."""

import errno
import io
import json
import math
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch

from gnas.cli import main
from gnas.engine import job, publishing
from recipnorm.common.checkpoints import Checkpoints
from tests.commands import results_of, stored, train
from tests.own_files import write_labelimg
from tests.runs import ONE_LIST, assert_same_weights, interrupt
from tests.voc_files import obj, write, write_voc, xml

RESUME = {"flags": ["--resume"]}
SGD = ("SOLVER.OPTIMIZER", "SGD", "SOLVER.CLIP_GRADIENTS.ENABLED", False)


@pytest.fixture(autouse=True)
def without_reports(data, finished_run, monkeypatch):
    """A page takes longer than the rest of such a run."""
    for module in (job, publishing):
        monkeypatch.setattr(module, "write_report", lambda *_: None)


def names(folder):
    return sorted(path.relative_to(folder) for path in folder.rglob("*"))


def before_call(monkeypatch, owner, name, action):
    call = getattr(owner, name)

    def preceded(*args, **options):
        action(*args)
        return call(*args, **options)

    monkeypatch.setattr(owner, name, preceded)


def test_a_kill_before_any_file_takes_its_name_loses_nothing(tmp_path, monkeypatch):
    run, crashes = tmp_path / "run", {}

    def note_what_a_kill_would_leave(_, target):
        crashes[target.relative_to(run)] = shutil.copytree(run, tmp_path / str(len(crashes)))

    with monkeypatch.context() as patch:
        before_call(patch, Path, "replace", note_what_a_kill_would_leave)
        assert train(run, *ONE_LIST) == 0
    assert {path.suffix for path in crashes} == {".yaml", ".pth", ".json", ".npz"}
    for name, folder in crashes.items():
        assert train(folder, *ONE_LIST, **RESUME) == 0, name
        assert_same_weights(folder, run)
        assert (names(folder), results_of(folder)) == (names(run), results_of(run)), name


def test_a_signal_during_a_phases_last_save_is_not_missed(tmp_path, monkeypatch, capsys):
    before_call(monkeypatch, Checkpoints, "save", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert train(tmp_path) == 128 + signal.SIGTERM
    assert "saved at step 3 of search" in capsys.readouterr().err


def test_a_signal_is_not_taken_for_the_fault_of_a_file(tmp_path, monkeypatch, capsys):
    def terminate(*_):
        if signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:  # the job has begun
            signal.raise_signal(signal.SIGTERM)

    interrupt(monkeypatch, "search", 0, terminate)
    opts = ("DATASETS.TEST", write_labelimg(tmp_path / "night", 2, ["boat"]))
    opts += ("DATASETS.TRAIN", opts[1])
    train(tmp_path / "run", *opts)
    capsys.readouterr()
    before_call(monkeypatch, torch, "load", terminate)
    assert train(tmp_path / "run", *opts, **RESUME) == 128 + signal.SIGTERM
    output, message = capsys.readouterr()
    assert "corrupt" not in output
    assert message.endswith("stopped; to go on, repeat the command with --resume\n")


@pytest.mark.parametrize(
    ("owner", "name"), [(os, "fsync"), (Path, "open")], ids=["save", "metrics"]
)
def test_a_full_disk_leaves_the_last_checkpoint_and_says_so(
    owner, name, finished_run, tmp_path, monkeypatch, capsys
):
    def fail(file, *_):
        if owner is os or file.name == "metrics.json":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    opts = (*ONE_LIST, "SOLVER.CHECKPOINT_PERIOD", 1)
    with monkeypatch.context() as patch:
        interrupt(patch, "retrain", 1, lambda _: before_call(patch, owner, name, fail))
        assert train(tmp_path, *opts) == 1
    assert "No space left on device. The last checkpoint is intact" in capsys.readouterr().err
    assert names(tmp_path / "retrain") == [Path("metrics.json"), Path("step_0000001.pth")]
    assert train(tmp_path, *opts, **RESUME) == 0
    assert "Resuming retrain after step 1" in capsys.readouterr().out
    assert_same_weights(tmp_path, finished_run)


@pytest.mark.parametrize("name", ["model_final.pth", "results.json"])
def test_a_finished_runs_damaged_file_is_made_again(name, finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run, tmp_path / "run")
    os.truncate(run / name, 100)
    assert train(run, **RESUME) == 0
    assert ("model_final.pth: corrupt" in capsys.readouterr().out) == name.endswith(".pth")
    assert_same_weights(run, finished_run)
    assert results_of(run) == results_of(finished_run)


def test_a_damaged_model_with_no_checkpoint_costs_no_results(finished_run, tmp_path, capsys):
    run = shutil.copytree(finished_run, tmp_path / "run", ignore=shutil.ignore_patterns("step_*"))
    os.truncate(run / "model_final.pth", 100)
    assert train(run, **RESUME) == 1
    assert "model_final.pth: corrupt" in capsys.readouterr().err
    assert results_of(run) == results_of(finished_run)


def test_a_finished_search_does_not_need_its_checkpoint(
    finished_run, tmp_path, monkeypatch, capsys
):
    interrupt(monkeypatch, "retrain", 0, lambda _: signal.raise_signal(signal.SIGTERM))
    train(tmp_path, *ONE_LIST)
    os.truncate(tmp_path / "search/step_0000003.pth", 100)
    capsys.readouterr()
    assert train(tmp_path, *ONE_LIST, **RESUME) == 0
    assert "Phase search" not in capsys.readouterr().out
    assert_same_weights(tmp_path, finished_run)


def test_names_are_printed_in_an_ascii_locale(tmp_path, monkeypatch):
    day = write_voc(tmp_path / "día", {"a": xml(obj("bouée"))})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "ascii"))
    assert main(["check", str(day)]) == 0
    for _ in range(2):  # the second finds it finished
        assert train(tmp_path / "run", "DATASETS.TRAIN", day, "DATASETS.TEST", day, **RESUME) == 0
    sys.stdout.flush()
    assert printed.getvalue().count(rb"bou\xe9e") == 3


def test_at_most_two_checkpoints_are_kept(tmp_path, monkeypatch):
    kept = []
    interrupt(monkeypatch, "search", 4, lambda t: kept.extend(sorted(t.folder.glob("*.pth"))))
    assert train(tmp_path, *ONE_LIST, "SEARCH.MAX_ITER", 5, "SOLVER.CHECKPOINT_PERIOD", 1) == 0
    assert [path.name for path in kept] == ["step_0000003.pth", "step_0000004.pth"]


@pytest.mark.parametrize("weight", [0, 0.01, 0.1, 1, 2, 5, 10])
def test_every_lambda_of_table_5_stays_finite_with_and_without_objects(weight, tmp_path):
    day = write_labelimg(tmp_path / "day", 2)
    write(day / "1.xml", xml())
    opts = ("DATASETS.TRAIN", day, "DATALOADER.FILTER_EMPTY_ANNOTATIONS", False, *SGD)
    opts += ("SOLVER.IMS_PER_BATCH", 1, "SOLVER.BASE_LR", 0.02, "SOLVER.CHECKPOINT_PERIOD", 1)
    opts += ("INPUT.MIN_SIZE_TRAIN", 64, "MODEL.G_LOSS.WEIGHT", weight)
    assert train(tmp_path / "run", *opts) == 0
    for phase in ("search", "retrain"):
        lines = (tmp_path / "run" / phase / "metrics.json").read_text().splitlines()
        steps = [json.loads(line) for line in lines]
        assert {step["loss_rpn_loc"] == 0 for step in steps} == {True, False}
        assert all(math.isfinite(step["total_loss"] + step["grad_norm"]) for step in steps)
    assert all(value.isfinite().all() for value in stored(tmp_path / "run")["model"].values())


@pytest.mark.parametrize(
    "opts",
    [
        ("MODEL.RESNETS.NORM", "RN"),
        ("MODEL.PROPOSAL_GENERATOR.NAME", "RPN"),
        ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "giou"),
    ],
    ids=lambda opts: opts[1],
)
def test_whichever_part_meets_a_divergence_it_is_one_line(opts, tmp_path, capsys):
    opts += (*SGD, "SOLVER.BASE_LR", 1e12, "SEARCH.MAX_ITER", 6, "SOLVER.CHECKPOINT_PERIOD", 1)
    assert train(tmp_path, *opts) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert all(part in message for part in ("search diverged at step", "loss_cls", ".jpg"))
    for path in tmp_path.rglob("*.pth"):
        assert all(value.isfinite().all() for value in torch.load(path)["model"].values())


def test_statistics_that_overflow_under_a_finite_loss_are_not_saved(tmp_path, monkeypatch, capsys):
    name = "backbone.bottom_up.stem.conv1.norm.running_var"
    interrupt(monkeypatch, "search", 2, lambda t: t.model.get_buffer(name).fill_(math.inf))
    assert train(tmp_path) == 1
    message = capsys.readouterr().err
    assert "at step 3 (weights are not finite; last losses: loss_" in message and ".jpg" in message
    assert not list(tmp_path.rglob("*.pth"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_from_a_windows_archive_need_not_be_utf8(tmp_path):
    for path in list(write_labelimg(tmp_path / "day", 2).iterdir()):
        path.rename(path.with_name(os.fsdecode(b"caf\xe9") + path.name))
    assert train(tmp_path / "run", "DATASETS.TRAIN", tmp_path / "day") == 0
