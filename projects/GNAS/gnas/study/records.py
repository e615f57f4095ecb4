"""The folder of finished runs: two small files a run, which hold no path and can be committed."""

import json
from pathlib import Path
from typing import Any

from gnas.evaluation.results import RESULTS_FILE
from gnas.nas.genotype import GENOTYPE_FILE, dumps
from gnas.report.runs import INPUTS_KEY, VERSION_KEY, Run, read_run
from recipnorm.common.storage import save_text

# For each setting that names files: its value, and a name for what those files hold.
Contents = dict[str, tuple[Any, str]]


def read_records(folder: Path) -> list[Run]:
    files = sorted(folder.glob(f"*/{RESULTS_FILE}"))
    return [read_run(file.parent, file.parent.name) for file in files]


def save_record(run: Run, folder: Path) -> None:
    if run.genotype:
        save_text(dumps(run.genotype), folder / GENOTYPE_FILE)
    # Last, since this is what makes the folder a run.
    save_text(json.dumps(run.results, indent=2) + "\n", folder / RESULTS_FILE)


def portable(run: Run, contents: Contents) -> Run:
    """The run as any machine would have described it. Doing this twice changes nothing more."""
    settings = {k: v for k, v in run.settings.items() if k not in (VERSION_KEY, INPUTS_KEY)}
    for key, (value, name) in contents.items():
        if settings.get(key) == value:
            settings[key] = name
    # Fingerprints speak for the labelled data, so the last part of a path is enough.
    trained_on = [Path(name).name for name in run.results["trained_on"]]
    if "DATASETS.TRAIN" in settings:
        settings["DATASETS.TRAIN"] = [Path(str(name)).name for name in settings["DATASETS.TRAIN"]]
    domains = {
        domain: result | {"dataset": Path(result["dataset"]).name}
        for domain, result in run.results["domains"].items()
    }
    text = json.dumps(
        run.results | {"domains": domains, "trained_on": trained_on, "settings": settings}
    )
    # Where short names clash, a domain goes by its path: as a key, in lists and in notes.
    for domain in sorted(domains, key=len, reverse=True):
        if Path(domain).is_absolute():
            name = f"{Path(domain).name}#{domains[domain]['fingerprint'][:6]}"
            text = text.replace(json.dumps(domain)[1:-1], json.dumps(name)[1:-1])
    return Run.of(run.name, json.loads(text), run.genotype)
