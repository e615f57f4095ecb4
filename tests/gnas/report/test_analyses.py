from types import SimpleNamespace

import numpy as np
import pytest
import torch
from detectron2.modeling.poolers import ROIPooler
from detectron2.structures import Boxes, Instances
from torch import nn

from gnas.data.drawing import draw_detections
from gnas.nas.genotype import random_genotype
from gnas.report.cells import lay_out
from gnas.report.history import read_phases
from gnas.report.probe import grad_cam


def test_grad_cam_of_a_linear_head_on_mean_features_is_the_class_activation_map():
    torch.manual_seed(0)
    pyramid, linear = [torch.randn(1, 6, 16, 16), torch.randn(1, 6, 8, 8)], nn.Linear(6, 3)
    heads = SimpleNamespace(
        box_pooler=ROIPooler(7, [1 / 4, 1 / 8], 2, "ROIAlignV2"),
        box_head=nn.AdaptiveAvgPool2d(1),
        box_predictor=lambda x: (linear(x), None),
    )
    box = Boxes(torch.tensor([[8.0, 8, 30, 40]]))  # small, and so pooled from the finer level
    detection = Instances((64, 64), pred_boxes=box, pred_classes=torch.tensor([1]))
    heat = grad_cam(SimpleNamespace(roi_heads=heads), pyramid, detection, (16, 16))
    cam = torch.einsum("c,chw->hw", linear.weight[1], pyramid[0][0]).relu()
    torch.testing.assert_close(heat, cam / cam.max())


@pytest.mark.parametrize("seed", range(3))
def test_a_cells_graph_has_the_genotypes_edges_and_they_all_point_down(seed):
    nodes = random_genotype(seed)["normal"]
    graph = lay_out(nodes)
    states = [*graph.inputs.values(), *graph.nodes.values()]
    drawn = [(states.index(b.node), b.operation, states.index(b.source)) for b in graph.branches]
    assert sorted(drawn) == sorted((2 + i, *pair) for i, node in enumerate(nodes) for pair in node)
    assert all(b.source[1] < b.node[1] < graph.output[1] for b in graph.branches)


def test_phases_come_in_the_order_that_they_ran(tmp_path):
    names = ["search", "retrain", "search_2", "retrain_2", "search_10"]
    for name in (*names, "eval", "search_2_old"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.json").write_text("{}\n")
    assert list(read_phases(tmp_path)) == names


def test_a_box_is_drawn_where_it_is_and_on_a_copy():
    image = np.zeros((100, 200, 3), np.uint8)
    boxes, classes, scores = np.array([[50.0, 40, 150, 90]]), np.array([0]), np.array([0.9])
    inked = draw_detections(image, boxes, classes, scores, ["car"]).any(2)
    assert not image.any()
    assert np.flatnonzero(inked[70])[[0, -1]].tolist() == [50, 150]
    assert np.flatnonzero(inked[:, 140])[[0, -1]].tolist() == [40, 90]
    assert not inked[50:80, 60:140].any()


def test_a_label_is_not_covered_by_a_weaker_detections():
    image, boxes = (
        np.zeros((100, 200, 3), np.uint8),
        np.array([[60.0, 40, 90, 90], [50, 40, 80, 90]]),
    )
    classes, scores, names = np.array([0, 1]), np.array([0.6, 0.9]), ["omnibus", "car"]
    both = draw_detections(image, boxes, classes, scores, names)
    best = draw_detections(image, boxes[1:], classes[1:], scores[1:], names)
    assert best[:40].any()
    assert (both[:40] == best[:40]).all()
