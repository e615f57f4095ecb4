"""Charts and pictures as data URIs.

A chart is one small panel, and its title and legend are HTML. So panels reflow on a narrow screen.
"""

from base64 import b64encode
from collections.abc import Callable
from io import BytesIO
from typing import Any, Concatenate, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from .palette import INK, MUTED, RULE

STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a $ in a name stays a $
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "page",
    "font.family": "sans-serif",
    "font.sans-serif": ["Helvetica Neue", "Arial", "DejaVu Sans"],
    "font.size": 9,
    "text.color": INK,
    "axes.labelcolor": MUTED,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.formatter.useoffset": False,
    "grid.color": RULE,
    "lines.linewidth": 1.6,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left", "bottom")},
    **{f"{axis}tick.labelcolor": MUTED for axis in "xy"},
    **{f"{axis}tick.major.pad": 5 for axis in "xy"},
    **{f"{axis}tick.major.size": 0 for axis in "xy"},
}


class Panel(NamedTuple):
    title: str
    uri: str
    caption: str = ""


class Group(NamedTuple):
    """Panels that share a legend, which maps names to colours."""

    panels: list[Panel]
    legend: dict[str, str]


def chart[**P](draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, str]:
    """Turns a function that draws on axes into one that returns the chart's URI."""

    def drawn(*args: P.args, **kwargs: P.kwargs) -> str:
        buffer = BytesIO()
        with rc_context(STYLE):
            figure = Figure((4.1, 2.8))
            # Fixed margins: a layout engine would draw everything twice.
            draw(figure.add_axes((0.15, 0.15, 0.8, 0.82)), *args, **kwargs)
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return _uri("svg+xml", buffer.getvalue())

    return drawn


def by_step(axes: Axes, ylabel: str) -> None:
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
    axes.set(xlabel="step", ylabel=ylabel)


def cloud(axes: Axes, points: np.ndarray, point_colours: np.ndarray) -> None:
    """A scatter of [N, 2] points whose units mean nothing."""
    order = np.random.default_rng(0).permutation(len(points))  # so that no colour lies on top
    size = np.clip(3000 / len(points), 6, 24)
    x, y = points[order].T
    axes.scatter(x, y, s=size, c=point_colours[order], alpha=0.8, linewidths=0)
    axes.tick_params(labelbottom=False, labelleft=False)
    axes.set_position((0.08, 0.08, 0.88, 0.89))


def picture(pixels: np.ndarray) -> str:
    """The URI of an [H, W, 3] RGB image."""
    buffer = BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=82)
    return _uri("jpeg", buffer.getvalue())


def _uri(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{b64encode(content).decode()}"
