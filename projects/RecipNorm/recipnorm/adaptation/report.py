"""A run's `report.html`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from sklearn.manifold import TSNE

from ..page.figures import Group, Panel, by_step, chart, cloud
from ..page.gates import gate_charts
from ..page.palette import colours
from ..page.render import render
from ..page.tables import Cell, Spread, Table
from .analyses import FOLDS, Sample, stages
from .classifier import Classifier
from .scores import METRICS
from .settings import Recipe, flag


def page(results: dict[str, Any], model: Classifier, sample: Sample) -> str:
    recipe, history = Recipe(**results["recipe"]), results["history"]
    losses = {f"loss: {k}": [entry["losses"][k] for entry in history] for k in history[0]["losses"]}
    accuracy = {title: [entry.get(key) for entry in history] for key, title in METRICS.items()}
    series = {"Target accuracy, %": accuracy} if results["classes"] else {}
    classes = [
        [name, Spread(entry["accuracy"]), f"{entry['images']:,}"]
        for name, entry in results["classes"].items()
    ]
    settings = [[flag(name), str(value)] for name, value in results["recipe"].items()]
    return render(
        "recipnorm.adaptation",
        "run.html",
        title=recipe.title,
        facts=[
            recipe.protocol,
            f"{' + '.join(results['source']['paths'])} → {results['target']['paths'][0]}",
            *(recipe.backbone, f"{recipe.steps:,} steps", f"seed {recipe.seed}"),
        ],
        results=results,
        metrics=METRICS,
        sampled=len(sample.features) // 2,
        folds=FOLDS,
        curves=_curves([entry["step"] for entry in history], series | {"Losses": losses}),
        features=_embedding(sample),
        gates=gate_charts(stages(model)) if recipe.norm == "rn" else None,
        channels=_channels(results["analyses"]["stages"]),
        classes=Table("classes", ["class", "accuracy", "images"], classes),
        settings=Table("settings", ["option", "value"], settings),
    )


def _curves(steps: Sequence[int], charts: Mapping[str, Mapping[str, Sequence[Any]]]) -> Group:
    legend = colours(name for lines in charts.values() for name in lines)
    panels = [Panel(title, _lines(steps, lines, legend)) for title, lines in charts.items()]
    return Group(panels, legend)


@chart
def _lines(
    axes: Axes, steps: Sequence[int], lines: Mapping[str, Sequence[Any]], legend: Mapping[str, str]
) -> None:
    for name, values in lines.items():
        axes.plot(steps, values, ".-", color=legend[name])
    by_step(axes, "")


def _embedding(sample: Sample) -> Group:
    legend = colours(["source", "target"])
    if len(sample.features) < 2 * FOLDS or not np.ptp(sample.features, axis=0).any():
        return Group([], legend)
    perplexity = min(30, len(sample.features) / 4)
    points = TSNE(perplexity=perplexity, random_state=0).fit_transform(sample.features)
    panels = [Panel("By domain", _cloud(points, np.array([*legend.values()])[sample.domains]))]
    if sample.labels is not None:
        shades = colormaps["turbo"](sample.labels / max(sample.labels.max(), 1))
        panels.append(Panel("By class", _cloud(points, shades), "One colour for each class."))
    return Group(panels, legend)


_cloud = chart(cloud)


def _channels(by_stage: Mapping[str, Mapping[str, float]]) -> Table:
    header = ["stage", "to the nearest", "to the twin", "nearest is the twin, %"]
    rows: list[list[Cell]] = [
        [
            f"{name}, {entry['channels']:,} channels",
            *(Spread(entry[key]) for key in ("nearest_distance", "twin_distance", "twin_share")),
        ]
        for name, entry in by_stage.items()
    ]
    return Table("nearest channels", header, rows)
