"""The colours of every chart and picture."""

from collections.abc import Iterable
from itertools import cycle

INK, MUTED, RULE = "#1b2430", "#5d6979", "#e3e7ed"
PALETTE = (
    *("#2b6fdb", "#e8833a", "#1f9e78", "#d1495b", "#8a5cd0"),
    *("#c79a0e", "#22a6c2", "#7a8594", "#d66bb0", "#7c5a3c"),
)


def colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(dict.fromkeys(names), cycle(PALETTE)))
