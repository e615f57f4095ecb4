"""`gnas demo`: the real job, on scenes that it draws itself."""

import os
from collections.abc import Sequence
from pathlib import Path

from detectron2.config import CfgNode

from gnas.config import load_config
from gnas.data.scenes import write_scenes
from gnas.engine.datasets import find_datasets
from gnas.engine.folder import holds_run
from gnas.engine.job import train
from gnas.engine.publishing import dispensable
from gnas.engine.trainer import MODEL_FILE
from gnas.model_file import ModelFile
from gnas.report.pictures import contact_sheet
from gnas.report.probe import survey
from recipnorm.common.errors import UserError
from recipnorm.common.storage import replacing

AFTERWORD = """
These scenes are synthetic, so the figures show only that the job works. For real photographs,
get the Diverse Weather Dataset (see datasets/README.md) and run:

    gnas check DATA
    DETECTRON2_DATASETS=DATA gnas train --config-file gnas_mini.yaml"""


def run_demo(folder: Path, opts: Sequence[str] = ()) -> None:
    """Running it again goes on where it stopped."""
    cfg = load_config("gnas_demo.yaml", ["OUTPUT_DIR", str(folder), *opts])
    scenes = folder / "scenes"
    if not holds_run(folder):
        print(f"Drawing synthetic street scenes into {scenes}")
        try:
            write_scenes(scenes, train=600, test=80)
        except OSError as error:
            raise UserError(f"{scenes}: {error.strerror}") from None
    os.environ["DETECTRON2_DATASETS"] = str(scenes)  # where any process of the job looks
    train(cfg, resume=holds_run(folder))
    if not (picture := folder / "demo.jpg").exists():
        with dispensable(picture):
            _draw_picture(cfg, picture)
    print(AFTERWORD)


def _draw_picture(cfg: CfgNode, path: Path) -> None:
    """The detections on two scenes of each kind of weather."""
    file = ModelFile.load(path.with_name(MODEL_FILE))
    datasets = find_datasets(cfg, training=False)
    domains = {datasets.domains[name]: records for name, records in datasets.test.items()}
    with replacing(path) as picture:
        picture.write(contact_sheet(survey(*file.build(cfg), domains, images=2), file.class_names))
    print(f"Picture: {path}")
