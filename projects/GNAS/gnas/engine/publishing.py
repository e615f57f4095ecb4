"""The end of a run: its results, and then its report, which may fail at no cost to them."""

import json
from pathlib import Path

from detectron2.config import CfgNode

from gnas.engine.datasets import Datasets
from gnas.engine.scoring import score
from gnas.evaluation.bootstrap import RANKINGS_FILE, save_rankings
from gnas.evaluation.results import RESULTS_FILE, format_table
from gnas.model_file import ModelFile
from recipnorm.common.log import dispensable, logger
from recipnorm.common.storage import replacing, save_text

REPORT_FILE = "report.html"


def publish(cfg: CfgNode, file: ModelFile, datasets: Datasets) -> None:
    """Score the model into ``OUTPUT_DIR``. Every process must call this, and the first writes."""
    if (scores := score(cfg, file, datasets)) is None:
        return
    folder = Path(cfg.OUTPUT_DIR)
    for stale in (REPORT_FILE, RANKINGS_FILE):
        (folder / stale).unlink(missing_ok=True)
    # The results mark a run as finished, so they take their name last.
    with replacing(folder / RESULTS_FILE) as results:
        results.write(json.dumps(scores.results, indent=2).encode() + b"\n")
        results.flush()
        with dispensable(folder / RANKINGS_FILE):
            save_rankings(scores.rankings, folder / RANKINGS_FILE)
    logger.info(f"\n{format_table(scores.results)}\n\nSaved in {folder}")
    write_report(cfg, file, datasets)


def write_report(cfg: CfgNode, file: ModelFile, datasets: Datasets) -> None:
    path = Path(cfg.OUTPUT_DIR, REPORT_FILE)
    with dispensable(path):
        # Only now: matplotlib and scikit-learn are slow to load, and one process needs them.
        from gnas.report.page import run_page

        save_text(run_page(cfg, file, datasets.test, path.parent), path)
        logger.info(f"Report: {path}")
