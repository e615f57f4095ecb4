"""What each phase's ``metrics.json`` tells: the losses, and the alphas over a search."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes

from gnas.nas.genotype import EDGES, INPUTS
from gnas.nas.operations import CANDIDATES
from gnas.report.cells import OPERATION_COLOURS, state_name
from recipnorm.page.figures import Group, Panel, by_step, chart
from recipnorm.page.palette import INK, colours

MAX_POINTS = 150  # of a line
_PHASE = re.compile(r"(?P<kind>search|retrain|train)(_(?P<round>\d+))?")

Log = list[dict[str, Any]]


def read_phases(folder: Path) -> dict[str, Log]:
    """In the order that they ran: search, retrain, search_2, retrain_2 and so on."""
    phases = sorted(
        (int(match["round"] or 1), match["kind"] != "search", path)
        for path in folder.glob("*/metrics.json")
        if (match := _PHASE.fullmatch(path.parent.name))
    )
    return {
        path.parent.name: [json.loads(line) for line in path.read_bytes().splitlines()]
        for *_, path in phases
    }


def losses(phases: Mapping[str, Log]) -> Group:
    names = (key for log in phases.values() for key in log[0] if key.startswith("loss_"))
    legend = {"total_loss": INK} | colours(names)
    return Group([Panel(name, _losses(log, legend)) for name, log in phases.items()], legend)


def alphas(phases: Mapping[str, Log]) -> Group:
    panels = []
    for name, log in phases.items():
        shown = [log[part[-1]] for part in _parts(log)]
        steps = [record["iteration"] for record in shown]
        for kind in log[0].get("alphas", ()):
            logits = torch.tensor([record["alphas"][kind] for record in shown])
            weights = 100 * logits.softmax(2).numpy()
            title = f"{kind} cell, {name}"
            panels += [
                Panel(title, _trends(steps, weights), "Faint: each edge. Bold: their mean."),
                Panel(title, _final(weights[-1]), "The last step. Red is above an even share."),
            ]
    return Group(panels, OPERATION_COLOURS)


def _parts(log: Log) -> list[np.ndarray]:
    return np.array_split(np.arange(len(log)), min(len(log), MAX_POINTS))


@chart
def _losses(axes: Axes, log: Log, legend: Mapping[str, str]) -> None:
    def averaged(key: str) -> list[float]:
        values = np.array([record[key] for record in log])
        return [values[part].mean() for part in _parts(log)]

    for key in filter(log[0].__contains__, legend):
        axes.plot(averaged("iteration"), averaged(key), color=legend[key])
    by_step(axes, "loss")


@chart
def _trends(axes: Axes, steps: Sequence[int], weights: np.ndarray) -> None:
    """``weights`` is [step, edge, operation]."""
    for edges, colour in zip(weights.transpose(2, 0, 1), OPERATION_COLOURS.values(), strict=True):
        axes.plot(steps, edges, color=colour, linewidth=0.5, alpha=0.3)
        axes.plot(steps, edges.mean(1), color=colour, linewidth=2, zorder=3)
    by_step(axes, "softmax(α), %")


@chart
def _final(axes: Axes, weights: np.ndarray) -> None:
    even = 100 / len(CANDIDATES)
    reach = max(np.abs(weights - even).max(), 1e-3)
    axes.set_position((0.24, 0.26, 0.6, 0.71))
    mesh = axes.pcolormesh(
        weights.T, cmap="RdBu_r", vmin=even - reach, vmax=even + reach, edgecolors="white", lw=0.5
    )
    scale = axes.figure.colorbar(mesh, cax=axes.inset_axes((1.03, 0, 0.03, 1)))
    scale.outline.set_visible(False)
    edges = [f"{state_name(source)} → {state_name(INPUTS + node)}" for node, source in EDGES]
    axes.set_xticks(np.arange(len(edges)) + 0.5, edges, rotation=90)
    axes.set_yticks(np.arange(len(CANDIDATES)) + 0.5, CANDIDATES)
    axes.invert_yaxis()
    axes.grid(False)
    for part in (axes, scale.ax):
        part.tick_params(labelsize=7.5)
