import math
import pickle

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import register_pascal_voc
from detectron2.evaluation import PascalVOCDetectionEvaluator, print_csv_format
from detectron2.structures import Boxes, BoxMode, Instances
from detectron2.utils import comm
from hypothesis import given, settings
from hypothesis import strategies as st

from gnas import VOCEvaluator, register_voc
from gnas.engine.launch import leave
from tests.voc_files import obj, write_voc, xml

CLASSES = ("bus", "car", "traffic-light")


def output(boxes, scores, classes):
    instances = Instances(
        (40, 60),
        pred_boxes=Boxes(torch.tensor(np.array(boxes)).reshape(-1, 4)),
        scores=torch.tensor(scores, dtype=torch.float32),
        pred_classes=torch.tensor(classes, dtype=torch.int64),
    )
    return {"instances": instances}


def score(evaluator, outputs):
    evaluator.reset()
    for image_id, found in outputs.items():
        evaluator.process([{"image_id": image_id}], [found])
    return evaluator.evaluate()


def crowded_scenes(folder, seed, ties=False):
    """Writes a dataset that Detectron2 can read, and returns detections that it does not round."""
    rng = np.random.default_rng(seed)
    scores = (
        rng.integers(3, size=(20, 15)) / 4 if ties else rng.permutation(300).reshape(20, 15) / 1e3
    )
    files, outputs = {}, {}
    for index in range(20):
        corners = rng.integers(0, 20, (5, 2))
        boxes = np.hstack([corners, corners + rng.integers(4, 20, (5, 2))])
        classes = rng.integers(3, size=5)
        fields = "<pose/><truncated>0</truncated><difficult>{:d}</difficult>"
        objects = [
            obj(CLASSES[k], np.add(box, (1, 1, 0, 0)), fields.format(int(rng.random() < 0.2)))
            for k, box in zip(classes, boxes, strict=True)
        ]
        files[f"i{index}"] = xml(*objects[: rng.integers(6)])
        near = rng.integers(5, size=15)
        moved = boxes[near] + rng.integers(-3, 4, (15, 4)) / 2
        outputs[f"i{index}"] = output(moved, scores[index], (classes[near] + (near == 0)) % 3)
    write_voc(folder, files)
    return outputs


def registered(folder):
    register_voc(str(folder), folder, "train", CLASSES)
    return str(folder)


@pytest.mark.parametrize("seed", range(3))
def test_it_agrees_with_detectron2_in_both_forms_of_ap(tmp_path, seed):
    outputs = crowded_scenes(tmp_path, seed)
    theirs = {}
    for year in (2007, 2012):
        register_pascal_voc(name := f"{tmp_path}{year}", str(tmp_path), "train", year, CLASSES)
        theirs[year] = score(PascalVOCDetectionEvaluator(name), outputs)["bbox"]
        ours = score(VOCEvaluator(name), outputs)["bbox"]
        assert {key: ours[key] for key in theirs[year]} == pytest.approx(theirs[year])

    name = registered(tmp_path)
    ours = score(VOCEvaluator(name), outputs)["bbox"]
    assert 0 < ours["AP75"] < ours["AP50"] < 100
    assert ours["AP"] == pytest.approx(
        score(PascalVOCDetectionEvaluator(name), outputs)["bbox"]["AP"]
    )
    assert ours["AP50_area"] == pytest.approx(theirs[2012]["AP50"])


def test_classes_are_scored_apart_and_one_without_boxes_is_left_out(tmp_path):
    difficult = obj("traffic-light", extra="<difficult>1</difficult>")
    write_voc(tmp_path, {"a": xml(obj("bus"), obj(), difficult), "b": xml(obj()), "c": xml()})
    outputs = {"a": output([[10, 5, 30, 25]] * 3, [0.9] * 3, [0, 1, 2]), "b": output([], [], [])}
    result = score(VOCEvaluator(registered(tmp_path)), outputs)
    half = 100 * 6 / 11
    assert result["bbox"] == pytest.approx(
        dict.fromkeys(("AP", "AP50", "AP75"), (100 + half) / 2)
        | {"AP50_area": 75, "AP50-bus": 100, "AP50-car": half}
        | {"AP50_area-bus": 100, "AP50_area-car": 50}
    )
    assert {type(value) for value in result["bbox"].values()} == {float}
    assert result["counts"] == {
        "images": 3,
        "boxes-bus": 1,
        "boxes-car": 2,
        "boxes-traffic-light": 0,
    }
    print_csv_format(result)


def test_no_detections_score_zero_and_no_boxes_score_nothing(tmp_path):
    evaluator = VOCEvaluator(registered(write_voc(tmp_path / "car")))
    assert score(evaluator, {"a": output([[10, 5, 30, 25]], [1], [1])})["bbox"]["AP"] == 100
    assert score(evaluator, {})["bbox"]["AP"] == 0
    evaluator = VOCEvaluator(registered(write_voc(tmp_path / "empty", {"a": xml()})))
    assert math.isnan(score(evaluator, {"a": output([[0, 0, 5, 5]], [1], [0])})["bbox"]["AP50"])


def test_a_dataset_in_cocos_terms_needs_no_folder(tmp_path):
    thing = {"category_id": 0, "bbox": [10, 5, 20, 20], "bbox_mode": BoxMode.XYWH_ABS}
    crowd = {**thing, "bbox": [40, 0, 9, 9], "iscrowd": 1}
    DatasetCatalog.register(str(tmp_path), lambda: [{"image_id": 7, "annotations": [thing, crowd]}])
    MetadataCatalog.get(str(tmp_path)).thing_classes = ["boat"]
    outputs = {7: output([[10, 5, 30, 25]], [0.5], [0])}
    assert score(VOCEvaluator(str(tmp_path)), outputs)["bbox"]["AP"] == 100


@settings(max_examples=15)
@given(seed=st.integers(0, 2**31), order=st.permutations(range(20)))
def test_ap_follows_from_the_ranking_alone_and_the_labels_themselves_score_100(
    tmp_path_factory, seed, order
):
    folder = tmp_path_factory.mktemp("scenes")
    outputs = crowded_scenes(folder, seed, ties=True)
    evaluator = VOCEvaluator(registered(folder))
    expected = score(evaluator, outputs)
    assert 0 <= expected["bbox"]["AP75"] <= expected["bbox"]["AP50"] <= 100
    for found in outputs.values():
        found["instances"].scores = found["instances"].scores.square() / 2
    assert score(evaluator, {f"i{index}": outputs[f"i{index}"] for index in order}) == expected

    labels = {}
    for record in DatasetCatalog.get(str(folder)):
        boxes, classes = (
            [o[key] for o in record["annotations"]] for key in ("bbox", "category_id")
        )
        labels[record["image_id"]] = output(boxes, [1] * len(boxes), classes)
    assert score(evaluator, labels)["bbox"]["AP"] == pytest.approx(100)


def score_a_share(rank, folder, outputs):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    # Backwards, and with one image in both shares, as a sampler that pads would have it.
    share = dict([*list(outputs.items())[rank::2], next(iter(outputs.items()))][::-1])
    result = score(VOCEvaluator(registered(folder)), share)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(result))
    comm.synchronize()
    leave(0)


def test_tied_scores_give_one_result_however_the_images_are_shared_out(tmp_path):
    outputs = crowded_scenes(tmp_path, seed=0, ties=True)
    torch.multiprocessing.spawn(score_a_share, (tmp_path, outputs), nprocs=2)
    first, second = (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in (0, 1))
    assert first == score(VOCEvaluator(registered(tmp_path)), outputs)
    assert second is None
