import numpy as np
import pytest
import timm
import torch
from detectron2.modeling import build_model
from detectron2.utils.events import EventStorage
from torch import nn
from torch.nn import functional as F

import gnas
from gnas.modeling.baselines.isw import InstanceWhitening, SelectiveWhiteningLoss, sensitive_entries
from gnas.modeling.baselines.variants import IBN, VARIANTS
from gnas.modeling.baselines.whitening import IterNorm, SwitchableWhitening, inverse_root
from gnas.modeling.weights import initialize
from tests.detectors import SMALL, batch


def correlated(seed, channels=8):
    torch.manual_seed(seed)
    mixed = F.conv2d(torch.randn(3, channels, 5, 6), torch.randn(channels, channels, 1, 1))
    return (mixed + torch.randn(3, channels, 1, 1)).double()


def randomized(layer):
    for parameter in layer.double().parameters():
        nn.init.normal_(parameter)
    return layer


def moments(x):
    """Of [B, g, H, W], over all but the channels."""
    rows = x.transpose(0, 1).flatten(1)
    return rows.mean(1, keepdim=True), torch.cov(rows, correction=0)


def whitened(image, mean, covariance):
    covariance = covariance + 1e-5 * torch.eye(len(mean), dtype=torch.double)
    p, n = torch.eye(len(mean), dtype=torch.double), covariance / covariance.trace()
    for _ in range(5):
        p = (3 * p - torch.linalg.matrix_power(p, 3) @ n) / 2
    return (p / covariance.trace().sqrt() @ (image.flatten(1) - mean)).view_as(image)


def affine(layer, x):
    return x * layer.weight[:, None, None] + layer.bias[:, None, None]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [IterNorm, SwitchableWhitening])
def test_whitening_follows_its_equations(kind, seed):
    layer, x = randomized(kind(8, group=4)), correlated(seed).requires_grad_()
    own = layer.gate.softmax(1)[:, 1] if kind is SwitchableWhitening else (0, 0)

    def plain(image, group):
        pairs = zip(own, moments(image[None]), moments(group), strict=True)
        return whitened(image, *(w * mine + (1 - w) * shared for w, mine, shared in pairs))

    groups = [torch.stack([plain(image, group) for image in group]) for group in x.split(4, dim=1)]
    expected, y = affine(layer, torch.cat(groups, dim=1)), layer(x)
    torch.testing.assert_close(y, expected)
    leaves, dy = [x, *layer.parameters()], torch.randn_like(y)
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, dy) for out in (y, expected)))

    for _ in range(200):  # until the running statistics are this batch's
        layer(x.detach())
    torch.testing.assert_close(layer.eval()(x[:1]), y[:1])


def test_newtons_iteration_tends_to_the_inverse_root():
    covariance = torch.tensor([[2.0, 0.8], [0.8, 1.0]]).double()
    root = inverse_root(covariance, iterations=8)
    torch.testing.assert_close(root @ covariance @ root, torch.eye(2).double(), atol=1e-4, rtol=0)


def test_ibn_is_instance_norm_on_one_half_and_batch_norm_on_the_other():
    layer, x = randomized(IBN(8, nn.BatchNorm2d)), correlated(0)
    first = affine(layer.instance, F.instance_norm(x[:, :4]))
    second = affine(layer.batch, F.batch_norm(x[:, 4:], None, None, training=True))
    torch.testing.assert_close(layer(x), torch.cat([first, second], dim=1))


def test_isw_removes_the_covariances_that_differ_between_twins():
    layer, x, twin = randomized(InstanceWhitening(8)), correlated(0), correlated(1)
    loss, losses = SelectiveWhiteningLoss(layer, steps=32), []
    for step in range(7):
        y = layer(x)
        losses.append(loss(step, lambda: twin))
    torch.testing.assert_close(y, affine(layer, F.instance_norm(x)))

    ours, theirs = (
        torch.stack([moments(image[None])[1] for image in F.instance_norm(z)]) for z in (x, twin)
    )
    variance = torch.stack([ours, theirs]).var(0).sum(0)
    torch.testing.assert_close(layer.sensitivity, 2 * variance)  # measured in steps 4 and 5
    assert losses[:5] == [0] * 5
    torch.testing.assert_close(losses[6], 0.6 * ours[:, sensitive_entries(variance)].abs().mean())


@pytest.mark.parametrize("seed", range(3))
def test_instance_whitening_has_the_gradients_of_its_equations(seed):
    layer, x = randomized(InstanceWhitening(8)), correlated(seed).requires_grad_()
    normalized = F.instance_norm(x)
    covariance = torch.stack([moments(image[None])[1] for image in normalized])
    ours, plain = (layer(x), layer.covariance), (affine(layer, normalized), covariance)
    leaves, dys = [x, *layer.parameters()], [torch.randn_like(y) for y in plain]
    torch.testing.assert_close(*(torch.autograd.grad(out, leaves, dys) for out in (ours, plain)))
    torch.testing.assert_close(layer.eval()(x), plain[0])


@pytest.mark.parametrize("kind", [IterNorm, SwitchableWhitening, InstanceWhitening])
def test_in_bfloat16_a_shift_that_whitening_removes_gets_no_gradient(kind):
    torch.manual_seed(0)
    x = torch.randn(2, 64, 48, 64).bfloat16().requires_grad_()
    dy = torch.randn(x.shape)
    # A mean far below bfloat16's step, as a large map's gradient has.
    dy = (dy - dy.mean((2, 3), keepdim=True) + 5e-4).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        y = kind(64)(x)
    y.backward(dy)
    assert y.dtype == torch.bfloat16
    assert abs(x.grad.float().mean()) < 5e-5


def test_isws_covariance_of_a_large_map_fits_float16():
    layer = InstanceWhitening(2)
    layer(torch.randn(1, 2, 300, 400).half())
    torch.testing.assert_close(layer.covariance[0], torch.eye(2), atol=0.02, rtol=0)


def test_the_sensitive_entries_are_those_outside_the_lowest_of_three_clusters():
    rng = np.random.default_rng(0)
    level = torch.from_numpy(rng.choice([1.0, 5, 9], (12, 12)))
    mask = sensitive_entries(level + torch.from_numpy(rng.uniform(0, 0.5, (12, 12))))
    assert mask.equal((level > 1).triu(1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_baseline_starts_from_imagenet_weights_and_trains(variant):
    cfg = gnas.load_config(f"{variant.lower()}_mini.yaml", [*SMALL, "SOLVER.MAX_ITER", 2])
    model, state = build_model(cfg), timm.create_model("resnet18").state_dict()
    for name in ("bn1", "layer1.0.bn1"):
        state[f"{name}.bias"].uniform_(-1, 1)
    initialize(model, cfg, state, "resnet18")
    resnet = model.backbone.bottom_up
    first = resnet.res2[0].conv1.norm
    bias = torch.cat([first.instance.bias, first.batch.bias]) if variant == "IBN" else first.bias
    assert bias.equal(state["layer1.0.bn1.bias"])
    assert resnet.stem.conv1.norm.bias.equal(state["bn1.bias"])
    kinds = IBN, IterNorm, InstanceWhitening
    assert sum(isinstance(m, kinds) for m in resnet.modules()) == {"IBN": 6, "ISW": 3}.get(
        variant, 4
    )

    with EventStorage(), torch.autocast("cpu", torch.bfloat16):
        losses = model(batch(objects=1))
    sum(losses.values()).backward()
    assert (losses.get("loss_isw", 0) > 0) == (variant == "ISW")
    assert all(p.grad.isfinite().all() for p in resnet.parameters() if p.requires_grad)
