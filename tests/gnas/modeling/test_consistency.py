import pytest
import torch
from detectron2.modeling import build_model
from torch.distributions import Categorical, kl_divergence

import gnas
from gnas.modeling.consistency import consistency_loss
from tests.detectors import SMALL, batch, losses_of


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_is_kl_from_the_image_to_its_twin_plus_smooth_l1(seed):
    torch.manual_seed(seed)
    logits, deltas = 3 * torch.randn(10, 8), torch.randn(10, 4)
    kl = kl_divergence(Categorical(logits=logits[:5]), Categorical(logits=logits[5:]))
    gap = (deltas[:5] - deltas[5:]).abs()
    expected = kl.mean() + torch.where(gap < 1, gap**2 / 2, gap - 0.5).mean()
    torch.testing.assert_close(consistency_loss(logits, deltas), expected)


def test_without_rois_the_loss_is_zero():
    assert consistency_loss(torch.empty(0, 8), torch.empty(0, 4)) == 0


def test_twins_share_their_rois_so_that_only_a_corruption_parts_them():
    def loss(weight, change):
        torch.manual_seed(0)
        opts = [*SMALL, "MODEL.CONSISTENCY.WEIGHT", weight]
        model, images = build_model(gnas.load_config("gnas_demo.yaml", opts)), batch(objects=1)
        twins = [image | {"image": change(image["image"])} for image in images]
        return losses_of(model, images + twins)["loss_consistency"].item()

    assert loss(1, torch.clone) == pytest.approx(0, abs=1e-7)
    assert loss(1, torch.sqrt) > 1e-4
    assert loss(3, torch.sqrt) == pytest.approx(3 * loss(1, torch.sqrt))
