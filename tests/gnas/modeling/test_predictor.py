import pytest
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import FastRCNNOutputLayers
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import EventStorage
from hypothesis import given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from gnas import load_config
from gnas.modeling.g_loss import correct_scores
from gnas.modeling.predictor import GLossPredictor

K = 7
SHAPE = ShapeSpec(channels=16)


def predictor(*opts, kind=GLossPredictor):
    torch.manual_seed(0)
    layers = kind(load_config("gnas_search.yaml", opts), SHAPE)
    for parameter in layers.parameters():
        parameter.data.normal_(std=0.3)
    return layers


def proposals(classes):
    generator = torch.Generator().manual_seed(1)
    start = 50 * torch.rand(len(classes), 2, generator=generator)
    boxes = torch.cat([start, start + 30], dim=1)
    truth = boxes + 5 * torch.rand(len(classes), 4, generator=generator)
    fields = {"proposal_boxes": Boxes(boxes), "gt_classes": torch.tensor(classes).long()}
    if any(c < K for c in classes):
        fields["gt_boxes"] = Boxes(truth)
    return [Instances((100, 100), **fields)]


@pytest.mark.parametrize(
    "opts",
    [
        (),
        ("MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", True),
        ("MODEL.ROI_BOX_HEAD.SMOOTH_L1_BETA", 1, "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT", 2),
        ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE", "giou"),
    ],
)
def test_at_weight_0_it_is_detectron2s(opts):
    opts = ("MODEL.G_LOSS.WEIGHT", 0, *opts)
    x, rois = torch.randn(6, 16), proposals([0, 3, K, 6, K, 3])
    outcomes = []
    for layers in (predictor(*opts), predictor(*opts, kind=FastRCNNOutputLayers)):
        with EventStorage():
            losses = layers.losses(layers(x), rois)
        sum(losses.values()).backward()
        found = layers.inference(layers(x), rois)[0][0]
        grads = [parameter.grad for parameter in layers.parameters()]
        outcomes.append((losses, grads, found.scores, found.pred_boxes.tensor))
    torch.testing.assert_close(*outcomes)


def test_bounded_form_is_its_formula():
    classes = [0, K, 5, K]
    logits, deltas = torch.randn(4, K + 1), 2 * torch.randn(4, 4 * K)
    expected = 0
    for roi, c in enumerate(classes):
        expected += sum(z**2 for z in logits[roi]) / (K + 1) / 2
        if c < K:
            expected -= sum(min(d**2, 1) for d in deltas[roi, 4 * c : 4 * c + 4]) / 4 / 2
    losses = predictor("MODEL.G_LOSS.WEIGHT", 3).losses((logits, deltas), proposals(classes))
    torch.testing.assert_close(losses["loss_g"], 3 * expected / 4)


def test_printed_form_is_equation_7():
    logits, deltas = torch.randn(2, K + 1), 2 * torch.randn(2, 4 * K)
    losses = predictor("MODEL.G_LOSS.FORM", "printed").losses((logits, deltas), proposals([0, K]))
    expected = (logits.norm() ** 2 / 2 - deltas.norm() ** 2 / 2) / 2
    torch.testing.assert_close(losses["loss_g"], expected)


def test_only_the_bounded_form_has_a_minimum():
    predictions = torch.zeros(1, K + 1), torch.full((1, 4 * K), 1e4)

    def total(form):
        layers = predictor("MODEL.G_LOSS.FORM", form, "MODEL.G_LOSS.WEIGHT", 10)
        return sum(layers.losses(predictions, proposals([0])).values())

    assert total("printed") < -1e6 < 0 < total("bounded")


@pytest.mark.parametrize("classes", [[K, K, K], []], ids=["background", "nothing"])
def test_without_foreground_every_parameter_gets_a_finite_gradient(classes):
    layers = predictor()
    losses = layers.losses(layers(torch.randn(len(classes), 16)), proposals(classes))
    sum(losses.values()).backward()
    assert all(loss.isfinite() for loss in losses.values())
    assert all(parameter.grad.isfinite().all() for parameter in layers.parameters())


def test_the_losses_read_no_value_on_the_host():
    """A tensor on the meta device has no values, so reading one raises."""
    layers, rois = predictor().to("meta"), [proposals([0, K])[0].to("meta")]
    predictions = torch.empty(2, K + 1, device="meta"), torch.empty(2, 4 * K, device="meta")
    assert set(layers.losses(predictions, rois)) == {"loss_cls", "loss_box_reg", "loss_g"}


def trained_scores(posterior, penalty):
    """The softmax where cross-entropy to this posterior and ½ penalty ‖z‖² are at their least."""
    z = torch.zeros_like(posterior)
    for _ in range(5000):
        z -= (z.softmax(1) - posterior + penalty * z) / (1 + penalty)
    return z.softmax(1)


@pytest.mark.parametrize("penalty", [0.1 / 8, 1 / 8, 10 / 8, 1])
def test_corrected_scores_recover_the_posterior(penalty):
    truth = torch.tensor([1, 0.9, 0.5, 0.1, 0], dtype=torch.float64)
    posterior = torch.zeros(5, K + 1, dtype=torch.float64)
    posterior[:, 0], posterior[:, K] = truth, 1 - truth
    scores = correct_scores(trained_scores(posterior, penalty), penalty)
    assert scores[0, 0] > 0.99
    assert scores[0, 1:].max() < 0.01
    torch.testing.assert_close(scores[:, 0], truth, atol=0.05, rtol=0)


@given(st.floats(1e-3, 10), st.integers(1, 80))
def test_the_correction_is_strictly_increasing(penalty, classes):
    p = torch.linspace(1e-3, 1 - 1e-3, 500, dtype=torch.float64)[:, None].expand(-1, classes + 1)
    scores = correct_scores(p, penalty / (classes + 1))[:, 0]
    assert (scores.diff() > 0).all()
    assert 0 < scores[0] < scores[-1] < 1


def test_the_default_correction_makes_no_ties_in_float32():
    p = torch.linspace(0, 1, 2000)[:, None].expand(-1, K + 1)
    assert (correct_scores(p, 1 / (K + 1))[:, 0].diff() > 0).all()


def test_the_correction_fades_to_the_identity():
    p = torch.randn(50, K + 1).mul(3).softmax(1)
    assert torch.equal(correct_scores(p, 0), p)
    torch.testing.assert_close(correct_scores(p, 1e-7), p, atol=1e-5, rtol=0)


def test_objectness_scales_the_scores():
    x, rois = torch.randn(3, 16), proposals([0, 1, 2])
    rois[0].objectness_logits = torch.tensor([0.25, 0.81, 1 - 1e-7]).logit()
    plain, scaled = (predictor("TEST.OBJECTNESS_POWER", power) for power in (0, 0.5))
    expected = plain.predict_probs(plain(x), rois)[0] * torch.tensor([[0.5], [0.9], [1]])
    torch.testing.assert_close(scaled.predict_probs(scaled(x), rois)[0], expected)


@pytest.mark.parametrize("agnostic", [False, True])
def test_a_detection_moves_to_the_weighted_mean_of_the_boxes_that_overlap_it(agnostic):
    opts = "MODEL.ROI_BOX_HEAD.CLS_AGNOSTIC_BBOX_REG", agnostic
    plain, voting = predictor(*opts), predictor(*opts, "TEST.VOTE_IOU", 0.4)
    rois = proposals([0] * 40)
    predictions = plain(torch.randn(40, 16))
    [before], [after] = (layers.inference(predictions, rois)[0] for layers in (plain, voting))
    [boxes], [scores] = (
        plain.predict_boxes(predictions, rois),
        plain.predict_probs(predictions, rois),
    )
    assert after.scores.equal(before.scores)
    assert not after.pred_boxes.tensor.equal(before.pred_boxes.tensor)
    for kept, k, voted in zip(
        before.pred_boxes, before.pred_classes, after.pred_boxes, strict=True
    ):
        voters = boxes.view(40, -1, 4)[:, 0 if agnostic else k].clamp(0, 100)
        weights = scores[:, k] * (box_iou(kept[None], voters)[0] > 0.4)
        torch.testing.assert_close(voted, weights @ voters / weights.sum(), atol=1e-3, rtol=0)
