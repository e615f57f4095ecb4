"""Each faster module against the stock one that it stands in for."""

import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_resnet_backbone
from detectron2.modeling.poolers import ROIPooler
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances, pairwise_iou
from detectron2.utils.events import EventStorage
from hypothesis import given, settings
from hypothesis import strategies as st

from gnas import get_norm, load_config
from gnas.modeling.backbone import build_gnas_resnet_backbone
from gnas.modeling.pooler import MatrixROIPooler
from gnas.modeling.rpn import SparseRPN

STRIDES = {"p2": 4, "p3": 8, "p4": 16, "p5": 32, "p6": 64}
SIZE = (64, 128)


def pyramid(channels, size=SIZE):
    return {
        name: torch.randn(2, channels, size[0] // stride, size[1] // stride)
        .contiguous(memory_format=torch.channels_last)
        .requires_grad_()
        for name, stride in STRIDES.items()
    }


def random_boxes(count, size, low=0.0):
    start = (torch.rand(count, 2) + low) * torch.tensor(size[::-1]) * 0.8
    return Boxes(torch.cat([start, start + 1 + torch.rand(count, 2) ** 2 * size[0]], dim=1))


@settings(max_examples=20)
@given(st.integers(0, 999), st.sampled_from([0, 2]), st.sampled_from([1, 4, 7]), st.integers(1, 4))
def test_pooler_is_roialign(seed, sampling_ratio, side, levels):
    torch.manual_seed(seed)
    size = (512, 768)
    features = list(pyramid(3, size).values())[:levels]
    boxes = [random_boxes(count, size, low=-0.1) for count in (seed % 3 * 10, 9)]
    arguments = side, [1 / s for s in STRIDES.values()][:levels], sampling_ratio, "ROIAlignV2"
    grad = torch.randn(sum(map(len, boxes)), 3, side, side)
    outcomes = []
    for pooler in (MatrixROIPooler(*arguments), ROIPooler(*arguments)):
        y = pooler(features, boxes)
        outcomes.append((y, torch.autograd.grad(y, features, grad, materialize_grads=True)))
    torch.testing.assert_close(*outcomes, atol=3e-4, rtol=0)


@pytest.mark.parametrize("kind", ["ROIAlignV2", "ROIAlign"])
def test_half_precision_does_not_move_the_boxes(kind):
    features = [torch.randn(1, 2, 128, 256).bfloat16()]
    boxes = [Boxes(torch.tensor([[901.3, 401.7, 913.1, 411.2]]))]
    with torch.autocast("cpu", torch.bfloat16):
        pooled = MatrixROIPooler(7, [1 / 4], 0, kind)(features, boxes)
    exact = ROIPooler(7, [1 / 4], 0, kind)([features[0].float()], boxes)
    torch.testing.assert_close(pooled, exact, atol=3e-4, rtol=0)


def test_pooler_takes_no_boxes():
    pooled = MatrixROIPooler(7, [1 / 4], 0, "ROIAlignV2")([torch.ones(1, 2, 8, 8)], [Boxes([])])
    assert pooled.shape == (0, 2, 7, 7)


def rpns(*opts):
    torch.manual_seed(0)
    cfg = load_config("faster_rcnn_mini.yaml", opts)
    shapes = {name: ShapeSpec(channels=6, stride=stride) for name, stride in STRIDES.items()}
    sparse, stock = SparseRPN(cfg, shapes), RPN(cfg, shapes)
    for parameter in sparse.parameters():
        parameter.data.normal_(std=0.1)
    stock.load_state_dict(sparse.state_dict())
    return sparse, stock


@pytest.mark.parametrize("objects", [(3, 5), (0, 2), (0, 0)])
@pytest.mark.parametrize("boundary", [-1, 0])
def test_sparse_rpn_has_the_losses_gradients_and_proposals_of_rpn(objects, boundary):
    # With room for every anchor, nothing is left to chance.
    both = rpns("MODEL.RPN.BATCH_SIZE_PER_IMAGE", 9999, "MODEL.RPN.BOUNDARY_THRESH", boundary)
    features, images = pyramid(6), ImageList(torch.empty(2, 3, *SIZE), [SIZE, (60, 100)])
    truth = [Instances(SIZE, gt_boxes=random_boxes(count, SIZE)) for count in objects]
    outcomes = []
    for rpn in both:
        with EventStorage():
            proposals, losses = rpn(images, features, truth)
        grads = torch.autograd.grad(sum(losses.values()), [*rpn.parameters(), *features.values()])
        # Sorted, since equal scores may come in either order.
        boxes = [p.proposal_boxes.tensor.unique(dim=0) for p in proposals]
        outcomes.append((losses, grads, boxes))
    torch.testing.assert_close(*outcomes, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("objects", [1, 40])
def test_anchors_are_sampled_in_detectron2s_proportions(objects):
    sparse, stock = rpns("MODEL.RPN.BATCH_SIZE_PER_IMAGE", 32)
    anchors = Boxes.cat(sparse.anchor_generator(list(pyramid(6).values())))
    truth = Instances(SIZE, gt_boxes=random_boxes(objects, SIZE))
    _, every_label = stock.anchor_matcher(pairwise_iou(truth.gt_boxes, anchors))

    index, labels, _ = sparse.sample_anchors(anchors, truth)
    assert len(index.unique()) == 32
    assert torch.equal(labels, every_label[index])
    assert (labels == 1).sum() == min(16, (every_label == 1).sum())
    assert (labels >= 0).all()
    assert not torch.equal(index, sparse.sample_anchors(anchors, truth)[0])


def test_the_rpn_losses_read_no_value_on_the_host():
    sparse, _ = rpns()
    levels = list(pyramid(6).values())
    anchors = Boxes(Boxes.cat(sparse.anchor_generator(levels)).tensor.to("meta"))
    truth = [Instances(SIZE, gt_boxes=random_boxes(2, SIZE)).to("meta")] * 2
    ignore_boxes = [instances.gt_boxes for instances in truth]
    losses = sparse.to("meta")._sampled_losses(
        [x.to("meta") for x in levels], anchors, truth, ignore_boxes
    )
    assert all(loss.is_meta for loss in losses.values())


def test_group_norm_is_torchs():
    ours = get_norm("GN", 64).double()
    torch.nn.init.normal_(ours.weight)
    stock = torch.nn.GroupNorm(32, 64).double()
    stock.load_state_dict(ours.state_dict())
    x = (3 + torch.randn(2, 5, 6, 64, dtype=torch.float64)).permute(0, 3, 1, 2).requires_grad_()
    grad = torch.randn(x.shape, dtype=torch.float64)
    torch.testing.assert_close(
        *[(y := m(x), torch.autograd.grad(y, [x, *m.parameters()], grad)) for m in (ours, stock)]
    )


@pytest.mark.parametrize("norm", ["FrozenBN", "FrozenStatsBN"])
def test_folded_norms_are_batchnorm_in_evaluation_mode(norm):
    torch.manual_seed(0)
    opts = ["MODEL.RESNETS.OUT_FEATURES", ["res3"], "MODEL.RESNETS.NORM"]
    rgb = ShapeSpec(channels=3)
    stock = build_resnet_backbone(load_config("gnas_demo.yaml", [*opts, "BN"]), rgb).double().eval()
    ours = build_gnas_resnet_backbone(load_config("gnas_demo.yaml", [*opts, norm]), rgb).double()
    for name, value in stock.state_dict().items():
        if ".norm." in name and value.is_floating_point():
            value.uniform_(0.5, 1.5)
    ours.load_state_dict(stock.state_dict(), strict=False)

    x = torch.randn(1, 3, 128, 192, dtype=torch.float64)  # large enough to fold some, not all
    y, y_stock = ours.train()(x)["res3"], stock(x)["res3"]
    torch.testing.assert_close(y, y_stock)
    (y.sum() + y_stock.sum()).backward()
    grads = {name: parameter.grad for name, parameter in ours.named_parameters()}
    assert ("stem.conv1.norm.weight" in grads) == (norm == "FrozenStatsBN")
    torch.testing.assert_close(grads, {name: stock.get_parameter(name).grad for name in grads})
