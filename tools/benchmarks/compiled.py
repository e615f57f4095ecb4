"""What torch.compile would add to the mini recipe's two largest parts. It needs a C++ compiler."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from detectron2.modeling import build_model
from torch import Tensor, nn

from benchmarks.timing import race
from gnas import load_config
from gnas.runtime import autocast


def compile_gain(device: str) -> Iterator[dict[str, Any]]:
    cfg = load_config("gnas_mini.yaml", ["MODEL.DEVICE", device])
    model = build_model(cfg)
    parts = {
        "backbone and FPN": (model.backbone, (2, 3, 384, 640)),
        "search head": (model.roi_heads.box_head, (256, 64, 7, 7)),
    }

    def train(module: nn.Module, x: Tensor) -> None:
        with autocast(cfg):
            y = module(x)
        outputs = list(y.values()) if isinstance(y, dict) else [y]
        torch.autograd.backward(outputs, [torch.ones_like(output) for output in outputs])
        module.zero_grad()

    for name, (module, shape) in parts.items():
        x = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
        compiled = partial(train, torch.compile(module), x)
        start = time.perf_counter()
        compiled()
        first = time.perf_counter() - start
        times = race({"eager": partial(train, module, x), "compiled": compiled})
        yield {"part": name, "first call s": first, "× eager": times["eager"] / times["compiled"]}
