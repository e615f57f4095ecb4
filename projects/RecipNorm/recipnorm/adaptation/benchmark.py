"""Every task of a benchmark with every recipe, and the table of their results."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from ..common.errors import UserError
from ..common.storage import locked
from ..page.saving import check_tables, save_tables
from ..page.tables import Cell, Spread, Table, to_markdown
from . import folder as files
from .batches import Pictures
from .classifier import Classifier
from .domains import read_domain
from .job import choose_device, run
from .scores import METRICS
from .settings import Conduct, Recipe
from .task import Selection, Task, make_task


class Route(NamedTuple):
    """A task, by the names of its domains."""

    sources: tuple[str, ...]
    target: str

    def __str__(self) -> str:
        return f"{' + '.join(self.sources)} → {self.target}"

    def singles(self) -> list["Route"]:
        return [Route((source,), self.target) for source in self.sources]

    def folder(self, recipe: Recipe) -> Path:
        task = f"{'+'.join(self.sources)}_to_{self.target}"
        return Path(task, f"{recipe.method}_{recipe.norm}", f"seed{recipe.seed}")


Results = Mapping[tuple[Route, Recipe], dict[str, Any]]


def name_domains(paths: Sequence[Path]) -> dict[str, Path]:
    """By their own names or, as for VisDA's two `image_list.txt`, by their folders'."""
    whole = [path.absolute() for path in paths]
    for names in [p.name if p.is_dir() else p.stem for p in whole], [p.parent.name for p in whole]:
        if len({*names}) == len(paths) > 1:
            return dict(zip(names, paths, strict=True))
    raise UserError("a benchmark needs two or more domains with different names, as in office31/*")


def choose_routes(names: Sequence[str], tasks: Sequence[str] | None, pooled: bool) -> list[Route]:
    if pooled and len(names) < 3:
        raise UserError("--multi-source needs three domains or more")
    if pooled:
        return [Route(tuple(name for name in names if name != target), target) for target in names]
    if not tasks:
        return [Route((source,), target) for source, target in permutations(names, 2)]
    routes = []
    for task in dict.fromkeys(tasks):
        source, _, target = task.partition(":")
        sources = (source,) if source in names else tuple(source.split("+"))
        if not {*sources, target} <= {*names}:
            raise UserError(f"--tasks {task}: write SOURCE:TARGET, with {', '.join(names)}")
        routes.append(Route(sources, target))
    return routes


def run_benchmark(
    paths: Mapping[str, Path],
    routes: Sequence[Route],
    recipes: Sequence[Recipe],
    selection: Selection,
    conduct: Conduct,
    folder: Path,
) -> None:
    """Finished runs are only read, so the same command goes on from wherever it was stopped."""
    domains = {name: read_domain(path) for name, path in paths.items()}
    tasks = {
        part: make_task([domains[name] for name in part.sources], domains[part.target], selection)
        for route in routes
        for part in (*route.singles(), route)
    }
    plan = {(route, recipe): folder / route.folder(recipe) for recipe in recipes for route in tasks}
    choose_device(conduct.device)
    with locked(folder):
        pictures = Pictures(recipes[0].image_size, pixel_range=recipes[0].pixel_range)
        _check(tasks, recipes, pictures, folder)
        results = {}
        for number, ((route, recipe), place) in enumerate(plan.items(), start=1):
            print(f"\nRun {number} of {len(plan)}: {route}, seed {recipe.seed}", flush=True)
            results[route, recipe] = run(tasks[route], recipe, conduct, place, True, pictures)
        tables = [table(results, routes, metric) for metric in METRICS]
        facts = [recipes[0].backbone, f"{len(plan)} runs"]
        save_tables(tables, folder / "benchmark", "RecipNorm", ", ".join(paths), facts)
    print(f"\n{to_markdown(tables)}\nSaved as {folder / 'benchmark'}.md, .csv, .tex and .html")


def _check(
    tasks: Mapping[Route, Task], recipes: Sequence[Recipe], pictures: Pictures, folder: Path
) -> None:
    """Whatever would refuse the last run refuses the first."""
    check_tables(folder / "benchmark", overwrite=True)  # continuing a benchmark updates its table
    for recipe in [recipe for recipe in recipes if recipe.group_size][:1]:
        Classifier.for_training(recipe, ["any"])
    for route, task in tasks.items():
        if not task.target.labels:
            raise UserError(f"{task.target.origins[0]}: a benchmark's target needs labels")
        data = files.describe(task)
        for recipe in recipes:
            files.admit(place := folder / route.folder(recipe), recipe, data, resume=True)
            if not (place / files.RESULTS).exists():
                pictures.check([*task.source.paths, *task.target.paths])


def table(results: Results, routes: Sequence[Route], metric: str) -> Table:
    by_row: dict[tuple[str, str], list[Recipe]] = defaultdict(list)
    for recipe in dict.fromkeys(recipe for _, recipe in results):
        by_row[recipe.title, recipe.protocol].append(recipe)
    pooled = any(len(route.sources) > 1 for route in routes)

    rows: list[list[Cell]] = []
    for (title, protocol), recipes in by_row.items():
        by_seed = {route: [results[route, r][metric] for r in recipes] for route, _ in results}
        variants = {"": [by_seed[route] for route in routes]}
        if pooled:
            best = [max((by_seed[one] for one in route.singles()), key=fmean) for route in routes]
            variants = {", combined": variants[""], ", single best": best}
        for variant, columns in variants.items():
            means = [fmean(seed) for seed in zip(*columns, strict=True)]
            rows.append([title + variant, protocol, *map(Spread.of, [*columns, means])])

    seeds = ", ".join(dict.fromkeys(str(recipe.seed) for _, recipe in results))
    note = f"The last step's, in percent: the mean and standard deviation over the seeds ({seeds})."
    if pooled:
        note += " Single best picks a source by its score on the target, so it is an upper bound."
    header = ["method", "protocol", *map(str, routes), "mean"]
    return Table(METRICS[metric].capitalize(), header, rows, note)
