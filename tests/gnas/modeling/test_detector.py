import pytest
import timm
import torch
from detectron2.config import get_cfg
from detectron2.layers import FrozenBatchNorm2d, ShapeSpec
from detectron2.modeling import build_box_head, build_model

import gnas
import recipnorm
from gnas.config import PACKAGED
from gnas.modeling.box_head import AuthorsCellHead
from gnas.modeling.dann import ImageLevelDANN
from gnas.modeling.norms import TWO_DOMAIN_NORMS
from gnas.modeling.weights import initialize
from gnas.nas.genotype import random_genotype
from gnas.nas.network import alphas_of
from recipnorm.common.errors import UserError
from tests.detectors import RESNET_18, SMALL, batch, losses_of, small_vit


@pytest.mark.parametrize("path", sorted(PACKAGED.glob("*.yaml")), ids=lambda path: path.stem)
def test_without_objects_every_parameter_of_every_config_gets_a_gradient(path):
    cfg = gnas.load_config(path.name, SMALL + RESNET_18 + small_vit(path))
    model = build_model(cfg)
    losses = losses_of(model, batch(objects=0))
    sum(losses.values()).backward()
    assert ("loss_g" in losses) == path.name.startswith("gnas")
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


@pytest.mark.parametrize(("genotype", "tables"), [("", 2), ("random", 0)])
def test_build_box_head_gives_the_supernet_unless_there_is_a_genotype(genotype, tables):
    cfg = gnas.load_config("gnas_search.yaml", ["MODEL.GNAS.GENOTYPE", genotype])
    head = build_box_head(cfg, ShapeSpec(channels=8, height=7, width=7))
    assert len(alphas_of(head)) == tables
    assert head(torch.randn(2, 8, 7, 7)).shape == (2, head.output_shape.channels) == (2, 288 * 16)


@pytest.mark.parametrize(
    ("heads", "head", "weight"),
    [("StandardROIHeads", "CellHead", 0.0), ("GNASROIHeads", "FastRCNNConvFCHead", 1.0)],
)
def test_either_half_works_in_a_stock_config(heads, head, weight):
    cfg = get_cfg()
    gnas.add_gnas_config(cfg)
    cfg.merge_from_list(SMALL + RESNET_18)
    cfg.MODEL.PIXEL_STD = [57.0] * 3
    cfg.MODEL.ROI_HEADS.NAME, cfg.MODEL.ROI_BOX_HEAD.NAME = heads, head
    cfg.MODEL.ROI_BOX_HEAD.NUM_FC, cfg.MODEL.G_LOSS.WEIGHT = 1, weight
    model = build_model(cfg)
    assert ("loss_g" in losses_of(model, batch(objects=1))) == bool(weight)
    assert bool(alphas_of(model)) == (head == "CellHead")
    assert model.eval()(batch(objects=0))[0]["instances"].has("scores")


def pretrained_resnet(name):
    torch.manual_seed(0)
    resnet = timm.create_model(name).eval()
    for key, value in resnet.state_dict().items():
        if value.dim() == 1 and "fc" not in key:
            value.uniform_(0.3, 0.9)
    return resnet


@pytest.mark.parametrize(
    ("name", "norm"),
    [
        ("resnet50", "FrozenStatsBN"),
        *[("resnet18", n) for n in ["FrozenBN", "BN", *TWO_DOMAIN_NORMS]],
    ],
)
def test_timm_weights_give_timms_features_under_every_norm(name, norm):
    depth = RESNET_18 if name == "resnet18" else ["MODEL.RESNETS.DEPTH", 50]
    cfg = gnas.load_config("faster_rcnn.yaml", [*SMALL, *depth, "MODEL.RESNETS.NORM", norm])
    model, resnet = build_model(cfg).eval(), pretrained_resnet(name)
    initialize(model, cfg, resnet.state_dict(), name)
    x = torch.randn(1, 3, 64, 64)
    ours = model.backbone.bottom_up(x)["res5"]
    torch.testing.assert_close(ours, resnet.forward_features(x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "opts", "cause"),
    [
        ("resnet34", [], "left over"),
        ("resnet18", ["MODEL.RESNETS.DEPTH", 34], "is missing"),
        ("resnet18", ["INPUT.FORMAT", "BGR"], "INPUT.FORMAT RGB"),
        ("resnet18", ["MODEL.RESNETS.NORM", "GN"], "running_mean is left over"),
    ],
)
def test_weights_that_do_not_fit_are_refused(name, opts, cause):
    cfg = gnas.load_config("faster_rcnn_mini.yaml", SMALL + opts)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        initialize(build_model(cfg), cfg, pretrained_resnet(name).state_dict(), name)


@pytest.mark.parametrize("norm", ["FrozenStatsBN", *TWO_DOMAIN_NORMS])
def test_frozen_stages_keep_their_statistics(norm):
    opts = ["MODEL.RESNETS.NORM", norm, "MODEL.BACKBONE.FREEZE_AT", 2]
    resnet = build_model(gnas.load_config("gnas_demo.yaml", SMALL + opts)).backbone.bottom_up
    before = {name: value.clone() for name, value in resnet.state_dict().items()}
    resnet(torch.randn(2, 3, 32, 32))
    moved = {name[:4] for name, v in resnet.state_dict().items() if not v.equal(before[name])}
    assert moved == (set() if norm == "FrozenStatsBN" else {"res3"})
    assert {name[:4] for name, p in resnet.named_parameters() if p.requires_grad} == {"res3"}


def test_get_norm_knows_detectron2s_names_and_ours():
    assert type(gnas.get_norm("FrozenBN", 4)) is FrozenBatchNorm2d
    assert type(gnas.get_norm("BN", 4)) is torch.nn.BatchNorm2d
    assert type(gnas.get_norm("RN", 4)) is recipnorm.RecipNorm2d
    assert gnas.get_norm("", 4) is None
    with pytest.raises(UserError, match=r"'Rn'.*RN"):
        gnas.get_norm("Rn", 4)


def test_unlabelled_images_reach_the_losses_through_the_norms_alone():
    def losses(norm, target):
        torch.manual_seed(0)
        model = build_model(
            gnas.load_config("gnas_demo.yaml", [*SMALL, "MODEL.RESNETS.NORM", norm])
        )
        return losses_of(model, batch(objects=1) + [{"image": target}] * 2)["loss_cls"].item()

    dark, bright = torch.rand(3, 64, 96), 255 * torch.rand(3, 64, 96)
    assert losses("DomainBN", dark) == pytest.approx(losses("DomainBN", bright))
    assert losses("BN", dark) != pytest.approx(losses("BN", bright))


def test_dann_is_cross_entropy_with_a_reversed_gradient():
    dann = ImageLevelDANN({"p": 3}, weight=0.5, steps=10)
    dann.progress.fill_(0.2)
    x = torch.randn(4, 3, 2, 2, requires_grad=True)
    loss = dann({"p": x})
    labels = torch.tensor([1.0, 1, 0, 0]).view(4, 1, 1, 1).expand(4, 1, 2, 2)
    plain = torch.nn.functional.binary_cross_entropy(dann.discriminators["p"](x).sigmoid(), labels)
    torch.testing.assert_close(loss, plain)

    inputs = [x, *dann.parameters()]
    ours, theirs = torch.autograd.grad(loss, inputs), torch.autograd.grad(plain, inputs)
    strength = 0.5 * (2 / (1 + torch.tensor(-2.0).exp()) - 1)
    torch.testing.assert_close(ours, (-strength * theirs[0], *theirs[1:]))
    assert dann.progress == pytest.approx(0.3)


def test_authors_head_has_the_authors_channel_counts():
    head = AuthorsCellHead(ShapeSpec(channels=4, height=7, width=7), genotype=random_genotype(0))
    assert [cell.output_shape.channels for cell in head.network.cells] == [512, 1024]
    assert head.conv.bias is None
