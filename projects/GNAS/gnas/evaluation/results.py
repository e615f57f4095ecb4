"""A run's `results.json`, and the table that shows it. A figure that does not exist is None."""

import math
from collections.abc import Collection, Mapping, Sequence
from statistics import fmean
from typing import Any

from tabulate import tabulate

from recipnorm.page.tables import markdown_text

RESULTS_FILE = "results.json"
_MEANS = ("AP50", "AP50_area")


def domain_result(dataset_name: str, scores: Mapping[str, Mapping[str, float]]) -> dict[str, Any]:
    """A domain's entry in `results.json`, from what `VOCEvaluator.evaluate` returned."""
    figures = {key: value for key, value in scores["bbox"].items() if math.isfinite(value)}
    classes = {}
    for key, boxes in scores["counts"].items():
        if key.startswith("boxes-"):
            name = key.removeprefix("boxes-")
            classes[name] = {"boxes": boxes, **{m: figures.get(f"{m}-{name}") for m in _MEANS}}
    return {
        "dataset": dataset_name,
        "images": scores["counts"]["images"],
        **{metric: figures.get(metric) for metric in (*_MEANS, "AP75")},
        "classes": classes,
    }


def summarize(
    domains: Mapping[str, dict[str, Any]],
    sources: Collection[str],
    missing: Sequence[str],
    protocol: str,
) -> dict[str, Any]:
    """The object in `results.json`.

    Args:
        domains: the `domain_result` of each domain that was scored.
        sources: the domains that were trained on. The target mean leaves them out, and also any
            domain without a box.
        missing: the domains that were asked for and not found.
    """
    targets = [d for d, result in domains.items() if d not in sources and _has_boxes(result)]
    return {
        "protocol": protocol,
        "domains": dict(domains),
        "target_mean": {
            metric: fmean(domains[d][metric] for d in targets) if targets else None
            for metric in _MEANS
        },
        "sources": [domain for domain in domains if domain in sources],
        "targets": targets,
        "missing": list(missing),
    }


def format_table(results: Mapping[str, Any]) -> str:
    """Domains by classes, with what a reader must know to compare the figures underneath."""
    domains = results["domains"]
    classes = list(dict.fromkeys(name for result in domains.values() for name in result["classes"]))

    rows = []
    for domain, result in domains.items():
        figures = [result["classes"].get(name, {}).get("AP50") for name in classes]
        figures += [result[metric] for metric in _MEANS]
        rows.append(
            [markdown_text(label(domain, results)), f"{result['images']:,}", *map(_figure, figures)]
        )
    if results["targets"]:
        means = [_figure(results["target_mean"][metric]) for metric in _MEANS]
        rows.append(["target mean", "", *[""] * len(classes), *means])

    headers = ["domain", "images", *map(markdown_text, classes), "mAP", "area mAP"]
    alignment = ["left", *["right"] * (len(headers) - 1)] if rows else None
    table = tabulate(rows, headers, tablefmt="pipe", colalign=alignment, disable_numparse=True)
    notes = [
        f"Protocol: {results['protocol']}. "
        "AP at IoU 0.5, in percent; the classes and mAP are VOC07's 11-point figure.",
        *footnotes(results),
        *results.get("notes", ()),
    ]
    return "\n".join([table, "", *map(markdown_text, notes)])


def label(domain: str, results: Mapping[str, Any]) -> str:
    return f"{domain} (source)" if domain in results["sources"] else domain


def footnotes(results: Mapping[str, Any]) -> list[str]:
    """What the means leave out."""
    lines = []
    for domain, result in results["domains"].items():
        absent = [name for name, entry in result["classes"].items() if not entry["boxes"]]
        if not _has_boxes(result):
            lines.append(f"{domain} has no boxes to find, and is left out of every mean.")
        elif absent:
            lines.append(f"Left out of {domain}'s mean, having no boxes: {', '.join(absent)}.")
    if results["missing"]:
        lines.append(f"Missing, and so not in the target mean: {', '.join(results['missing'])}.")
    if not results["targets"]:
        lines.append("No target domain was scored, so there is no target mean.")
    return lines


def _has_boxes(result: Mapping[str, Any]) -> bool:
    return result["AP50"] is not None


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"
