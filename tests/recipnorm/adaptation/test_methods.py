"""Each loss and its gradients, against its formula written with probabilities."""

import math

import pytest
import torch

from recipnorm.adaptation.methods import BA3US, METHODS, Outputs
from recipnorm.adaptation.settings import METHOD_NAMES, NORM_NAMES, Recipe
from recipnorm.adaptation.trainer import schedule
from recipnorm.factory import NORMS

B, K, STRENGTH, BETA = 8, 5, 0.3, 5.0


def reversed_(x):
    x = x.clone()
    x.register_hook(lambda grad: -STRENGTH * grad)
    return x


def bce(p, label):
    return -(label * p.log() + (1 - label) * (1 - p).log())


def entropy(p):
    return -(p * p.log()).sum(1)


def weighted(x, w):
    return (w * x).sum() / w.sum().item()


def discriminate(method, x):
    return method.discriminator(reversed_(x)).sigmoid().flatten()


def source_only(method, f, p, y):
    return -p[range(B), y].log().mean()


def dann(method, f, p, y):
    d = discriminate(method, f)
    return source_only(method, f, p, y) + torch.cat([bce(d[:B], 1), bce(d[B:], 0)]).mean()


def cdan(method, f, p, y):
    d = discriminate(method, torch.stack([*map(torch.kron, p.detach(), f)]))
    w = 1 + torch.exp(-reversed_(entropy(p)))
    adversarial = weighted(bce(d[:B], 1), w[:B]) + weighted(bce(d[B:], 0), w[B:])
    return source_only(method, f, p, y) + adversarial / 2


def etn(method, f, p, y):
    e = method.auxiliary(f.detach()).exp()
    q = e / (K + e.sum(1, keepdim=True))
    like_source, d = q.sum(1), discriminate(method, f)
    w = (1 - like_source[:B]).detach()
    w = w / w.mean()
    return (
        (w * -p[range(B), y].log()).mean()
        + (w * bce(d[:B], 1)).mean()
        + bce(d[B:], 0).mean()
        + 0.2 * entropy(p[B:]).mean()
        + 10 * (bce(like_source[:B], 1).mean() + bce(like_source[B:], 0).mean())
        + bce(q[:B], torch.eye(K)[y]).sum(1).mean()
    )


def ba3us(method, f, p, y):
    c, d, right = method.class_weights[y], discriminate(method, f), p[range(B), y[:B]]
    w = (1 + torch.exp(-reversed_(entropy(p)))) * torch.cat([c, torch.ones(B)])
    r = [torch.stack([p[i, j] / (1 - right[i]) for j in range(K) if j != y[i]]) for i in range(B)]
    complement = -entropy(torch.stack(r)) / math.log(K - 1)
    return (
        weighted(-right.log(), c[:B])
        + (weighted(bce(d[:B], 1), w[:B]) + weighted(bce(d[B:], 0), w[B:])) / 2
        + 0.1 * entropy(p[-B:]).mean()
        + BETA * weighted(complement, c[:B] * (1 - right.detach()))
    )


FORMULAS = {"source-only": source_only, "dann": dann, "cdan": cdan, "etn": etn, "ba3us": ba3us}


def example(name, seed, classes=K, scale=2):
    torch.manual_seed(seed)
    method = METHODS[name](classes, Recipe(batch_size=B, steps=100, complement_weight=BETA))
    method.double().eval()  # without dropout
    method.before_step(10, lambda: torch.randn(3, classes).softmax(1))
    labels = torch.randint(classes, (B + method.added_sources(0),))
    features = torch.randn(len(labels) + B, 256).double().mul(scale).requires_grad_()
    logits = torch.randn(len(features), classes).double().mul(scale).requires_grad_()
    return method, features, logits, labels


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", METHODS)
def test_a_loss_and_its_gradients_follow_the_formula(name, seed):
    method, features, logits, labels = example(name, seed)
    ours = sum(method(Outputs(features, logits, labels, STRENGTH)).values())
    plain = FORMULAS[name](method, features, logits.softmax(1), labels)
    inputs = [features, logits, *method.parameters()]
    outcomes = (
        [loss, *torch.autograd.grad(loss, inputs, materialize_grads=True)] for loss in (ours, plain)
    )
    torch.testing.assert_close(*outcomes)


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("name", METHODS)
def test_a_loss_stays_finite_when_every_prediction_is_sure(name, classes):
    method, features, logits, labels = example(name, 0, classes, scale=1000)
    labels = logits[: len(labels)].argmax(1)
    loss = sum(method.float()(Outputs(features.float(), logits.float(), labels, 1.0)).values())
    gradients = torch.autograd.grad(loss, [features, logits], materialize_grads=True)
    assert all(value.isfinite().all() for value in (loss, *gradients))


def test_ba3us_adds_fewer_images_and_weighs_the_classes_anew_in_each_round():
    method, asked = BA3US(2, Recipe(batch_size=36, steps=5000)), []

    def predictions():
        asked.append(step)
        return torch.tensor([[1.0, 0.0], [0.5, 0.5]])

    for step in range(5000):
        method.before_step(step, predictions)
    assert asked == list(range(500, 5000, 500))
    assert method.class_weights.tolist() == [0.75, 0.25]
    added = [method.added_sources(step) for step in (0, 499, 500, 2500, 4999)]
    assert added == [9, 9, 8, 4, 0]


@pytest.mark.parametrize("i", [0, 5_001, 10_002])
def test_the_schedule_is_the_papers_at_any_length(i):
    papers = (1 + 0.001 * i) ** -0.75, 2 / (1 + math.exp(-10 * i / 10_000)) - 1
    assert schedule(i, 20_004) == pytest.approx(papers)
    assert schedule(i // 5_001, 4) == pytest.approx(papers)


def test_the_command_line_knows_every_method_and_norm():
    assert METHOD_NAMES.keys() == METHODS.keys()
    assert set(NORM_NAMES.values()) == set(NORMS)
