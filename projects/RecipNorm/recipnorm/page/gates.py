"""RN's gates by stage."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from ..reciprocal import RecipNorm
from .figures import Group, Panel, chart
from .palette import colours

_DOMAINS = colours(["source", "target"])


def gate_charts(stages: Mapping[str, Sequence[RecipNorm]]) -> Group:
    gates = [torch.cat([_gates(norm) for norm in norms], 2).numpy() for norms in stages.values()]
    panels = [
        Panel(f"Gates of the {statistic}", _spread(list(stages), [g[i] for g in gates]))
        for i, statistic in enumerate(("mean", "variance"))
    ]
    return Group(panels, _DOMAINS)


def _gates(norm: RecipNorm) -> Tensor:
    if norm.fixed_gate is None:
        return norm.gate.detach().float().cpu()
    return torch.full((2, 2, norm.num_features), float(norm.fixed_gate))


@chart
def _spread(axes: Axes, stages: list[str], gates: list[np.ndarray]) -> None:
    """The median and the middle 80% of the channels. Each stage's gates are [domain, channel]."""
    places = np.arange(len(stages))
    for domain, colour in enumerate(_DOMAINS.values()):
        low, median, high = np.array([np.percentile(g[domain], [10, 50, 90]) for g in gates]).T
        x = places + 0.2 * (domain - 0.5)
        axes.vlines(x, low, high, colour, linewidth=7, alpha=0.3)
        axes.plot(x, median, "o-", color=colour, markersize=5)
    axes.set_xticks(places, stages)
    axes.set(xlim=(-0.5, len(stages) - 0.5), xlabel="stage", ylabel="g")
