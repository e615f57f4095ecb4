"""The full-size recipes on a GPU: a training iteration against stock Detectron2, and inference."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
import torch
from detectron2 import solver
from detectron2.engine import AMPTrainer
from detectron2.utils.events import EventStorage

from benchmarks.step import STOCK, build_finite_model, build_phase_trainer, prepare_batches
from benchmarks.timing import race
from gnas import Detector, load_config

_RANDOM_CELLS = ("MODEL.GNAS.GENOTYPE", "random")
_FC_HEAD = ("MODEL.ROI_BOX_HEAD.NAME", "FastRCNNConvFCHead")
# The config, its overrides, and the overrides that make it a stock Detectron2 model.
ITERATIONS = {
    "search": ("gnas_search.yaml", (), STOCK),
    "retraining": ("gnas_search.yaml", _RANDOM_CELLS, STOCK),
    "baseline": ("faster_rcnn.yaml", (), (*STOCK, *_FC_HEAD)),
    "robust retraining": ("gnas_robust.yaml", _RANDOM_CELLS, None),
}
INFERENCE_CONFIGS = [
    *("faster_rcnn_mini.yaml", "gnas_mini.yaml", "twins_mini.yaml", "gnas_robust_mini.yaml"),
    *("faster_rcnn.yaml", "gnas_search.yaml", "gnas_robust.yaml"),
]


def measure_iterations(device: str) -> Iterator[dict[str, Any]]:
    """One row per implementation, on four 1280×720 images resized to 1000×563."""
    for name in ITERATIONS if device == "cuda" else ():
        yield from _measure_iteration(name)
        gc.collect()
        torch.cuda.empty_cache()


def _measure_iteration(name: str) -> list[dict[str, Any]]:
    config_name, opts, stock_opts = ITERATIONS[name]
    opts = [*opts, "SEARCH.IMAGE_SIZE", (600, 1000), "SOLVER.IMS_PER_BATCH", 4]
    with prepare_batches(config_name, "cuda", opts, (720, 1280)) as (build_config, batches):
        batch = batches[0]

    def build_gnas_step() -> Callable[[], object]:
        return partial(build_phase_trainer(build_config(), batches).run_step, batch)

    def build_stock_step() -> Callable[[], object]:
        cfg = build_config(*stock_opts)
        model = build_finite_model(cfg)
        return AMPTrainer(model, cycle([batch]), solver.build_optimizer(cfg, model)).run_step

    builders = {"gnas": build_gnas_step} | ({"stock, AMP": build_stock_step} if stock_opts else {})
    steps, peak_bytes = {}, {}
    with EventStorage():
        for implementation, build_step in builders.items():
            torch.cuda.reset_peak_memory_stats()
            allocated_before = torch.cuda.memory_allocated()
            steps[implementation] = build_step()
            for _ in range(3):
                steps[implementation]()
            peak_bytes[implementation] = torch.cuda.max_memory_allocated() - allocated_before
        seconds = race(steps, seconds=4, calls=3)
        return [
            {"iteration": name, "implementation": implementation}
            | {"ms": 1e3 * seconds[implementation], "peak GB": peak_bytes[implementation] / 1e9}
            | _profile_kernels(step)
            for implementation, step in steps.items()
        ]


def _profile_kernels(step: Callable[[], object]) -> dict[str, Any]:
    with torch.profiler.profile() as profiler:
        step()
        torch.cuda.synchronize()
    kernels = [
        event
        for event in profiler.key_averages()
        if event.device_type.name == "CUDA" and not event.is_user_annotation
    ]
    kernels.sort(key=lambda kernel: -kernel.self_device_time_total)
    return {
        "GPU busy ms": sum(kernel.self_device_time_total for kernel in kernels) / 1e3,
        "kernels": sum(kernel.count for kernel in kernels),
        "top kernels, ms": "; ".join(
            f"{kernel.key:.70} {kernel.self_device_time_total / 1e3:.1f}" for kernel in kernels[:3]
        ),
    }


def measure_latencies(device: str) -> Iterator[dict[str, Any]]:
    """From 1280×720 arrays to boxes, with random weights."""
    image = np.random.default_rng(0).integers(256, size=(720, 1280, 3), dtype=np.uint8)
    for name in INFERENCE_CONFIGS if device == "cuda" else ():
        opts = ["TEST.IMS_PER_BATCH", 8, "MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0.5]
        cfg = load_config(name, [*opts, *_RANDOM_CELLS, "MODEL.DEVICE", device])
        detector = Detector(cfg, build_finite_model(cfg).eval(), list("abcdefg"))
        seconds = race({"1": partial(detector, image), "8": partial(detector, [image] * 8)}, 1.5)
        yield {"config": name} | {f"batch {size}, ms": 1e3 * s for size, s in seconds.items()}
