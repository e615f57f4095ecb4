import copy

import pytest
import torch
from detectron2.modeling import build_model
from detectron2.solver import build_lr_scheduler

from gnas import load_config
from gnas.engine.solver import build_optimizer, rate_factor
from gnas.engine.trainer import search_config


@pytest.mark.parametrize("schedule", ["WarmupMultiStepLR", "WarmupCosineLR"])
def test_the_schedule_is_detectron2s(schedule):
    opts = ["SOLVER.MAX_ITER", 200, "SOLVER.WARMUP_ITERS", 10, "SOLVER.STEPS", (100, 150)]
    cfg = load_config("faster_rcnn.yaml", [*opts, "SOLVER.LR_SCHEDULER_NAME", schedule])
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    scheduler = build_lr_scheduler(cfg, optimizer)
    for step in range(200):
        expected = optimizer.param_groups[0]["lr"]
        assert rate_factor(cfg.SOLVER, step) == pytest.approx(expected, rel=0.01)
        optimizer.step()
        scheduler.step()


def test_the_search_has_the_retrains_schedule_at_its_own_length_and_size():
    cfg = search_config(load_config("gnas_search.yaml", ["SEARCH.MAX_ITER", 1200]))
    assert (cfg.SOLVER.MAX_ITER, cfg.SOLVER.STEPS) == (1200, (800, 1100))
    assert (cfg.INPUT.MIN_SIZE_TRAIN, cfg.INPUT.MAX_SIZE_TRAIN) == ((600,), 1000)


def test_each_kind_of_parameter_has_its_rate_and_decay():
    opts = ["MODEL.RESNETS.NORM", "RN", "SOLVER.WEIGHT_DECAY_NORM", 0.01, "MODEL.GNAS.CHANNELS", 4]
    cfg = load_config("gnas_mini.yaml", opts)
    model = build_model(cfg)
    groups = build_optimizer(cfg, model).param_groups
    settings = {p: (g["lr"], g["weight_decay"]) for g in groups for p in g["params"]}
    assert set(settings) == {p for p in model.parameters() if p.requires_grad}
    for name, expected in {
        "backbone.bottom_up.res3.0.conv1.weight": (1e-4, 0.05),
        "backbone.bottom_up.res3.0.conv1.norm.weight": (1e-4, 0.01),
        "backbone.bottom_up.res3.0.conv1.norm.gate": (1e-3, 0),
        "backbone.fpn_output2.norm.weight": (1e-3, 0.01),
        "roi_heads.box_head.network.stem.norm.bias": (1e-3, 0.01),
        "roi_heads.box_head.network.alphas.normal": (1e-3, 0.05),
    }.items():
        assert settings[model.get_parameter(name)] == pytest.approx(expected), name


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
def test_the_fused_step_on_channels_last_weights_is_the_plain_step(name):
    cfg = load_config("faster_rcnn.yaml", ["SOLVER.OPTIMIZER", name])
    plain = torch.nn.ModuleDict({"backbone": torch.nn.Conv2d(4, 5, 3)})
    ours = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    extra = {"momentum": 0.9} if name == "SGD" else {}
    reference = getattr(torch.optim, name)(plain.parameters(), 0.02, weight_decay=1e-4, **extra)
    x = torch.randn(2, 4, 5, 5)
    for model, optimizer in ((plain, reference), (ours, build_optimizer(cfg, ours))):
        for _ in range(3):
            model.backbone(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(ours.state_dict(), plain.state_dict())
    assert ours.backbone.weight.is_contiguous(memory_format=torch.channels_last)


def test_sgd_survives_an_overflow_in_float16s_first_step(monkeypatch):
    monkeypatch.setattr("gnas.engine.solver.half_precision", lambda cfg: torch.float16)
    model = torch.nn.ModuleDict({"backbone": torch.nn.Linear(64, 64, bias=False)})
    weight, before = model.backbone.weight, model.backbone.weight.detach().clone()
    optimizer = build_optimizer(load_config("faster_rcnn.yaml", ["SOLVER.WEIGHT_DECAY", 0]), model)
    scaler = torch.amp.GradScaler("cpu")
    for slope in (float("inf"), 1.0):
        assert not optimizer.state
        scaler.scale(slope * weight.sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    torch.testing.assert_close(weight, before - 0.02)
