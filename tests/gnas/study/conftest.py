import csv
from pathlib import Path

import pytest
import yaml

from gnas.cli import main
from gnas.engine import job, publishing
from tests.commands import TINY


@pytest.fixture
def trained(data, tmp_path, monkeypatch):
    """An empty working directory. The list gets the config of each training that starts."""
    monkeypatch.chdir(tmp_path)
    for module in job, publishing:  # the page takes longer than the run
        monkeypatch.setattr(module, "write_report", lambda *_: None)
    started, train = [], job.train

    def spy(cfg, *args, **options):
        started.append(cfg)
        train(cfg, *args, **options)

    monkeypatch.setattr(job, "train", spy)
    return started


@pytest.fixture
def study(trained, capsys):
    """Runs a study of these rows at tiny size, and gives {title: {row: {column: (value, sd)}}}."""

    def study(rows, *words, status=0, file="s.yaml", **fields):
        entries = [{"name": name} | settings for name, settings in rows.items()]
        fields = {"config": "gnas_demo.yaml", "seeds": [0], "rows": entries} | fields
        Path(file).write_text(
            yaml.safe_dump(dict(zip(TINY[::2], TINY[1::2], strict=True)) | fields)
        )
        capsys.readouterr()
        assert main(["study", file, "--format", "csv", *map(str, words)]) == status
        out, study.err = capsys.readouterr()
        tables = {}
        lines = out.partition("table,row,column,value,sd\n")[2].splitlines()
        for title, row, column, *cell in csv.reader(lines):
            tables.setdefault(title, {}).setdefault(row, {})[column] = tuple(cell)
        return tables

    return study
