"""Jobs whose data or initial weights overlap, move, change or differ from the config."""

import json
import shutil
import signal
from pathlib import Path

import pytest
import torch
from PIL import Image

from gnas import Detector, load_config
from gnas.cli import main
from gnas.engine import job, publishing
from gnas.engine.datasets import find_datasets
from gnas.engine.phase import PhaseTrainer
from tests.commands import results_of, stored, train
from tests.own_files import write_labelimg
from tests.runs import assert_same_weights, interrupt
from tests.voc_files import obj, write, xml

RUN, RESUME = Path("run"), {"flags": ["--resume"]}
SMALL_IMAGES = ("INPUT.MIN_SIZE_TRAIN", 64, "INPUT.MIN_SIZE_TEST", 64)
DATA = ("DATASETS.TRAIN", "day", "DATASETS.TEST", "night", "SEED", 0, *SMALL_IMAGES)
FORMAT_1_KEYS = {"model", "config", "genotype", "class_names", "trained_on", "adapted_on"}
FORMAT_1_KEYS |= {"training_fingerprint", "step", "optimizer", "average", "scaler", "metrics_bytes"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_labelimg(Path("day"), 4, ["boat", "buoy"])
    write_labelimg(Path("night"), 4, ["boat", "buoy"], seed=1)
    for module in (job, publishing):
        monkeypatch.setattr(module, "write_report", lambda *_: None)


def evaluate(*opts, model="run/model_final.pth", flags=("--overwrite",)):
    return main(["train", "--eval-only", *flags, "MODEL.WEIGHTS", str(model), *opts])


def change_pixels(path):
    Image.open(path).point(lambda value: value // 2).save(path)


def stop_training(monkeypatch, phase, *opts):
    interrupt(monkeypatch, phase, 0, lambda _: signal.raise_signal(signal.SIGUSR1))
    assert train(RUN, *DATA, *opts) == 128 + signal.SIGUSR1


def test_training_images_in_test_data_are_found_by_content(capsys):
    shutil.copytree("day", "copy")
    Image.open("copy/0.jpg").save("copy/0.png")
    Path("copy/0.jpg").unlink()
    for suffix in ("jpg", "xml"):
        shutil.copy(f"day/0.{suffix}", f"night/leak.{suffix}")
    assert train(RUN, *DATA, "DATASETS.TEST", "[copy, day/, night]") == 0
    assert "1 of the 5 images of night are training images" in capsys.readouterr().out
    shutil.rmtree("day")
    assert evaluate("DATASETS.TEST", "[copy, night]") == 0
    for results in (results_of(RUN), results_of(RUN / "eval")):
        assert results["targets"] == ["night"]
        assert [results["domains"][d]["training_images"] for d in ("copy", "night")] == [4, 1]


def test_dataset_named_like_the_benchmark_source_is_a_target():
    Path("night").rename(name := "daytime_clear_2025_fog")
    assert train(RUN, *DATA, "DATASETS.TEST", name) == 0
    assert results_of(RUN)["targets"] == [name]


@pytest.mark.parametrize(
    ("opts", "cause"),
    [
        (["DATASETS.TEST", "[night, night/]"], "the same images and labels"),
        (["INPUT.MIN_SIZE_TRAIN", 16], "raise INPUT.MIN_SIZE_TRAIN, INPUT.MAX_SIZE_TRAIN, or"),
        (["INPUT.MAX_SIZE_TEST", 24], "raise INPUT.MIN_SIZE_TEST, INPUT.MAX_SIZE_TEST, or"),
        (["INPUT.MIN_BOX_AREA", 2000], "too small to detect"),
        (["MODEL.ROI_HEADS.NMS_THRESH_TEST", 50], "must be in (0, 1], but is 50"),
        (["MODEL.RPN.POSITIVE_FRACTION", 25], "must be in (0, 1]"),
        (["MODEL.RPN.IOU_THRESHOLDS", "[30, 70]"], "must be in (0, 1]"),
        (["MODEL.PIXEL_STD", "[0.229, 0.224, 0.225]"], "pixels of 0 to 255"),
        (["TEST.DETECTIONS_PER_IMAGE", 0], "must be above 0"),
        (["INPUT.PIXEL_RANGE", "[9, 1]"], "LOW < HIGH"),
        (["DATASETS.BOX_CONVENTIONS", "dya=xyxy"], "dya is not a dataset of this run"),
    ],
)
def test_invalid_input_is_rejected_before_training(opts, cause, capsys):
    assert train(RUN, *DATA, *opts) == 1
    assert cause in capsys.readouterr().err and not RUN.exists()


def test_only_paper_configs_filter_images_without_objects():
    write(Path("day/0.xml"), xml())
    mini, paper = (
        find_datasets(load_config(name, ["DATASETS.TRAIN", "day"]), training=True)
        for name in ("gnas_mini.yaml", "gnas_search.yaml")
    )
    assert (len(mini.train), len(paper.train)) == (4, 3)
    assert paper.describe_omissions()[-1].endswith("FILTER_EMPTY_ANNOTATIONS: 1")


def test_detection_limit_follows_dense_data():
    boxes = [(x, y, x + 4, y + 4) for x in range(1, 92, 6) for y in range(1, 60, 6)]
    write(Path("day/0.xml"), xml(*(obj("boat", box) for box in boxes)))
    assert train(RUN, *DATA, "INPUT.MIN_SIZE_TEST", 256) == 0
    assert results_of(RUN)["domains"]["night"]["max_detections"] == 300
    detectors = [
        Detector.load(RUN / "model_final.pth", threshold=0, max_detections=limit)
        for limit in (None, 100, 7)
    ]
    automatic, *explicit = (len(detector("day/0.jpg")) for detector in detectors)
    assert automatic > len(boxes) and explicit == [100, 7]


def test_evaluation_applies_class_selection_and_rejects_misspelling(capsys):
    write_labelimg(Path("day"), 4)
    assert train(RUN, *DATA, "DATASETS.CLASSES", "[boat, buoy]") == 0
    assert evaluate("DATASETS.TEST", "day") == 0  # the crane was left out in training too
    assert evaluate("DATASETS.TEST", "night", "DATASETS.CLASSES", "[boat]") == 0
    night = results_of(RUN / "eval")["domains"]["night"]
    assert (
        night["classes"]["buoy"]["boxes"] == 0 and night["AP50"] == night["classes"]["boat"]["AP50"]
    )
    for name, opts in ("float", []), ("bouy", ["DATASETS.CLASSES", "[boat]"]):
        write(Path("night/0.xml"), xml(obj(name)))
        assert evaluate("DATASETS.TEST", "night", *opts) == 1
        assert f"class '{name}'" in capsys.readouterr().err
        assert evaluate("DATASETS.TEST", "night", "DATASETS.IGNORED_CLASSES", name, *opts) == 0


def test_evaluation_from_another_directory(tmp_path, monkeypatch, capsys):
    write_labelimg(Path("val"), 2, ["boat"], seed=2)
    assert train(RUN, *DATA, "DATASETS.SOURCE_TEST", "val") == 0
    monkeypatch.chdir(write_labelimg(tmp_path / "elsewhere/fog", 1, ["boat"], seed=3).parent)
    model, output = tmp_path / "run/model_final.pth", tmp_path / "run/eval"
    assert evaluate(model=model, flags=()) == 0
    assert (results_of(output)["sources"], results_of(output)["targets"]) == (["val"], ["night"])
    assert evaluate("DATASETS.TEST", "[../val, fog]", model=model) == 0
    assert results_of(output)["targets"] == ["fog"]
    shutil.rmtree(tmp_path / "val")
    assert evaluate("DATASETS.TEST", "fog", model=model, flags=()) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert evaluate("DATASETS.TEST", "fog", model=model) == 0
    assert list(results_of(output)["domains"]) == ["fog"]


@pytest.mark.parametrize("stage", ["search", "between phases", "finished"])
def test_resume_rejects_changed_pixels(stage, monkeypatch, capsys):
    if stage == "finished":
        assert train(RUN, *DATA) == 0
    else:
        stop_training(monkeypatch, "search" if stage == "search" else "retrain")
        shutil.rmtree(RUN / "retrain", ignore_errors=True)
    change_pixels("day/2.jpg")
    assert train(RUN, *DATA, **RESUME) == 1
    assert "training data has changed" in capsys.readouterr().err


def test_resume_accepts_moved_data_and_smaller_test_batch(monkeypatch, capsys):
    assert train(Path("expected"), *DATA) == 0
    stop_training(monkeypatch, "retrain")
    Path("day").rename("moved")
    opts = (*DATA, "DATASETS.TRAIN", Path("moved").absolute(), "TEST.IMS_PER_BATCH", 1)
    assert train(RUN, *opts, **RESUME) == 0
    assert_same_weights(RUN, Path("expected"))
    Path("night").rename("dark")
    assert train(RUN, *opts, "DATASETS.TEST", "dark", **RESUME) == 0
    change_pixels("dark/0.jpg")
    assert train(RUN, *opts, "DATASETS.TEST", "dark", **RESUME) == 1
    assert "evaluation data has changed" in capsys.readouterr().err


def test_resume_keeps_unreadable_checkpoints(monkeypatch, capsys):
    stop_training(monkeypatch, "retrain")
    path = RUN / "retrain/step_0000001.pth"
    path.unlink()
    path.symlink_to("unmounted")
    assert train(RUN, *DATA, **RESUME) == 1
    assert f"{path}: cannot be read: No such file" in capsys.readouterr().err
    assert sorted(p.name for p in path.parent.iterdir()) == ["metrics.json", path.name]


def test_format_1_run_with_narrow_authors_head_resumes_and_loads(monkeypatch):
    head, prefix = ("MODEL.ROI_BOX_HEAD.NAME", "AuthorsCellHead"), "MODEL.GNAS.AUTHORS_HEAD"
    old_defaults = (f"{prefix}.NODE_CHANNELS", 32, f"{prefix}.CONV_BIAS", True)
    stop_training(monkeypatch, "retrain", *head, *old_defaults, "INPUT.MIN_BOX_AREA", 100)
    for path in RUN.rglob("*.pth"):
        torch.save({k: v for k, v in torch.load(path).items() if k in FORMAT_1_KEYS}, path)
    lines = (RUN / "config.yaml").read_text().splitlines(keepends=True)
    new_keys = ("AUTHORS_HEAD", "NODE_CHANNELS", "CONV_BIAS")
    write(RUN / "config.yaml", "".join(x for x in lines if not x.strip().startswith(new_keys)))
    assert train(RUN, *DATA, *head, **RESUME) == 0
    assert results_of(RUN)["training_version"] == 1

    file = {key: value for key, value in stored(RUN).items() if key in FORMAT_1_KEYS}
    file["config"] = {k: v for k, v in file["config"].items() if not k.startswith(prefix)}
    torch.save(file | {"format_version": 1}, "old.pth")
    conv = Detector.load("old.pth").model.roi_heads.box_head.conv
    assert conv.in_channels == 256 and conv.bias is not None


@pytest.mark.parametrize("is_agnostic", [True, False])
def test_fine_tuning_matches_predictor_rows_by_class_name(is_agnostic, monkeypatch):
    opts = (*DATA, "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", is_agnostic)
    assert train(RUN, *opts) == 0
    write_labelimg(Path("new"), 2, ["buoy", "crane"], seed=4)
    write(Path("new/1.xml"), xml(obj("dock")))
    monkeypatch.setattr(PhaseTrainer, "train", lambda *_: None)  # the model file has the start
    opts += ("DATASETS.TRAIN", "new", "DATASETS.TEST", "()", "SEED", 1)
    assert train(Path("tuned"), *opts, "MODEL.WEIGHTS", RUN / "model_final.pth") == 0
    parent, child = stored(RUN), stored(Path("tuned"))
    assert child["genotype"] == parent["genotype"] and not Path("tuned/search").exists()
    for name, actual in child["model"].items():
        expected = parent["model"][name]
        if "cls_score" in name:  # buoy and the background
            assert not torch.equal(actual[1], expected[0]) and not torch.equal(
                actual[1], expected[1]
            )
            actual, expected = actual[[0, 3]], expected[[1, 2]]
        elif "bbox_pred" in name and not is_agnostic:
            actual, expected = actual[:4], expected[4:]
        assert torch.equal(actual, expected), name


def test_weights_with_other_conventions_are_rejected(capsys):
    conventions = ("INPUT.FORMAT", "BGR", "MODEL.ANCHOR_GENERATOR.SIZES", "[[12, 28], [40, 64]]")
    assert train(RUN, *DATA, *conventions) == 0
    torch.save({"model": stored(RUN)["model"]}, write(Path("detectron2/model.pth"), b""))
    assert train(Path("tuned"), *DATA, "MODEL.WEIGHTS", "detectron2/model.pth") == 1
    assert "save its training config as" in capsys.readouterr().err
    shutil.copy(RUN / "config.yaml", "detectron2")
    for weights in ("run/model_final.pth", "run/retrain/step_0000003.pth", "detectron2/model.pth"):
        assert train(Path("tuned"), *DATA, "MODEL.WEIGHTS", weights) == 1
        assert "set {} '{}' {} '{}'".format(*conventions) in capsys.readouterr().err
    assert train(Path("tuned"), *DATA, *conventions, "MODEL.WEIGHTS", weights) == 0


@pytest.mark.parametrize("has_image_root", [True, False])
def test_training_on_predictions_reads_original_images(
    has_image_root, tmp_path, monkeypatch, capsys
):
    assert train(RUN, *DATA) == 0
    assert (
        main(["predict", "run/model_final.pth", "night", "--output", "out", "--threshold", "0"])
        == 0
    )
    path = tmp_path / "out/predictions.json"
    if not has_image_root:
        predictions = json.loads(path.read_text())
        del predictions["info"]["image_root"]
        path.write_text(json.dumps(predictions))
    monkeypatch.chdir("out")
    records = find_datasets(load_config("gnas_mini.yaml", ["DATASETS.TRAIN", path]), True).train
    assert {Path(record["file_name"]).parent for record in records} == {tmp_path / "night"}
    opts = (*DATA, "DATASETS.TRAIN", path, "DATASETS.TEST", "../night")
    assert train(RUN, *opts) == 0
    assert (results_of(RUN)["protocol"], results_of(RUN)["targets"]) == ("adaptation", ["night"])
    assert results_of(RUN)["adapted_on_scored_images"] == {"night": 4}
    assert train(Path("rn"), *opts, "MODEL.RESNETS.NORM", "RN", "DATASETS.UNLABELLED", ".") == 1
    assert "has boxes drawn on it" in capsys.readouterr().err


def test_cpu_out_of_memory_is_one_line(monkeypatch, capsys):
    interrupt(monkeypatch, "search", 0, lambda _: torch.empty(2**50))
    assert train(RUN, *DATA) == 1
    [message] = capsys.readouterr().err.splitlines()
    assert "the CPU ran out of memory" in message


def test_initial_model_check_does_not_use_the_gpu(monkeypatch):
    devices, build_model = [], job.build_initial_model

    def record_device(cfg, *args):
        devices.append(cfg.MODEL.DEVICE)
        return build_model(cfg, *args)

    monkeypatch.setattr(job, "build_initial_model", record_device)
    job.check_initial_model(load_config("gnas_demo.yaml", ["MODEL.DEVICE", "cuda"]), ["boat"])
    assert devices == ["cpu"]


def test_training_data_may_have_similar_class_names():
    write(Path("day/0.xml"), xml(obj("boat"), obj("boats")))
    cfg = load_config("gnas_mini.yaml", ["DATASETS.TRAIN", "day", "DATASETS.CLASSES", "[boat]"])
    assert find_datasets(cfg, training=True).dropped_counts == {"boats": 1, "buoy": 3}


def test_evaluation_notes_boxes_too_small_to_detect():
    assert train(RUN, *DATA) == evaluate("INPUT.MIN_SIZE_TEST", "16") == 0
    assert results_of(RUN)["notes"] == []
    assert "too small to detect" in results_of(RUN / "eval")["notes"][0]
