import csv
import os
import shutil
import signal
import subprocess
import sys

import pytest
import timm
import torch
from safetensors.torch import save_file

from recipnorm import TwoDomainNorm
from recipnorm.adaptation import job
from recipnorm.adaptation.classifier import Classifier
from recipnorm.adaptation.scores import score
from recipnorm.adaptation.settings import METHOD_NAMES, NORM_NAMES, Recipe
from recipnorm.adaptation.trainer import Learner
from recipnorm.cli import main
from recipnorm.common.errors import UserError
from recipnorm.common.storage import locked
from tests.pages import page_of
from tests.recipnorm.adaptation.domain_files import (
    COLOURS,
    after_step,
    arguments,
    results_of,
    same_weights,
    train,
    write_domain,
)

# BA³US has the most state to lose: class weights, and a batch that shrinks.
RESUMABLE = "--method", "ba3us", "--checkpoint-period", "1", "--resume"


@pytest.fixture(scope="module")
def unbroken(domains, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert train(domains, folder, *RESUMABLE) == 0
    return folder


def stop_at(step, root, folder, number=signal.SIGTERM):
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, step, lambda _: signal.raise_signal(number))
        assert train(root, folder, *RESUMABLE) == 128 + number


def predictions_of(folder):
    with (folder / "predictions.csv").open(encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("norm", NORM_NAMES)
@pytest.mark.parametrize("method", METHOD_NAMES)
def test_every_method_and_norm_leaves_a_plain_model(domains, tmp_path, method, norm):
    options = "--method", method, "--norm", norm, "--steps", "2", "--precision", "float32"
    assert train(domains, tmp_path, *options) == 0
    model, rows = Classifier.load(tmp_path / "model_final.pth"), predictions_of(tmp_path)
    assert not any(isinstance(module, TwoDomainNorm) for module in model.modules())
    confidences, _ = model.predict(row["path"] for row in rows).max(1)
    assert confidences.tolist() == pytest.approx([float(r["confidence"]) for r in rows], abs=1e-3)
    results = results_of(tmp_path)
    right = sum(row["prediction"] == row["label"] for row in rows)
    assert results["accuracy"] == pytest.approx(100 * right / 12)
    assert (results["protocol"] == "source-only") == ((method, norm) == ("source-only", "bn"))


def test_adapting_learns_a_dark_target_and_reports_it(root, tmp_path):
    for domain in "day", "night":
        (root / domain / "mug").rename(root / domain / "=<b>mug")
    assert train(root, tmp_path, "--steps", "30", "--eval-period", "10", "--report") == 0
    results, page = results_of(tmp_path), page_of(tmp_path)
    assert results["accuracy"] > 90 and results["analyses"]["lowest_gate"] < 1
    assert [entry["step"] for entry in results["history"]] == [10, 20, 30]
    titles = {"Target accuracy, %", "By domain", "By class", "Gates of the mean"}
    assert titles <= {image["alt"] for image in page.all("img")}
    assert f"A-distance{results['analyses']['a_distance']:.2f}" in page.text
    assert "=<b>mug" in [row[0] for row in page.rows]
    assert predictions_of(tmp_path)[0]["label"] == "'=<b>mug"


def test_target_labels_change_no_weight_and_are_not_needed(root, unbroken, tmp_path):
    assert train(root, tmp_path, *RESUMABLE, "--unlabelled", "--report") == 0
    assert same_weights(tmp_path, unbroken)
    assert results_of(tmp_path)["accuracy"] is None and "no labels" in page_of(tmp_path).text
    assert {row["prediction"] for row in predictions_of(tmp_path)} <= {*COLOURS}


@pytest.mark.parametrize("norm", ["bn", "rn"])
def test_only_source_only_batchnorm_is_blind_to_the_target(domains, tmp_path, norm):
    options = "--method", "source-only", "--norm", norm
    for target in "dusk", "night":
        assert train(domains, tmp_path / target, *options, target=target) == 0
    assert same_weights(tmp_path / "dusk", tmp_path / "night") == (norm == "bn")


def test_the_ablations_reach_the_layers_and_the_optimizer(domains, tmp_path):
    assert train(domains, tmp_path / "a", "--fixed-gate", "1") == 0
    assert train(domains, tmp_path / "b", "--norm", "DomainBN") == 0
    assert same_weights(tmp_path / "a", tmp_path / "b")
    options = {"compensation": False, "distance": "l1", "group_size": 2}
    for decay in True, False:
        recipe = Recipe(backbone="test_resnet", weights="none", gate_decay=decay, **options)
        learner = Learner(recipe, "ab", torch.device("cpu"))
        layer = learner.model.bottleneck[1]
        assert options.items() <= vars(layer).items()
        groups = {
            p: (g["base_lr"], g["weight_decay"])
            for g in learner.optimizer.param_groups
            for p in g["params"]
        }
        assert groups[layer.gate] == (0.01, 0.001 * decay)
        assert groups[learner.model.backbone.bn1.weight] == (0.001, 0.001)


def test_mean_class_accuracy_is_recall_over_the_classes_present():
    scores = score(torch.eye(3)[[0, 0, 0, 0, 2]], [0, 0, 0, 0, 1], "abc")
    assert (scores["accuracy"], scores["mean_class_accuracy"]) == (80, 50)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_resuming_ends_as_if_unbroken(root, unbroken, tmp_path, number, capsys):
    stop_at(3, root, tmp_path, number)
    assert "saved at step 3; to go on, repeat the command with --resume" in capsys.readouterr().err
    assert len(list(tmp_path.glob("checkpoints/*"))) == 2
    (tmp_path / ".model_final.pth.7.partial").write_bytes(b"half")
    assert train(root.rename(root.with_name("moved")), tmp_path, *RESUMABLE) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert same_weights(tmp_path, unbroken) and not list(tmp_path.glob(".*.partial"))
    assert results_of(tmp_path)["history"] == results_of(unbroken)["history"]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(domains, unbroken, tmp_path, capsys):
    stop_at(2, domains, tmp_path)
    os.truncate(max(tmp_path.glob("checkpoints/*")), 1000)
    assert train(domains, tmp_path, *RESUMABLE) == 0
    said = capsys.readouterr().out
    assert "corrupt" in said and "Resuming after step 1" in said
    assert same_weights(tmp_path, unbroken)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_is_one_line_and_keeps_the_last_checkpoint(domains, unbroken, tmp_path, capsys):
    def fill_disk(_):
        (tmp_path / f"checkpoints/.step_0000003.pth.{os.getpid()}.partial").symlink_to("/dev/full")

    (tmp_path / "log.txt").symlink_to("/dev/full")
    with pytest.MonkeyPatch.context() as patch:
        after_step(patch, 3, fill_disk)
        assert train(domains, tmp_path, *RESUMABLE) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert line.endswith("step_0000003.pth: cannot be written: No space left on device")
    assert train(domains, tmp_path, *RESUMABLE) == 0
    assert "Resuming after step 2" in capsys.readouterr().out and same_weights(tmp_path, unbroken)


def test_a_stop_after_the_last_step_loses_nothing(domains, unbroken, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(job, "score", lambda *_: signal.raise_signal(signal.SIGTERM))
        assert train(domains, tmp_path, *RESUMABLE) == 128 + signal.SIGTERM
    assert train(domains, tmp_path, *RESUMABLE) == 0
    assert "Resuming after step 4" in capsys.readouterr().out
    assert results_of(tmp_path) == results_of(unbroken)


@pytest.mark.parametrize("name", ["results.json", "model_final.pth", "report.html"])
def test_a_lost_file_comes_back_without_training(name, domains, unbroken, tmp_path, monkeypatch):
    folder = shutil.copytree(unbroken, tmp_path / "run")
    monkeypatch.setattr(Learner, "learn", None)
    if name != "report.html":
        (folder / name).write_text("{")
    words = [word for word in arguments(domains, folder, *RESUMABLE) if word != "--no-report"]
    assert main(words if name == "report.html" else [*words, "--no-report"]) == 0
    assert (folder / name).stat().st_size > 100
    assert same_weights(folder, unbroken)


def test_a_model_without_its_checkpoint_is_never_trained_over(domains, unbroken, tmp_path, capsys):
    folder = shutil.copytree(unbroken, tmp_path / "run", ignore=lambda *_: ["checkpoints"])
    (folder / "results.json").write_text("{")
    assert train(domains, folder, *RESUMABLE) == 1
    assert "no checkpoint" in capsys.readouterr().err


def test_a_finished_run_is_never_changed(domains, unbroken, capsys):
    def state():
        return {path: path.stat().st_mtime_ns for path in unbroken.glob("[!.]*")}

    before = state()
    assert train(domains, unbroken, *RESUMABLE) == 0
    assert train(domains, unbroken, *RESUMABLE[:-1]) == 1
    assert train(domains, unbroken, *RESUMABLE, "--lr", "0.5", target="dusk") == 1
    errors = capsys.readouterr().err
    assert "pass --resume" in errors and "--lr from 0.001 to 0.5; --target has other" in errors
    assert state() == before and "starting at step 0" in (unbroken / "log.txt").read_text("utf-8")


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        ("head.bias", "diverged at step 3 (losses: classes nan"),
        ("backbone.bn1.running_var", "not finite"),
    ],
)
def test_nothing_that_is_not_finite_is_saved(domains, tmp_path, monkeypatch, capsys, tensor, cause):
    after_step(monkeypatch, 2, lambda learner: learner.model.state_dict()[tensor].fill_(torch.nan))
    assert train(domains, tmp_path, "--checkpoint-period", "3") == 1
    assert cause in capsys.readouterr().err and not list(tmp_path.rglob("*.pth"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--backbone", "resnet0"], "timm has no model named resnet0"),
        (["--backbone", "resnet18.wrong"], "cannot build resnet18.wrong"),
        (["--weights", "gone.pth"], "gone.pth is not a file"),
        (["--weights", __file__], "corrupt, or not a PyTorch file"),
        (["--norm", "bn", "--fixed-gate", "1"], "--fixed-gate has no effect without rn"),
        (["--group-size", "7"], "do not divide into groups of 7"),
        (["--target-classes", "cup"], "lacks: cup"),
        (["--first-classes", "4"], "only 3 classes"),
        (["--device", "tpu"], "this machine has cpu"),
    ],
)
def test_a_mistake_is_one_line_before_any_work(domains, tmp_path, options, cause, capsys):
    assert train(domains, tmp_path, *options) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line and not list(tmp_path.glob("[!.]*"))


def test_a_folder_in_use_or_with_a_users_file_is_refused(domains, tmp_path, capsys):
    with locked(tmp_path):
        assert train(domains, tmp_path) == 1
    (tmp_path / "results.json").write_text("mine")
    assert train(domains, tmp_path, "--resume") == 1
    in_use, taken = capsys.readouterr().err.splitlines()
    assert "in use by another run" in in_use and "would replace" in taken
    assert (tmp_path / "results.json").read_text() == "mine"


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_keeps_its_bytes(root, tmp_path):
    shutil.copy(root / "night/mug/0.png", root / "night/mug" / os.fsdecode(b"caf\xe9.png"))
    assert train(root, tmp_path) == 0
    assert all(os.access(row["path"], os.R_OK) for row in predictions_of(tmp_path))


@pytest.mark.parametrize(("name", "save"), [("a.pth", torch.save), ("a.safetensors", save_file)])
def test_the_backbone_can_start_from_a_file(tmp_path, name, save):
    theirs = timm.create_model("test_resnet")
    save(theirs.state_dict(), tmp_path / name)
    model = Classifier("test_resnet", "ab", 32, str(tmp_path / name))
    assert torch.equal(model.backbone.layer1[0].conv1.weight, theirs.layer1[0].conv1.weight)
    with pytest.raises(UserError, match="cannot build test_resnet with --weights"):
        save({"conv1.weight": torch.zeros(1)}, tmp_path / name)
        Classifier("test_resnet", "ab", 32, str(tmp_path / name))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format_version": 2}, "later format"),
        ({"model": {}}, "not a classifier"),
        ({"recipe": print}, "tensors and builtins"),
    ],
)
def test_a_model_file_of_another_kind_is_refused(unbroken, tmp_path, change, cause):
    torch.save(torch.load(unbroken / "model_final.pth") | change, tmp_path / "a.pth")
    with pytest.raises(UserError, match=cause):
        Classifier.load(tmp_path / "a.pth")


def test_a_transformer_and_a_target_of_one_image_train(root, tmp_path):
    write_domain(root / "one", count=1, colours={"mug": COLOURS["mug"]})
    options = "--backbone", "test_vit", "--report"
    assert train(root, tmp_path, *options, target="one") == 0
    assert list(results_of(tmp_path)["analyses"]["stages"]) == ["bottleneck"]


def test_help_needs_no_torch_and_training_no_detectron2(domains, tmp_path):
    for blocked, words in (
        (["torch"], ["--help"]),
        (["detectron2", "gnas"], arguments(domains, tmp_path)),
    ):
        code = (
            f"import runpy, sys; sys.modules.update(dict.fromkeys({blocked}));"
            "runpy.run_module('recipnorm', run_name='__main__')"
        )
        subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)
    assert results_of(tmp_path)["protocol"] == "adaptation"
