"""The page's figures of merit: AP with its intervals, and precision-recall curves."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from gnas.evaluation.ap import envelope
from gnas.evaluation.bootstrap import Interval, Ranking, interval, mean_ap, resample
from gnas.evaluation.results import label
from recipnorm.page.figures import Group, Panel, chart

Rankings = Mapping[str, Sequence[Ranking]]  # by domain and class

_RECALLS = np.linspace(0, 1, 201)


class Intervals(NamedTuple):
    classes: dict[str, list[Interval | None]]
    domains: dict[str, Interval | None]
    target_mean: Interval | None


def bootstrap(rankings: Rankings, targets: Sequence[str]) -> Intervals:
    """Each domain is resampled by itself, as each was collected by itself."""
    rng = np.random.default_rng(0)
    samples = {domain: resample(classes, rng) for domain, classes in rankings.items()}
    means = {domain: mean_ap(table) for domain, table in samples.items()}
    return Intervals(
        {domain: [interval(column) for column in table.T] for domain, table in samples.items()},
        {domain: interval(mean) for domain, mean in means.items()},
        interval(np.mean([means[domain] for domain in targets], axis=0)) if targets else None,
    )


def curves(rankings: Rankings, results: Mapping[str, Any], colours: dict[str, str]) -> Group:
    panels = [
        Panel(label(domain, results), _curves(classes, list(colours.values())))
        for domain, classes in rankings.items()
    ]
    return Group(panels, colours)


@chart
def _curves(axes: Axes, classes: Sequence[Ranking], colours: Sequence[str]) -> None:
    for ranking, colour in zip(classes, colours, strict=True):
        if len(ranking.hits):
            precision, recall = ranking.curve()
            # On a grid, so that the page does not grow with the dataset.
            shown = np.append(_RECALLS[recall[-1] > _RECALLS], recall[-1])
            best = envelope(precision)[np.searchsorted(recall, shown)]
            axes.plot([*shown, recall[-1]], [*best, 0], color=colour, clip_on=False)
    if not axes.lines:
        axes.text(0.5, 0.5, "no detection is right", ha="center", va="center")
    axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="recall", ylabel="precision")
