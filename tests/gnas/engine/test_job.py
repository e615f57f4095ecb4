"""`gnas train` from end to end, at three steps a phase."""

import json
import shutil
import signal

import pytest
import torch
from filelock import FileLock

from gnas.cli import main
from gnas.modeling.norms import TWO_DOMAIN_NORMS
from gnas.nas.genotype import dumps, load_genotype, random_genotype
from tests.commands import results_of, stored, train
from tests.runs import ONE_LIST, assert_same_weights, interrupt, snapshot

pytestmark = pytest.mark.usefixtures("data")


def test_a_run_searches_retrains_and_scores_five_domains(finished_run):
    results, model = results_of(finished_run), stored(finished_run)
    assert results["protocol"] == "source-only"
    assert len(results["domains"]) == 5
    assert len(results["targets"]) == 4
    assert model["genotype"] == load_genotype(finished_run / "genotype.json")
    assert (model["format_version"], len(model["class_names"])) == (2, 7)
    assert not any("alphas" in name for name in model["model"])

    log = (finished_run / "log.txt").read_text()
    for expected in ("search 3/3", "retrain 3/3", " left", "entropy 2.07", "target mean"):
        assert expected in log
    first, last = map(json.loads, (finished_run / "search/metrics.json").read_text().splitlines())
    assert "loss_g" in last
    assert first["alphas"] != last["alphas"]


def test_a_finished_run_is_never_changed(finished_run, capsys):
    before = snapshot(finished_run)
    assert train(finished_run) == 1
    assert "already holds a run" in capsys.readouterr().err
    assert train(finished_run, flags=["--resume"]) == 0
    assert "target mean" in capsys.readouterr().out
    assert train(finished_run, "SOLVER.BASE_LR", 0.5, flags=["--resume"]) == 1
    assert "SOLVER.BASE_LR from 0.002 to 0.5" in capsys.readouterr().err
    assert snapshot(finished_run) == before


@pytest.mark.parametrize(
    ("phase", "number"), [("search", signal.SIGINT), ("retrain", signal.SIGTERM)]
)
def test_a_signal_saves_and_resuming_gives_the_unbroken_runs_weights(
    phase, number, finished_run, tmp_path, monkeypatch, capsys
):
    interrupt(monkeypatch, phase, 1, lambda _: signal.raise_signal(number))
    assert train(tmp_path, *ONE_LIST) == 128 + number
    assert f"saved at step 2 of {phase}" in capsys.readouterr().err
    assert train(tmp_path, *ONE_LIST, flags=["--resume"]) == 0
    assert f"Resuming {phase} after step 2" in capsys.readouterr().out
    assert_same_weights(tmp_path, finished_run)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(
    finished_run, tmp_path, monkeypatch, capsys
):
    opts = (*ONE_LIST, "SOLVER.CHECKPOINT_PERIOD", 1)
    interrupt(monkeypatch, "retrain", 1, lambda _: signal.raise_signal(signal.SIGTERM))
    train(tmp_path, *opts)
    newest = tmp_path / "retrain/step_0000002.pth"
    content = bytearray(newest.read_bytes())
    content[len(content) // 2] ^= 1
    newest.write_bytes(content)

    assert train(tmp_path, *opts, flags=["--resume"]) == 0
    assert "step_0000002.pth: corrupt" in capsys.readouterr().out
    assert_same_weights(tmp_path, finished_run)
    lines = (tmp_path / "retrain/metrics.json").read_text().splitlines()
    assert [json.loads(line)["iteration"] for line in lines] == [1, 2, 3]
    assert [path.name for path in tmp_path.glob("retrain/*.pth")] == ["step_0000003.pth"]


def test_a_random_seed_is_kept_for_resuming(tmp_path, monkeypatch, capsys):
    interrupt(monkeypatch, "search", 0, lambda _: signal.raise_signal(signal.SIGTERM))
    train(tmp_path, *ONE_LIST, "SEED", -1, flags=["--resume"])
    output = capsys.readouterr().out
    assert "starting at step 0" in output
    assert train(tmp_path, *ONE_LIST, "SEED", -1, flags=["--resume"]) == 0
    assert f"with seed {results_of(tmp_path)['seed']}\n" in output


def test_divergence_names_the_step_and_images_and_saves_nothing(tmp_path, monkeypatch, capsys):
    def poison(trainer):
        trainer.parameters[0].register_hook(lambda grad: grad * float("nan"))

    interrupt(monkeypatch, "search", 1, poison)
    assert train(tmp_path) == 1
    message = capsys.readouterr().err
    assert "search diverged at step 2" in message
    assert ".jpg" in message
    assert not list(tmp_path.rglob("*.pth"))


def test_a_later_search_continues_from_the_last_detector(tmp_path, monkeypatch):
    name, seen = "backbone.bottom_up.stem.conv1.weight", []
    interrupt(
        monkeypatch, "search_2", 0, lambda t: seen.append(t.model.get_parameter(name).clone())
    )
    assert train(tmp_path, *ONE_LIST, "SEARCH.ROUNDS", 2) == 0
    retrained = torch.load(tmp_path / "retrain/step_0000003.pth")["model"]
    assert torch.equal(seen[0], retrained[name])
    last = torch.load(tmp_path / "retrain_2/step_0000003.pth")["model"]
    assert torch.equal(stored(tmp_path)["model"][name], last[name])
    assert stored(tmp_path)["genotype"] == load_genotype(tmp_path / "search_2/genotype.json")


def test_a_genotype_skips_the_search(finished_run, tmp_path):
    assert train(tmp_path, *ONE_LIST, "MODEL.GNAS.GENOTYPE", finished_run / "genotype.json") == 0
    assert not (tmp_path / "search").exists()
    assert_same_weights(tmp_path, finished_run)


@pytest.mark.parametrize(
    "opts",
    [
        ("MODEL.ROI_BOX_HEAD.NAME", "AuthorsCellHead"),
        ("MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead", "SOLVER.OPTIMIZER", "SGD"),
        ("MODEL.G_LOSS.FORM", "printed", "SOLVER.AMP.ENABLED", False),
        ("MODEL.ROI_BOX_HEAD.POOLER_RESOLUTION", 4, "SOLVER.CHECKPOINT_PERIOD", 0),
        ("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.PROPOSAL_GENERATOR.NAME", "RPN"),
        ("INPUT.MIN_BOX_AREA", 550),
    ],
    ids=lambda opts: str(opts[1]),
)
def test_variants_train(opts, tmp_path):
    assert train(tmp_path, *ONE_LIST, *opts) == 0
    assert results_of(tmp_path)["target_mean"]["AP50"] >= 0


def test_scoring_needs_the_model_alone_and_only_some_domains(
    finished_run, scenes, tmp_path, monkeypatch, capsys
):
    shutil.copytree(scenes / "dusk_rainy", tmp_path / "data/dusk_rainy")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path / "data"))
    weights = shutil.copy(finished_run / "model_final.pth", tmp_path / "mine.pth")
    assert train(tmp_path / "out", "MODEL.WEIGHTS", weights, flags=["--eval-only"]) == 0
    assert "daytime_clear, daytime_foggy, night_sunny, night_rainy" in capsys.readouterr().out
    results, dusk = results_of(tmp_path / "out"), results_of(finished_run)["domains"]["dusk_rainy"]
    assert results["domains"] == {"dusk_rainy": dusk}
    assert results["target_mean"]["AP50"] == dusk["AP50"]


def test_scoring_beside_a_run_leaves_its_results(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    weights = str(run / "model_final.pth")
    assert main(["train", "--eval-only", "MODEL.WEIGHTS", weights, *ONE_LIST]) == 0
    assert results_of(run) == results_of(finished_run)
    assert list(results_of(run / "eval")["domains"]) == ["night_rainy"]


@pytest.mark.parametrize("norm", TWO_DOMAIN_NORMS)
def test_with_no_target_images_a_two_domain_norm_is_source_only(norm, tmp_path):
    assert (
        train(tmp_path, *ONE_LIST, "MODEL.RESNETS.NORM", norm, "MODEL.BACKBONE.FREEZE_AT", 2) == 0
    )
    assert results_of(tmp_path)["protocol"] == "source-only"
    assert stored(tmp_path)["model"]["backbone.bottom_up.res3.0.conv1.norm.running_mean"].any()


def test_adaptation_reads_no_label_and_says_what_it_saw(scenes, tmp_path, monkeypatch):
    data = shutil.copytree(scenes, tmp_path / "data")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(data))
    for labels in data.glob("night_sunny/**/*.xml"):
        labels.write_text("not to be read")
    copy = tmp_path / "plain folder"
    copy.mkdir()
    shutil.copy(next(data.glob("night_rainy/**/*.jpg")), copy / "renamed.jpg")

    opts = (*ONE_LIST, "MODEL.RESNETS.NORM", "RN", "MODEL.DANN.WEIGHT", 1)
    opts += ("MODEL.DANN.IN_FEATURES", "res3", "DATASETS.UNLABELLED")
    assert train(tmp_path / "run", *opts, ["night_sunny_train", str(copy)]) == 0
    results = results_of(tmp_path / "run")
    assert results["protocol"] == "adaptation"
    assert results["adapted_on_scored_images"] == {"night_rainy": 1}
    assert "adapted on 1 of the images that night_rainy" in results["notes"][0]
    assert "loss_dann" in (tmp_path / "run/search/metrics.json").read_text()

    # Nor does training on from that model make it source-only.
    checkpoint = tmp_path / "run/retrain/step_0000003.pth"
    weights = ("MODEL.WEIGHTS", checkpoint, "MODEL.GNAS.GENOTYPE", "random")
    assert train(tmp_path / "on", *ONE_LIST, "MODEL.RESNETS.NORM", "RN", *weights) == 0
    assert results_of(tmp_path / "on")["protocol"] == "adaptation"


class RunsCode:
    def __reduce__(self):
        return print, ("ran",)


@pytest.mark.parametrize(
    ("flags", "opts", "cause"),
    [
        (["--config-file", "nope.yaml"], [], "no config nope.yaml"),
        ([], ["SOLVER.MAXITER", 3], "unknown key SOLVER.MAXITER"),
        ([], ["SEED"], "SEED has no value"),
        ([], ["--resume"], "put --resume before"),
        ([], ["DATASETS.TRAIN", "nope_train"], "nope_train"),
        ([], ["DATASETS.TEST", "night_rainy_tset"], "night_rainy_tset"),
        ([], ["MODEL.GNAS.GENOTYPE", "{tmp}/junk"], "junk: not a valid genotype"),
        ([], ["MODEL.GNAS.GENOTYPE", "absent.json"], "absent.json: cannot read"),
        ([], ["MODEL.WEIGHTS", "absent.pth"], "absent.pth is neither"),
        ([], ["MODEL.WEIGHTS", "{tmp}/junk"], "junk: corrupt"),
        ([], ["MODEL.WEIGHTS", "{tmp}/code.pth"], "code.pth: not a PyTorch file of tensors"),
        ([], ["MODEL.WEIGHTS", "{tmp}/other.pth"], "other.pth does not fit"),
        (["--eval-only"], [], "--eval-only needs a trained model"),
        (["--eval-only"], ["MODEL.WEIGHTS", "timm/resnet18"], "--eval-only needs a trained model"),
        (["--eval-only"], ["MODEL.WEIGHTS", "{tmp}/other.pth"], "not a trained detector"),
        (["--eval-only"], ["MODEL.WEIGHTS", "{model}", "MODEL.GNAS.CHANNELS", 6], "does not fit"),
        (
            ["--eval-only", "--config-file", "faster_rcnn_mini.yaml"],
            ["MODEL.WEIGHTS", "{model}"],
            "its head is CellHead",
        ),
        (["--num-gpus", "64"], ["MODEL.DEVICE", "cuda"], "64 GPU(s) asked for"),
        (["--num-gpus", "3"], [], "multiple of 3"),
        (["--num-machines", "2"], [], "--dist-url"),
        ([], ["SEARCH.ROUNDS", 0], "SEARCH.ROUNDS must be above 0"),
        ([], ["MODEL.RESNETS.NORM", "RM"], "must be one of BN"),
        ([], ["MODEL.RESNETS.DEPTH", 19], "no model that can be built"),
        ([], ["MODEL.RESNETS.NORM", "RN", "MODEL.RN.FIXED_GATE", 2], "[0, 1]"),
        ([], ["MODEL.ROI_HEADS.NAME", "StandardROIHeads"], "G_LOSS.WEIGHT needs GNASROIHeads"),
        ([], ["MODEL.RPN.PRE_NMS_TOPK_TEST", -1], "must be above 0"),
        ([], ["MODEL.PIXEL_MEAN", 0], "takes three values"),
        ([], ["MODEL.META_ARCHITECTURE", "RetinaNet"], "must be one of"),
        ([], ["MODEL.ANCHOR_GENERATOR.SIZES", "[a]"], "SIZES must be above 0"),
        ([], ["DATASETS.UNLABELLED", "nope"], "DATASETS.UNLABELLED: no dataset nope"),
        ([], ["INPUT.CROP.ENABLED", True], "not supported"),
        ([], ["DATASETS.UNLABELLED", "{tmp}", "MODEL.RESNETS.NORM", "GN"], "nothing would learn"),
        ([], ["OUTPUT_DIR", "{tmp}/junk/run"], "Not a directory"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_one_line_before_any_work(flags, opts, cause, finished_run, tmp_path, capsys):
    (tmp_path / "junk").write_text("junk")
    torch.save({"weight": torch.ones(1)}, tmp_path / "other.pth")
    torch.save({"model": RunsCode()}, tmp_path / "code.pth")
    opts = [str(opt).format(tmp=tmp_path, model=finished_run / "model_final.pth") for opt in opts]
    assert train(tmp_path / "run", *opts, flags=flags) == 1
    output, message = capsys.readouterr()
    assert cause in message
    assert (output, message.count("\n")) == ("", 1)
    assert not (tmp_path / "run").exists()


def test_no_data_says_where_it_looked(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    assert train(tmp_path / "run") == 1
    message = capsys.readouterr().err
    assert str(tmp_path) in message
    assert "DETECTRON2_DATASETS" in message


def test_two_runs_cannot_share_a_folder(tmp_path, capsys):
    with FileLock(tmp_path / ".lock"):
        assert train(tmp_path) == 1
    assert "in use by another run" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["config.yaml", "results.json", "report.html", "genotype.json"])
def test_a_users_own_file_is_not_replaced(name, tmp_path, capsys):
    (tmp_path / name).write_text("mine")
    assert train(tmp_path, flags=["--resume"]) == 1
    assert name in capsys.readouterr().err
    assert snapshot(tmp_path) == {tmp_path / name: b"mine"}


def test_resuming_notices_an_edited_genotype(tmp_path, monkeypatch, capsys):
    opts = ("MODEL.GNAS.GENOTYPE", tmp_path / "cells.json")
    opts[1].write_text(dumps(random_genotype(0)))
    interrupt(monkeypatch, "retrain", 0, lambda _: signal.raise_signal(signal.SIGTERM))
    train(tmp_path / "run", *opts)
    opts[1].write_text(dumps(random_genotype(1)))
    assert train(tmp_path / "run", *opts, flags=["--resume"]) == 1
    assert "cells.json is no longer the same" in capsys.readouterr().err


def test_scoring_replaces_no_file_of_the_users(finished_run, tmp_path, capsys):
    (tmp_path / "results.json").write_text("mine")
    weights = ("MODEL.WEIGHTS", finished_run / "model_final.pth")
    assert train(tmp_path, *weights, flags=["--eval-only"]) == 1
    assert "would replace" in capsys.readouterr().err
    assert snapshot(tmp_path) == {tmp_path / "results.json": b"mine"}


def test_resuming_notices_other_data(scenes, tmp_path, monkeypatch, capsys):
    data = shutil.copytree(scenes, tmp_path / "data")
    images = next(data.glob("daytime_clear/**/train.txt"))
    images.write_text("\n".join(images.read_text().split()[1:]))
    interrupt(monkeypatch, "search", 0, lambda _: signal.raise_signal(signal.SIGTERM))
    train(tmp_path / "run")
    monkeypatch.setenv("DETECTRON2_DATASETS", str(data))
    assert train(tmp_path / "run", flags=["--resume"]) == 1
    assert "training data has changed" in capsys.readouterr().err


def test_a_domain_whose_labels_are_behind_the_weights_is_never_a_target(scenes, tmp_path):
    scored = ("DATASETS.TEST", "[daytime_clear_test, night_sunny_train, night_rainy_train]")
    opts = (*scored, "MODEL.GNAS.GENOTYPE", "random")
    by_path = next(scenes.glob("daytime_clear/**/train.txt"))
    assert train(tmp_path / "a", *opts, "DATASETS.TRAIN", by_path) == 0
    assert results_of(tmp_path / "a")["targets"] == ["night_sunny", "night_rainy"]

    assert train(tmp_path / "b", *opts, "DATASETS.TRAIN", "night_sunny_train") == 0
    assert train(tmp_path / "c", *opts, "MODEL.WEIGHTS", tmp_path / "b/model_final.pth") == 0
    assert results_of(tmp_path / "c")["targets"] == ["night_rainy"]
