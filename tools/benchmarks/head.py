"""The cell head against its textbook twin, on the paper's 256-channel ROIs."""

import os
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.timing import race
from gnas.nas.genotype import Genotype, random_genotype
from gnas.nas.network import CellNetwork
from gnas.nas.products import fast_products
from tests import costs, textbook

# (width, ROIs, side). The head was tuned at the width 36 with 256 ROIs.
GRID = [(width, rois, 7) for width in (16, 36, 64) for rois in (64, 256, 1024, 2048)]
OTHER_SIZES = [(10, 12, 7), (24, 100, 7), (50, 333, 7), (20, 700, 5), (36, 96, 10), (36, 64, 14)]
# (channels of the ROI, ROIs, the genotype's seed): the mini recipe's batch, then the paper's image.
INFERENCE = [
    (channels, rois, seed) for channels, rois in ((64, 800), (256, 1000)) for seed in (0, 1, 2)
]
# What the twin needs at its peak, for each ROI, position and unit of width.
TWIN_BYTES = 3800
PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")


def twins(
    width: int,
    rois: int,
    side: int,
    device: str,
    channels: int = 256,
    cells: Genotype | None = None,
) -> tuple[nn.Module, nn.Module, Tensor, Tensor]:
    """Our head, the twin, and an input for each in the layout that its pooler gives."""
    arguments = (channels, side, 3 * width, [("normal", width), ("reduction", 2 * width)], cells)
    ours, twin = CellNetwork(*arguments).to(device), textbook.Network(*arguments).to(device)
    textbook.copy_weights(ours, twin)
    x = torch.randn(rois, channels, side, side, device=device)
    x_ours = x.contiguous(memory_format=torch.channels_last) if device == "cpu" else x.clone()
    return ours, twin, x_ours.requires_grad_(), x.requires_grad_()


def _train(head: nn.Module, x: Tensor, half: bool = False) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
        y = head(x)
    torch.autograd.grad(y, [x, *head.parameters()], torch.ones_like(y))


@torch.inference_mode()
def _infer(head: nn.Module, x: Tensor, half: bool = False) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=half):
        head(x.detach())


def _memory(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return torch.cuda.get_device_properties(device).total_memory


def search_head(device: str) -> Iterator[dict[str, Any]]:
    """Forward and backward: time, saved activations and operator calls."""
    for width, rois, side in GRID + OTHER_SIZES:
        ours, twin, x_ours, x = twins(width, rois, side, device)
        rivals = {
            "ours": partial(_train, ours, x_ours),
            "half": partial(_train, ours, x_ours, True),
        }
        fits = TWIN_BYTES * width * rois * side**2 < 0.6 * _memory(device)
        if fits:
            rivals["twin"] = partial(_train, twin, x)
        times = race(rivals, turns=3 if rois < 1000 else 1)
        saved = costs.saved_bytes(ours, x_ours)
        row = {"width": width, "ROIs": rois, "side": side, "ours s": times["ours"]}
        row["ours MB saved"] = saved / 1e6
        if fits:
            twin_saved, twin_calls = costs.saved_bytes(twin, x), costs.operator_calls(twin, x[:2])
            row |= {
                "twin s": times["twin"],
                "× float32": times["twin"] / times["ours"],
                "× bfloat16": times["twin"] / times["half"],
                "saved share": saved / twin_saved,
                "calls share": costs.operator_calls(ours, x_ours[:2]) / twin_calls,
            }
        yield row


def inference(device: str) -> Iterator[dict[str, Any]]:
    for channels, rois, seed in INFERENCE:
        ours, twin, x_ours, x = twins(36, rois, 7, device, channels, random_genotype(seed))
        times = race(
            {
                "ours": partial(_infer, ours.eval(), x_ours),
                "half": partial(_infer, ours, x_ours, True),
                "twin": partial(_infer, twin.eval(), x),
            }
        )
        yield {
            "ROI channels": channels,
            "ROIs": rois,
            "genotype": seed,
            "ours ms": 1e3 * times["ours"],
            "twin ms": 1e3 * times["twin"],
            "× float32": times["twin"] / times["ours"],
            "× bfloat16": times["twin"] / times["half"],
        }


def product_rates(device: str) -> Iterator[dict[str, Any]]:
    """The GFLOP/s of the search head's matrix products, and of one large product as the peak."""
    for dtype in (torch.float32, torch.bfloat16):
        head, _, x, _ = twins(36, 256, 7, device)
        run = partial(_train, head, x, dtype == torch.bfloat16)
        run()
        with torch.profiler.profile() as profile:
            run()
        with torch.profiler.profile(with_flops=True) as counted:  # which slows it down
            run()
        work = sum(event.flops for event in counted.key_averages() if event.key in PRODUCTS)
        spent = "cpu_time_total" if device == "cpu" else "device_time_total"
        seconds = sum(getattr(e, spent) for e in profile.key_averages() if e.key in PRODUCTS) / 1e6
        large = torch.randn(1, 4096, 4096, device=device, dtype=dtype)
        times = race({"large": partial(fast_products()(torch.bmm), large, large), "head": run})
        rate, peak = work / seconds / 1e9, 2 * 4096**3 / times["large"] / 1e9
        yield {
            "type": str(dtype).removeprefix("torch."),
            "products' % of the head's time": 100 * seconds / times["head"],
            "GFLOP/s": rate,
            "peak GFLOP/s": peak,
            "% of peak": 100 * rate / peak,
        }
