"""``report.html``: a finished run on one page."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from torch import nn

from gnas.data.loader import Record
from gnas.evaluation.bootstrap import RANKINGS_FILE, RESAMPLES, load_rankings
from gnas.evaluation.results import RESULTS_FILE, footnotes, label
from gnas.model_file import ModelFile
from gnas.report import accuracy, history, pictures
from gnas.report.cells import lay_out
from gnas.report.features import principal_components
from gnas.report.probe import survey
from gnas.report.published import is_comparable, published_table
from recipnorm import RecipNorm
from recipnorm.page.figures import Group
from recipnorm.page.gates import gate_charts
from recipnorm.page.palette import colours
from recipnorm.page.render import render
from recipnorm.page.tables import Table


def run_page(
    cfg: CfgNode, file: ModelFile, datasets: Mapping[str, Sequence[Record]], folder: Path
) -> str:
    """The page of the results in this folder, which are this model's on these datasets."""
    results = json.loads((folder / RESULTS_FILE).read_bytes())
    domains, classes = results["domains"], file.class_names
    notes = [*footnotes(results), *results["notes"]]
    rankings = {}
    if (folder / RANKINGS_FILE).exists():
        rankings = load_rankings(folder / RANKINGS_FILE, list(domains), len(classes))
    else:
        notes.append(f"{RANKINGS_FILE} is missing, so there are no intervals and no curves.")

    cfg, model = file.build(cfg)
    records = {label(d, results): datasets.get(domains[d]["dataset"], ()) for d in domains}
    sights = survey(cfg, model, records)
    phases = history.read_phases(folder)
    settings = [[key, str(value)] for key, value in results["settings"].items()]
    return render(
        "gnas.report",
        "run.html",
        title=folder.resolve().name,
        facts=list(_facts(file, model)),
        results=results,
        classes=classes,
        notes=notes,
        resamples=RESAMPLES,
        intervals=accuracy.bootstrap(rankings, results["targets"] if rankings else ()),
        published=published_table() if is_comparable(results) else None,
        curves=accuracy.curves(rankings, results, colours(classes)),
        threshold=pictures.THRESHOLD,
        detections={domain: pictures.detections(seen, classes) for domain, seen in sights.items()},
        grad_cams=pictures.grad_cams(sights, classes),
        features=principal_components(sights),
        gates=_gates(model),
        cells={kind: lay_out(nodes) for kind, nodes in (file.genotype or {}).items()},
        alphas=history.alphas(phases),
        losses=history.losses(phases),
        settings=Table("settings", ["key", "value"], settings),
    )


def _facts(file: ModelFile, model: nn.Module) -> Iterator[str]:
    config: Mapping[str, Any] = file.config
    yield file.protocol
    yield f"trained on {', '.join(config['DATASETS.TRAIN'])}"
    yield config["MODEL.ROI_BOX_HEAD.NAME"]
    if weight := config["MODEL.G_LOSS.WEIGHT"]:
        yield f"G-loss, λ = {weight:g}"
    yield f"{sum(p.numel() for p in model.parameters()) / 1e6:.1f} M parameters"
    yield f"{config['SOLVER.MAX_ITER']:,} steps"
    yield f"seed {config['SEED']}"


def _gates(model: nn.Module) -> Group | None:
    stages = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, RecipNorm):
            stage = re.search(r"\b(stem|res\d)\b", name)
            stages[stage[0] if stage else "backbone" if "bottom_up" in name else "fpn"].append(
                module
            )
    # The FPN registers its own layers before the ResNet that feeds them.
    ordered = sorted(stages.items(), key=lambda item: item[0] == "fpn")
    return gate_charts(dict(ordered)) if stages else None
