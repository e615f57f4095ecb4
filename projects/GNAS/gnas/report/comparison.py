"""The tables of `gnas report` and `gnas study`."""

from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean
from typing import Any

from gnas.data.classes import class_key
from gnas.evaluation.results import footnotes, label
from gnas.nas.genotype import KINDS, Nodes
from gnas.nas.operations import OPERATIONS
from gnas.report.published import is_comparable, published_table
from gnas.report.runs import Run, by_footing, by_settings
from recipnorm.page.tables import Cell, Spread, Table

# These have boxes enough that their mean hardly moves between seeds.
COMMON_CLASSES = ("car", "person", "truck")
_METRICS = {"AP50": "11-point", "AP50_area": "area"}

Groups = dict[str, list[Run]]


def compare(runs: Sequence[Run], metric: str, classes: bool) -> list[Table]:
    """A ranking, and the tables that go with it, for each protocol and set of data."""
    rankings, tables = by_footing(runs), []
    for number, members in enumerate(rankings, start=1):
        shared = members[0].results
        heading = shared["protocol"].capitalize()
        heading += f", ranking {number} of {len(rankings)}" if len(rankings) > 1 else ""
        groups = dict(sorted(by_settings(members).items(), key=lambda g: -_merit(g[1], metric)))
        published = [published_table()] if is_comparable(shared, metric) else []
        own = domain_table(groups, shared, metric), *published
        tables += under(heading, [*own, *detail_tables(groups, shared, metric, classes)])
    return tables


def under(heading: str, tables: Iterable[Table]) -> list[Table]:
    """Those that have rows, with this heading before their titles."""
    return [table._replace(title=f"{heading}: {table.title}") for table in tables if table.rows]


def detail_tables(
    groups: Groups, shared: dict[str, Any], metric: str, classes: bool
) -> Iterator[Table]:
    for domain in shared["domains"] if classes else ():
        yield _classes(groups, shared, domain, metric)
    yield _operations(groups)
    if sum(map(len, groups.values())) > 1:
        yield _settings(groups)


def _merit(runs: list[Run], metric: str) -> float:
    """The target mean or, where there is no target, the mean of what was scored."""
    domains = runs[0].results["targets"] or runs[0].results["domains"]
    spread = Spread.of(run.results["domains"][d][metric] for run in runs for d in domains)
    return spread.mean if spread else 0


def domain_table(groups: Groups, shared: dict[str, Any], metric: str, seeds: int = 0) -> Table:
    """A row for each group, in their order.

    Args:
        shared: the results of any of the runs, for what they have in common.
        seeds: how many runs a group should have. One with fewer says so.
    """
    domains, common = shared["domains"], _common_classes(shared)
    rows: list[list[Cell]] = [
        [
            name,
            f"{len(runs)} of {seeds}" if len(runs) < seeds else str(len(runs)),
            *(Spread.of(run.results["domains"][d][metric] for run in runs) for d in domains),
            Spread.of(run.results["target_mean"][metric] for run in runs),
            *([Spread.of(_mean_over(common, run, metric) for run in runs)] if common else []),
        ]
        for name, runs in groups.items()
    ]
    sizes = ", ".join(f"{result['images']:,} of {domain}" for domain, result in domains.items())
    notes = [
        "In percent, at IoU 0.5: the mean ± the sample standard deviation over seeds.",
        f"Trained on {', '.join(shared['trained_on'])}. Images scored: {sizes or 'none'}.",
        *footnotes(shared),
        *(
            f"{run.name}: {note}"
            for runs in groups.values()
            for run in runs
            for note in run.results["notes"]
        ),
    ]
    header = ["runs", "seeds", *(label(domain, shared) for domain in domains), "target mean"]
    if common:
        header.append("common classes")
        names = ", ".join(dict.fromkeys(name for names in common.values() for name in names))
        notes.insert(1, f"The last column is the target mean over these alone: {names}.")
    return Table(f"{_METRICS[metric]} mAP by domain", header, rows, " ".join(notes))


def _common_classes(results: dict[str, Any]) -> dict[str, list[str]]:
    """By target domain, those of which it has boxes."""
    common: dict[str, list[str]] = {}
    for domain in results["targets"]:
        for name, entry in results["domains"][domain]["classes"].items():
            if entry["boxes"] and class_key(name) in COMMON_CLASSES:
                common.setdefault(domain, []).append(name)
    return common


def _mean_over(classes: dict[str, list[str]], run: Run, metric: str) -> float:
    return fmean(
        fmean(run.results["domains"][domain]["classes"][name][metric] for name in names)
        for domain, names in classes.items()
    )


def _classes(groups: Groups, shared: dict[str, Any], domain: str, metric: str) -> Table:
    classes = shared["domains"][domain]["classes"]
    rows: list[list[Cell]] = []
    for name, runs in groups.items():
        results = [run.results["domains"][domain] for run in runs]
        figures = [Spread.of(r["classes"][k][metric] for r in results) for k in classes]
        rows.append([name, *figures, Spread.of(r[metric] for r in results)])
    boxes = ", ".join(f"{name} {entry['boxes']:,}" for name, entry in classes.items())
    title = f"{_METRICS[metric]} AP on {label(domain, shared)}"
    return Table(title, ["runs", *classes, "mAP"], rows, f"Boxes: {boxes}.")


def _operations(groups: Groups) -> Table:
    rows: list[list[Cell]] = []
    for name, runs in groups.items():
        for kind in KINDS:
            if cells := [run.genotype[kind] for run in runs if kind in run.genotype]:
                shares = [Spread.of(_share(op, cell) for cell in cells) for op in OPERATIONS]
                rows.append([f"{name}, {kind} cell", str(len(cells)), *shares])
    note = "In percent of a cell's branches, over seeds."
    return Table("share of each operation", ["runs", "seeds", *OPERATIONS], rows, note)


def _share(operation: str, nodes: Nodes) -> float:
    chosen = [name for node in nodes for name, _ in node]
    return 100 * chosen.count(operation) / len(chosen)


def _settings(groups: Groups) -> Table:
    settings = [runs[0].settings for runs in groups.values()]
    rows: list[list[Cell]] = [
        ["folders", *(", ".join(run.name for run in runs) for runs in groups.values())],
        ["SEED", *(", ".join(str(run.seed) for run in runs) for runs in groups.values())],
    ]
    for key in sorted(set().union(*settings)):
        values = [str(own.get(key, "default")) for own in settings]
        if len(set(values)) > 1:
            rows.append([key, *values])
    return Table("how the runs differ", ["setting", *groups], rows)
