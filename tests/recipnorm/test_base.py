"""Gates, splits, checkpoints and errors."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import recipnorm

OPTIMIZERS = {
    "sgd": partial(torch.optim.SGD, lr=100.0, momentum=0.9),
    "fused sgd": partial(torch.optim.SGD, lr=100.0, fused=True),
    "fused adamw": partial(torch.optim.AdamW, lr=1.0, fused=True),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", ["RN", "AutoDIAL"])
@pytest.mark.parametrize(("gradient", "bound"), [(1, 0.5), (-1, 1.0)])
def test_gates_are_saved_and_used_within_their_range(name, optimizer, gradient, bound):
    x = torch.randn(4, 3, 2, 2)
    saved, used, at_bound = (recipnorm.get_norm(name, 3) for _ in range(3))
    nn.init.constant_(at_bound.gate, bound)
    for layer in saved, used:
        layer.gate.grad = torch.full_like(layer.gate, gradient)
        OPTIMIZERS[optimizer]([layer.gate]).step()
    assert (saved.state_dict()["gate"] == bound).all()
    assert torch.equal(used(x), at_bound(x))


@pytest.mark.parametrize("start", [-3.0, 3.0])
def test_a_gate_at_a_bound_moves_inward(start):
    x = torch.randn(4, 3, 2, 2)
    goal = recipnorm.RecipNorm2d(3, fixed_gate=0.75)(x).detach()
    layer = recipnorm.RecipNorm2d(3)
    nn.init.constant_(layer.gate, start)
    optimizer = torch.optim.Adam([layer.gate], lr=0.03)
    for _ in range(60):
        optimizer.zero_grad()
        (layer(x) - goal).square().sum().backward()
        optimizer.step()
    assert (layer.gate - 0.75).abs().max() < 0.05


def test_two_passes_before_one_backward():
    layer, x = recipnorm.RecipNorm1d(3), torch.randn(8, 3)
    (once,) = torch.autograd.grad(layer(x).exp().sum(), layer.gate)
    (twice,) = torch.autograd.grad(layer(x).exp().sum() + layer(x).exp().sum(), layer.gate)
    torch.testing.assert_close(twice, 2 * once)


@pytest.mark.parametrize("counted", [True, False])
@pytest.mark.parametrize("name", recipnorm.NORMS)
def test_a_batchnorm_checkpoint_initialises_both_domains(name, counted):
    plain, x = nn.Sequential(nn.BatchNorm2d(3)), torch.randn(2, 3, 4, 4)
    for tensor in plain.parameters():
        nn.init.normal_(tensor)
    plain(3 * x + 1)
    model = nn.Sequential(recipnorm.get_norm(name, 3))
    model.load_state_dict({k: v for k, v in plain.state_dict().items() if counted or v.dim()})
    torch.testing.assert_close(model(torch.cat([x, x])), plain(x).repeat(2, 1, 1, 1))
    model.load_state_dict(plain.state_dict())
    torch.testing.assert_close(model.eval()(x), plain.eval()(x))
    state = model[0].state_dict()
    for key in state:
        assert torch.equal(state[key], state[key.removeprefix("source_")])


@pytest.mark.parametrize("name", recipnorm.NORMS)
def test_a_layers_own_checkpoint_loads_unchanged(name):
    trained, fresh = recipnorm.get_norm(name, 3), recipnorm.get_norm(name, 3)
    for tensor in trained.parameters():
        nn.init.uniform_(tensor, 0.5, 1)
    trained(torch.randn(4, 3, 2, 2))
    fresh.load_state_dict(trained.state_dict())
    torch.testing.assert_close(fresh.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_of_another_layer_is_refused():
    with pytest.raises(RuntimeError, match=r"Missing key.*gate"):
        recipnorm.RecipNorm2d(3).load_state_dict(recipnorm.DomainBN(3).state_dict())


def test_a_split_ends_with_its_block():
    layer, x = recipnorm.RecipNorm2d(3), torch.randn(3, 3, 2, 2)
    with recipnorm.split(layer, sources=1):
        with pytest.raises(ValueError, match="cannot hold 5"), recipnorm.split(layer, sources=5):
            layer(x)
        torch.testing.assert_close(layer(x)[:1], nn.BatchNorm2d(3)(x[:1]))
    with pytest.raises(ValueError, match=r"batch of 3 cannot be halved.*recipnorm\.split"):
        layer(x)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((2, 3), "two values per channel"), ((4, 5), "3 channels"), ((4, 3, 2, 2), "2 or 3 axes")],
)
def test_bad_batches_are_explained(shape, message):
    with pytest.raises(ValueError, match=message):
        recipnorm.RecipNorm1d(3)(torch.zeros(shape))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("GN", {}, "choose from RN, BN"),
        ("RN", {"fixed_gate": 1.5}, r"\[0, 1\]"),
        ("RN", {"distance": "l3"}, "l2, l1, cosine"),
        ("RN", {"group_size": 4}, "groups of 4"),
        ("DSBN", {"dims": 4}, "dims must be"),
    ],
)
def test_bad_arguments_are_explained(name, options, message):
    with pytest.raises(ValueError, match=message):
        recipnorm.get_norm(name, 6, **options)


def test_get_norm_takes_a_name_in_any_case_or_a_callable():
    assert type(recipnorm.get_norm("rn", 3)) is recipnorm.RecipNorm2d
    assert type(recipnorm.get_norm("bn", 3, dims=1)) is nn.BatchNorm1d
    assert recipnorm.get_norm(recipnorm.RecipNorm3d, 3, fixed_gate=0.5).fixed_gate == 0.5


def test_the_package_needs_torch_alone():
    blocked = ["detectron2", "gnas", "timm", "torchvision"]
    code = f"import sys; sys.modules.update(dict.fromkeys({blocked})); from recipnorm import *"
    subprocess.run([sys.executable, "-c", code], check=True)
