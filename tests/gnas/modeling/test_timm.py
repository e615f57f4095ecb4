import pytest
import timm
import torch
from detectron2.modeling import build_model
from safetensors.torch import save_file
from torch.nn import functional as F

import gnas
import recipnorm
from gnas.engine.initialization import build_initial_model
from gnas.engine.solver import build_optimizer
from gnas.modeling.attention import AttentionByHead
from tests.detectors import SMALL, batch, losses_of

VIT = "test_vit"


def config(name, *opts):
    settings = ["MODEL.WEIGHTS", "", "MODEL.TIMM.NAME", name, "MODEL.TIMM.WEIGHTS", ""]
    return gnas.load_config("gnas_robust_mini.yaml", [*SMALL, *settings, *opts])


def pretrained(name, folder, *opts, **options):
    """timm's own model, and our detector's backbone after it has loaded that model's file."""
    torch.manual_seed(0)
    theirs = timm.create_model(name, **options).eval()
    for key, value in theirs.state_dict().items():
        if value.dim() == 1 and "head" not in key:
            value.uniform_(0.3, 0.9)
    save_file(theirs.state_dict(), folder / "weights.safetensors")
    cfg = config(name, "MODEL.TIMM.WEIGHTS", str(folder / "weights.safetensors"), *opts)
    return theirs, build_initial_model(cfg).eval()


def inputs(theirs, model, size, bgr=False):
    """One image, as timm's model and as the detector each normalise it."""
    pixels = torch.rand(3, *size)
    mean, std = torch.tensor([theirs.pretrained_cfg[k] for k in ("mean", "std")])[..., None, None]
    ours = model.preprocess_image([{"image": 255 * (pixels.flip(0) if bgr else pixels)}])
    return ((pixels - mean) / std)[None], ours.tensor


@pytest.mark.parametrize(
    ("name", "norm", "freeze_at"),
    [
        ("test_resnet", "RN", 2),
        ("test_efficientnet", "RN", 1),
        ("test_efficientnet", "FrozenBN", 2),
        ("test_byobnet", "FrozenStatsBN", 0),
        ("test_convnext", "BN", 3),
        ("regnetx_002", "FrozenBN", 2),
    ],
)
def test_a_model_with_stages_gives_timms_maps(name, norm, freeze_at, tmp_path):
    opts = ["MODEL.RESNETS.NORM", norm, "MODEL.BACKBONE.FREEZE_AT", freeze_at]
    theirs, model = pretrained(name, tmp_path, *opts)
    x, ours = inputs(theirs, model, (64, 96))
    expected = theirs.forward_intermediates(x, intermediates_only=True)[-4:]
    maps = list(model.backbone.bottom_up(ours).values())
    torch.testing.assert_close(maps, expected, rtol=1e-3, atol=1e-3)

    maps = model.train().backbone.bottom_up(ours.repeat(2, 1, 1, 1))
    assert [m.requires_grad for m in maps.values()] == [n > freeze_at for n in range(2, 6)]
    assert any(isinstance(m, recipnorm.RecipNorm) for m in model.modules()) == (norm == "RN")


@pytest.mark.parametrize(("rank", "order"), [(0, "RGB"), (2, "BGR")])
def test_a_vit_gives_timms_tokens(rank, order, tmp_path):
    opts = ["MODEL.TIMM.LORA_RANK", rank, "INPUT.FORMAT", order, "MODEL.TIMM.STRIDE", 16]
    theirs, model = pretrained(VIT, tmp_path, *opts, dynamic_img_size=True)
    x, ours = inputs(theirs, model, (64, 96), bgr=order == "BGR")
    blocks = theirs.forward_intermediates(x, [2, 4, 5], intermediates_only=True)
    expected = torch.cat([F.layer_norm(b.movedim(1, 3), [b.shape[1]]) for b in blocks], dim=3)
    torch.testing.assert_close(model.backbone.bottom_up.encode(ours), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stride", [8, 12, 16, 21])
def test_the_grid_follows_the_stride_and_the_pyramid_does_not(stride):
    vit = build_model(config(VIT, "MODEL.TIMM.STRIDE", stride)).backbone.bottom_up
    x = torch.randn(1, 3, 96, 192)
    assert vit.encode(x).shape[1:3] == (-(-96 // stride), -(-192 // stride))
    for name, level in vit(x).items():
        shape = vit.output_shape()[name]
        assert level.shape[1:] == (shape.channels, 96 // shape.stride, 192 // shape.stride)


def test_a_vit_takes_any_size_where_the_pyramid_ends_early():
    opts = ["MODEL.BACKBONE.NAME", "build_timm_fpn_backbone", "MODEL.TIMM.NAME", VIT]
    model = build_model(gnas.load_config("gnas_demo.yaml", SMALL + opts)).eval()
    [found] = model([{"image": torch.zeros(3, 40, 72)}])
    assert found["instances"].image_size == (40, 72)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_vit_learns_its_low_rank_part_only_beside_cells_g_loss_and_rn(rank):
    cfg = config(VIT, "MODEL.TIMM.LORA_RANK", rank, "MODEL.RESNETS.NORM", "RN")
    model = build_model(cfg)
    losses = losses_of(model, batch(objects=1))
    sum(losses.values()).backward()
    moved = [n for n, p in model.named_parameters() if p.grad is not None and p.grad.any()]
    assert "loss_g" in losses
    assert all(any(part in name for name in moved) for part in ("alphas", "gate", "project"))
    assert {name[-2:] for name in moved if ".timm." in name} == ({".b"} if rank else set())

    rates = {p: g["lr"] for g in build_optimizer(cfg, model).param_groups for p in g["params"]}
    vit = model.backbone.bottom_up
    assert rates[vit.project.weight] == cfg.SOLVER.BASE_LR
    assert rates[vit.resnet.res3[0].conv1.weight] == pytest.approx(0.1 * cfg.SOLVER.BASE_LR)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 0.0}, {"scale": 2.0}, {"is_causal": True}])
def test_attention_by_head_is_torchs(options):
    q, k, v = torch.randn(3, 2, 3, 9, 8, generator=torch.manual_seed(0)).bfloat16()
    with AttentionByHead():
        ours = F.scaled_dot_product_attention(q, k, v, **options)
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), **options)
    torch.testing.assert_close(ours.float(), expected, atol=0.03, rtol=0)


@pytest.mark.parametrize(
    ("name", "opts", "cause"),
    [
        ("resnet18.tv_in1", [], "did you mean resnet18.tv_in1k"),
        ("hf-hub:someone/model", [], "timm has no model"),
        ("gmlp_ti16_224", [], "one size only"),
        ("test_convnext", ["MODEL.RESNETS.NORM", "RN"], "no BatchNorm for RN"),
        ("test_resnet", ["MODEL.RESNETS.NORM", "GN"], "GN cannot"),
        ("test_resnet", ["MODEL.TIMM.WEIGHTS", "absent.pth"], "MODEL.TIMM.WEIGHTS: absent.pth"),
    ],
)
def test_what_cannot_be_a_backbone_is_refused(name, opts, cause):
    with pytest.raises(gnas.UserError, match=cause):
        build_initial_model(config(name, *opts))


def test_another_models_weights_are_refused(tmp_path):
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "other.safetensors")
    with pytest.raises(gnas.UserError, match="does not hold the weights of test_vit"):
        build_initial_model(config(VIT, "MODEL.TIMM.WEIGHTS", str(tmp_path / "other.safetensors")))
