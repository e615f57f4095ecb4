"""The optimizer and its schedule."""

import math
from collections import defaultdict

import torch
from detectron2.config import CfgNode
from torch import nn

from gnas.modeling.backbone import below_fpn
from gnas.modeling.baselines.isw import InstanceWhitening
from gnas.modeling.baselines.whitening import IterNorm
from gnas.nas.network import alphas_of
from gnas.runtime import half_precision

OPTIMIZERS = ("SGD", "AdamW")
SCHEDULES = ("WarmupMultiStepLR", "WarmupCosineLR")
_OTHER_NORMS = (nn.GroupNorm, nn.LayerNorm, IterNorm, InstanceWhitening)


def build_optimizer(cfg: CfgNode, model: nn.Module) -> torch.optim.Optimizer:
    """One fused optimizer for the weights and the alphas alike, as in Algorithm 1."""
    solver = cfg.SOLVER
    body = below_fpn(model.backbone)
    pretrained = getattr(body, "pretrained_parameters", body.parameters)()
    factors = dict.fromkeys(pretrained, solver.BACKBONE_LR_FACTOR)
    factors |= dict.fromkeys(alphas_of(model).values(), cfg.SEARCH.ALPHA_LR_FACTOR)
    groups = defaultdict(list)
    for module in model.modules():
        is_norm = hasattr(module, "running_mean") or isinstance(module, _OTHER_NORMS)
        for name, parameter in module.named_parameters(recurse=False):
            rate = solver.BASE_LR * factors.get(parameter, 1)
            decay = solver.WEIGHT_DECAY_NORM if is_norm else solver.WEIGHT_DECAY
            if is_norm and "gate" in name:
                # A gate is a new parameter, and decay alone would move it.
                rate, decay = solver.BASE_LR, 0.0
            elif name == "bias":
                rate *= solver.BIAS_LR_FACTOR
                decay = decay if solver.WEIGHT_DECAY_BIAS is None else solver.WEIGHT_DECAY_BIAS
            if parameter.requires_grad:
                groups[rate, decay].append(parameter)
    settings = [
        {"params": parameters, "lr": rate, "base_lr": rate, "weight_decay": decay}
        for (rate, decay), parameters in groups.items()
    ]
    optimizer: torch.optim.Optimizer
    if solver.OPTIMIZER == "AdamW":
        optimizer = torch.optim.AdamW(settings, fused=True)
    else:
        momentum = {"momentum": solver.MOMENTUM, "nesterov": solver.NESTEROV}
        # If float16's scaler skips the first step, fused SGD leaves its momentum uninitialised.
        fused = half_precision(cfg) != torch.float16
        optimizer = torch.optim.SGD(settings, fused=fused, foreach=not fused, **momentum)
    _step_in_memory_order(optimizer)
    return optimizer


def _step_in_memory_order(optimizer: torch.optim.Optimizer) -> None:
    """Show channels-last weights to the optimizer as the contiguous [O, H, W, I] that they are.

    torch's fused CPU kernels would otherwise transpose each weight, its gradient and its moments
    on every step.
    """
    weights = [p for g in optimizer.param_groups for p in g["params"] if not p.is_contiguous()]

    def move_channels(source: int, destination: int) -> None:
        for weight in weights:
            weight.data = weight.data.movedim(source, destination)
            if weight.grad is not None:
                weight.grad.data = weight.grad.data.movedim(source, destination)

    optimizer.register_step_pre_hook(lambda *_: move_channels(1, -1))
    optimizer.register_step_post_hook(lambda *_: move_channels(-1, 1))


def rate_factor(solver: CfgNode, step: int) -> float:
    """The share of its base rate that each parameter has at this step. It keeps no state."""
    if solver.LR_SCHEDULER_NAME == "WarmupCosineLR":
        factor = 0.5 * (1 + math.cos(math.pi * step / solver.MAX_ITER))
    else:
        factor = solver.GAMMA ** sum(step >= milestone for milestone in solver.STEPS)
    warmup = min(solver.WARMUP_ITERS, solver.MAX_ITER)
    if step < warmup:
        progress = step / warmup if solver.WARMUP_METHOD == "linear" else 0
        factor *= solver.WARMUP_FACTOR + (1 - solver.WARMUP_FACTOR) * progress
    return factor
