"""A study's tables: those of `gnas report`, with the rows in the study's order."""

from collections.abc import Mapping, Sequence

from gnas.config import flatten
from gnas.report.comparison import Groups, detail_tables, domain_table, under
from gnas.report.published import is_comparable, published_table
from gnas.report.runs import Run, by_footing
from gnas.study.definition import Study
from gnas.study.planning import Trial
from recipnorm.page.tables import Table


def study_tables(
    study: Study,
    trials: Sequence[Trial],
    found: Mapping[str, Run],
    metric: str,
    classes: bool,
    published: bool,
) -> list[Table]:
    """Rows with other protocols or other data get tables of their own.

    Args:
        found: the finished runs, by their trials' keys.
        published: show the published figures also where they cannot be compared.
    """
    tables = []
    parts = by_footing(trial.expected for trial in trials)
    for number, part in enumerate(parts, start=1):
        groups: Groups = {expected.name: [] for expected in part}
        for trial in trials:
            if trial.row in groups and trial.key in found:
                groups[trial.row].append(found[trial.key])
        if not (finished := {name: runs for name, runs in groups.items() if runs}):
            continue
        shared = next(iter(finished.values()))[0].results
        main = domain_table(groups, shared, metric, len(study.seeds))
        main = main._replace(note=f"{main.note} {_recipe(study, trials)}")
        heading = f"{study.title}, {shared['protocol']}"
        heading += f", part {number} of {len(parts)}" if len(parts) > 1 else ""
        tables += under(heading, [main, *detail_tables(finished, shared, metric, classes)])

    closing = [_missing(trials, found)]
    comparable = bool(found) and all(is_comparable(run.results, metric) for run in found.values())
    if study.published and (comparable or published):
        table = published_table(study.published)
        warning = "" if comparable else " They cannot be compared with this study's figures."
        closing.append(table._replace(note=table.note + warning))
    return tables + under(study.title, closing)


def _recipe(study: Study, trials: Sequence[Trial]) -> str:
    configs = ", ".join(dict.fromkeys(row.config.name for row in study.rows))
    # The portable settings hide the paths, apart from the test lists, which the note has named.
    overrides = dict.fromkeys(
        f"{key} {(flatten(trial.cfg) | trial.expected.settings)[key]!r}"
        for trial in trials
        for key in trial.overrides
        if key not in ("DATASETS.TEST", "DATASETS.SOURCE_TEST")
    )
    changed = f" Set on the command line: {'; '.join(overrides)}." if overrides else ""
    return f"From {configs}, with the seeds {', '.join(map(str, study.seeds))}.{changed}"


def _missing(trials: Sequence[Trial], found: Mapping[str, Run]) -> Table:
    seeds: dict[str, list[str]] = {}
    for trial in trials:
        if trial.key not in found:
            seeds.setdefault(trial.row, []).append(str(trial.cfg.SEED))
    rows = [[row, ", ".join(missing)] for row, missing in seeds.items()]
    return Table("missing runs", ["runs", "seeds"], rows)
