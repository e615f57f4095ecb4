"""What papers report on the Diverse Weather Dataset."""

from collections.abc import Mapping
from typing import Any

from gnas.data.benchmark import CLASSES, DOMAINS, FULL_BOXES, FULL_IMAGES, SOURCE
from gnas.evaluation.results import label
from recipnorm.page.tables import Cell, Spread, Table

# In the order of DOMAINS, and then the target mean. None was not published.
Figures = tuple[float | None, ...]

_PLAIN = (51.1, 31.9, 26.6, 33.5, 14.5, 26.6)
_GNAS = (58.4, 36.4, 35.1, 45.0, 17.4, 33.5)
_NAS_ALONE = (None, 33.6, 28.0, 35.2, 16.1, 28.2)

# The numbered tables are those of the G-NAS paper.
PUBLISHED: dict[str, dict[str, Figures]] = {
    "overview": {
        "Faster R-CNN without FPN": _PLAIN,
        "G-NAS, AAAI 2024": _GNAS,
        "DivAlign, CVPR 2024": (52.8, 37.2, 38.1, 42.5, 24.1, 35.5),
        "SoMA with DINOv2-L, CVPR 2025": (69.4, 51.0, 59.3, 59.3, 47.6, 54.3),
    },
    "table1": {
        "Faster R-CNN without FPN": _PLAIN,
        "IBN-Net without FPN": (49.7, 29.6, 26.1, 32.1, 14.3, 25.5),
        "SW without FPN": (50.6, 30.8, 26.3, 33.4, 13.7, 26.1),
        "IterNorm without FPN": (43.9, 28.4, 22.8, 29.6, 12.6, 23.4),
        "ISW without FPN": (51.3, 31.8, 25.9, 33.2, 14.1, 26.3),
        "CDSD": (56.1, 33.5, 28.2, 36.6, 16.6, 28.7),
        "SHADE": (None, 33.4, 29.5, 33.9, 16.8, 28.4),
        "CLIP-the-Gap": (48.1, 32.0, 26.0, 34.4, 12.4, 26.2),
        "SRCD": (None, 35.9, 28.8, 36.7, 17.0, 29.6),
        "G-NAS": _GNAS,
    },
    "table4": {
        "neither": (None, 32.3, 27.0, 33.9, 14.8, 27.0),
        "G-loss": (None, 34.6, 31.9, 40.7, 17.0, 31.1),
        "NAS": _NAS_ALONE,
        "both": _GNAS,
    },
    "table5": {
        "0": _NAS_ALONE,
        "0.01": (None, 34.0, 31.2, 41.4, 17.5, 31.0),
        "0.1": (None, 34.1, 31.5, 41.6, 17.0, 31.1),
        "1": _GNAS,
        "2": (None, 34.6, 31.8, 42.0, 17.3, 31.4),
        "5": (None, 34.3, 31.0, 40.3, 16.9, 30.6),
        "10": (None, 32.3, 29.5, 39.3, 16.7, 29.5),
    },
}
_NOTE = (
    "As published, and not measured here: 11-point mAP on the full dataset, "
    "source-only, with ResNet-101 unless stated."
)


def is_comparable(results: Mapping[str, Any], metric: str = "AP50") -> bool:
    """Whether the run followed these papers' protocol, on every list of the full dataset."""
    domains = results["domains"].values()
    return (
        metric == "AP50"
        and results["protocol"] == "source-only"
        and results["trained_on"] == [f"{SOURCE}_train"]
        and {d["dataset"]: d["images"] for d in domains} == {n: FULL_IMAGES[n] for n in FULL_BOXES}
        and all(set(domain["classes"]) == set(CLASSES) for domain in domains)
    )


def published_table(name: str = "overview") -> Table:
    header = ["method", *(label(d, {"sources": [SOURCE]}) for d in DOMAINS), "target mean"]
    rows: list[list[Cell]] = [
        [f"{method} (published)", *(Spread.of([figure]) for figure in figures)]
        for method, figures in PUBLISHED[name].items()
    ]
    return Table("published figures", header, rows, _NOTE)
