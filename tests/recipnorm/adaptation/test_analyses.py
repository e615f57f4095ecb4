import numpy as np
import pytest
import torch

from recipnorm import DomainBN
from recipnorm.adaptation import analyses
from recipnorm.adaptation.classifier import Classifier
from recipnorm.adaptation.settings import Recipe

LABELS = np.arange(400) % 2


def features(*signals):
    noise = np.random.default_rng(0).normal(size=(400, 16))
    noise[:, : len(signals)] += 20 * np.array(signals).T
    return noise


def test_a_distance_runs_from_alike_to_apart():
    assert analyses.a_distance(analyses.Sample(features(LABELS), None)) < 0.2
    assert analyses.a_distance(analyses.Sample(features(np.arange(400) < 200), None)) == 2


def test_joint_error_is_the_sum_of_both_domains_errors():
    assert analyses.joint_error(analyses.Sample(features(LABELS), LABELS)) == 0
    wrong = np.where(np.arange(400) < 40, 1 - LABELS, LABELS)  # a fifth of the source
    assert analyses.joint_error(analyses.Sample(features(LABELS), wrong)) == pytest.approx(20)


def test_nearest_channels_of_a_small_case():
    norm = DomainBN(3, eps=0)
    norm.source_running_mean.copy_(torch.tensor([0.0, 1.0, 5.0]))
    norm.running_mean.copy_(torch.tensor([0.5, 8.0, 3.0]))
    norm.running_var.fill_(4)  # so the target's are 0.25, 4 and 1.5
    expected = {"nearest_distance": 1.75, "twin_distance": 6.75, "twin_share": 100 / 3}
    assert analyses.nearest_channels(norm) == pytest.approx(expected | {"channels": 3})


def test_a_resnets_stages_are_its_layers():
    model = Classifier.for_training(Recipe(backbone="resnet10t", weights="none"), "ab")
    stages = analyses.stages(model)
    assert list(stages) == ["1/2", "1/4", "1/8", "1/16", "1/32", "bottleneck"]
    assert stages["1/2"][-1] is model.backbone.bn1
    assert set(stages["1/16"]) <= set(model.backbone.layer3.modules()) and len(stages["1/16"]) == 3


@pytest.mark.parametrize("norm", ["rn", "dsbn", "transnorm"])
def test_source_images_are_seen_with_the_sources_statistics(norm):
    torch.manual_seed(0)
    model = Classifier.for_training(Recipe(norm=norm, backbone="test_resnet", weights="none"), "ab")
    for name, value in model.state_dict().items():
        if name.endswith("source_bias"):
            value.normal_()
    for norms in analyses.stages(model).values():
        for layer in norms:
            layer.momentum = 1.0
    images = torch.rand(2, 128, 3, 16, 16) * torch.tensor([255, 50]).view(2, 1, 1, 1, 1)
    in_training = model.features(images.flatten(0, 1)).detach()[:128]
    seen, _ = analyses.for_source(model).infer([images[0]])
    assert (seen - in_training).abs().mean() < 0.05 * in_training.abs().mean()
