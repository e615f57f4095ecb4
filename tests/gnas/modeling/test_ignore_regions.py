import pytest
import torch
from detectron2.modeling import build_model
from detectron2.structures import Boxes, pairwise_ioa

from gnas import load_config
from gnas.config import PACKAGED
from gnas.data.loader import TrainingBatches
from gnas.data.own import read_labelled
from tests.detectors import SMALL, batch, losses_of
from tests.voc_files import obj, write_voc, xml


@pytest.mark.parametrize("path", sorted(PACKAGED.glob("*.yaml")), ids=lambda path: path.stem)
def test_packaged_config_trains_on_boxes_of_any_size(path):
    assert load_config(path).INPUT.MIN_BOX_AREA == 0


def test_loader_turns_crowds_and_small_boxes_into_ignore_boxes(tmp_path):
    boxes = [(11, 6, 30, 25), (1, 1, 4, 4), (31, 1, 60, 40)]
    [record] = read_labelled(write_voc(tmp_path, {"a": xml(*(obj(box=b) for b in boxes))})).records
    record["annotations"][2]["iscrowd"] = True
    opts = ["INPUT.MIN_SIZE_TRAIN", 40, "INPUT.MIN_BOX_AREA", 20, "INPUT.RANDOM_FLIP", "none"]
    sample = TrainingBatches(load_config("gnas_mini.yaml", opts), [record], [0])[0][0]
    assert sample["instances"].gt_boxes.tensor.tolist() == [[10, 5, 30, 25]]
    assert sample["ignore_boxes"].tensor.tolist() == [[0, 0, 4, 4], [30, 0, 60, 40]]


@pytest.mark.parametrize("has_ignore_boxes", [True, False])
def test_no_background_is_sampled_inside_ignore_boxes(has_ignore_boxes, monkeypatch):
    torch.manual_seed(0)
    opts = [*SMALL, "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 64]
    model, crowd = (
        build_model(load_config("gnas_demo.yaml", opts)),
        Boxes(torch.tensor([[0.0, 0, 70, 64]])),
    )
    rpn, heads = model.proposal_generator, model.roi_heads
    sample_anchors, sample_rois, negatives = (
        rpn.sample_anchors,
        heads.label_and_sample_proposals,
        {},
    )

    def record_anchors(anchors, *args):
        index, labels, targets = sample_anchors(anchors, *args)
        assert (labels == 1).any()  # the object inside the crowd is still trained on
        negatives["anchors"] = anchors[index[labels == 0]]
        return index, labels, targets

    def record_rois(*args):
        rois = sample_rois(*args)
        assert (rois[0].gt_classes == 0).any()
        negatives["rois"] = rois[0].proposal_boxes[rois[0].gt_classes == heads.num_classes]
        return rois

    monkeypatch.setattr(rpn, "sample_anchors", record_anchors)
    monkeypatch.setattr(heads, "label_and_sample_proposals", record_rois)
    extra = {"ignore_boxes": crowd} if has_ignore_boxes else {}
    losses_of(model, [sample | extra for sample in batch(objects=1)])
    for name in ("anchors", "rois"):
        assert (pairwise_ioa(crowd, negatives[name]) > 0.5).any() != has_ignore_boxes
