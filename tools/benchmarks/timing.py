"""Timing rivals side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch


def race(
    rivals: Mapping[str, Callable[[], object]], seconds: float = 2.0, turns: int = 3, calls: int = 1
) -> dict[str, float]:
    """The median seconds of each rival's call, after one that is not timed.

    The rivals take turns of ``calls`` calls, so that a change in the machine's load reaches them
    all, for at least this many seconds and turns.
    """

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    for call in rivals.values():
        timed(call)
    times: dict[str, list[float]] = {name: [] for name in rivals}
    deadline = time.perf_counter() + seconds
    while turns > 0 or time.perf_counter() < deadline:
        for name, call in rivals.items():
            times[name] += [timed(call) for _ in range(calls)]
        turns -= 1
    return {name: statistics.median(values) for name, values in times.items()}
