"""To two-domain layers and back, against each library's own output."""

import copy
import pickle

import pytest
import timm
import torch
import torchvision
from detectron2.config import get_cfg
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import build_resnet_backbone
from timm.layers import BatchNormAct2d, FrozenBatchNormAct2d
from torch import nn

import recipnorm


def detectron2_resnet(norm, freeze_at=0):
    cfg = get_cfg()
    cfg.MODEL.BACKBONE.FREEZE_AT = freeze_at
    cfg.MODEL.RESNETS.update(DEPTH=18, RES2_OUT_CHANNELS=64, NORM=norm)
    return build_resnet_backbone(cfg, ShapeSpec(channels=3))


MODELS = {
    "torchvision": torchvision.models.resnet18,
    "timm": lambda: timm.create_model("resnet10t"),
    "timm, fused activations": lambda: timm.create_model("test_efficientnet"),
    "detectron2": lambda: detectron2_resnet("BN"),
    "detectron2, frozen": lambda: detectron2_resnet("FrozenBN"),
}


def as_if_trained(model):
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.dim() == 1:
            tensor.uniform_(0.5, 1.0)
    return model.eval()


def run(model, x):
    y = model(x)
    return y["res4"] if isinstance(y, dict) else y


def two_domain_layers(model):
    return [name for name, m in model.named_modules() if isinstance(m, recipnorm.TwoDomainNorm)]


@pytest.fixture(scope="module", params=MODELS)
def original(request):
    return as_if_trained(MODELS[request.param]())


@pytest.mark.parametrize("norm", recipnorm.NORMS)
@torch.no_grad()
def test_there_and_back_keeps_the_output(original, norm):
    x = torch.randn(4, 3, 48, 48)
    model = recipnorm.convert(copy.deepcopy(original), norm)
    norms = [name for name, m in original.named_modules() if hasattr(m, "running_mean")]
    assert two_domain_layers(model) == ([] if norm == "BN" else norms)
    torch.testing.assert_close(run(model, x), run(original, x))

    run(model.train(), x)
    adapted = run(model.eval(), x)
    assert not torch.allclose(adapted, run(original, x))
    assert two_domain_layers(recipnorm.to_batchnorm(model)) == []
    torch.testing.assert_close(run(model, x), adapted)

    stock = copy.deepcopy(original)
    stock.load_state_dict({key: model.state_dict()[key] for key in stock.state_dict()})
    torch.testing.assert_close(run(stock, x), adapted)


@pytest.mark.parametrize("norm", recipnorm.NORMS)
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    ("cls", "shape"),
    [(nn.BatchNorm1d, (4, 3)), (nn.BatchNorm3d, (4, 3, 2, 2, 2)), (nn.SyncBatchNorm, (4, 3, 2))],
)
def test_settings_survive_both_ways(norm, affine, cls, shape):
    old = as_if_trained(cls(3, eps=0.01, momentum=0.3, affine=affine, dtype=torch.float64))
    old.num_batches_tracked.fill_(7)
    x = torch.randn(shape, dtype=torch.float64)
    there = recipnorm.convert(old, norm)
    back = recipnorm.to_batchnorm(there)
    assert type(back) is cls
    assert getattr(there, "sync", False) == (cls is nn.SyncBatchNorm)
    for layer in there, back:
        assert (layer.eps, layer.momentum, layer.num_batches_tracked) == (0.01, 0.3, 7)
        torch.testing.assert_close(layer(x), old(x))


def test_device_mode_and_requires_grad_survive():
    model = nn.Sequential(*(nn.BatchNorm2d(3, device="meta") for _ in range(2)))
    model[0].eval().requires_grad_(False)
    model[1].bias.requires_grad_(False)
    recipnorm.convert(model)
    assert [layer.training for layer in model] == [False, True]
    assert [k for k, p in model.named_parameters() if p.requires_grad] == ["1.weight", "1.gate"]
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_shared_layers_stay_shared():
    shared = nn.BatchNorm2d(3)
    model = nn.Sequential(shared, shared, nn.Sequential(shared))
    recipnorm.convert(model, fixed_gate=0.5)
    assert model[0] is model[1] is model[2][0]
    assert model[0].fixed_gate == 0.5
    recipnorm.to_batchnorm(model)
    assert model[0] is model[1] is model[2][0]


def test_timms_dropout_and_activation_survive_copying():
    old = BatchNormAct2d(3, act_layer=nn.Sigmoid, drop_layer=lambda: nn.Dropout(1.0))
    there = pickle.loads(pickle.dumps(recipnorm.convert(old)))
    back = recipnorm.to_batchnorm(there)
    assert type(back) is BatchNormAct2d
    for layer in there, back:
        assert (layer(torch.randn(4, 3, 2, 2)) == 0.5).all()


def test_timms_frozen_norm_keeps_its_activation():
    old, x = as_if_trained(FrozenBatchNormAct2d(3)), torch.randn(4, 3, 2, 2)
    torch.testing.assert_close(recipnorm.to_batchnorm(recipnorm.convert(old))(x), old(x))


@pytest.mark.parametrize("norm", ["BN", "FrozenBN"])
def test_frozen_stages_stay_frozen(norm):
    model = recipnorm.convert(detectron2_resnet(norm, freeze_at=2))
    assert {name.split(".")[0] for name in two_domain_layers(model)} == {"res3", "res4"}
    assert isinstance(model.res2[0].conv1.norm, FrozenBatchNorm2d)
    assert model.res3[0].conv1.norm.weight.requires_grad


def test_a_model_that_cannot_be_converted_is_left_whole():
    with pytest.raises(ValueError, match="no BatchNorm"):
        recipnorm.convert(nn.Linear(2, 2))
    model = nn.Sequential(nn.BatchNorm2d(3), nn.BatchNorm2d(3, track_running_stats=False))
    with pytest.raises(ValueError, match="convert 1: it has track_running_stats=False"):
        recipnorm.convert(model)
    assert two_domain_layers(model) == []
