import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from filelock import FileLock

from gnas.cli import main
from gnas.data.loader import TrainingBatches
from gnas.engine import job
from gnas.nas.genotype import dumps, random_genotype
from recipnorm.common.errors import UserError
from tests.commands import results_of, stored, train
from tests.manual import SMALL, blocks, commands

MAIN, MISSING = "s, source-only: 11-point mAP by domain", "s: missing runs"
FIXED = {"MODEL.GNAS.GENOTYPE": "random"}
RESULTS = Path("results/mini")


@pytest.fixture
def record(finished_run, trained):
    """Copies the run that an empty row asks for into the results, as a user would."""

    def record(name, ap=10.0, seed=0, change=lambda results: None):
        results = results_of(finished_run) | {"seed": seed}
        results["target_mean"]["AP50"] = ap
        change(results)
        (RESULTS / name).mkdir(parents=True)
        (RESULTS / name / "results.json").write_text(json.dumps(results))
        shutil.copy(finished_run / "genotype.json", RESULTS / name)

    return record


def test_a_study_trains_what_it_lacks_and_another_shares_its_runs(study, record, trained):
    record("by hand")
    tables = study({"fixed": FIXED, "searched": {}})
    assert [cfg.MODEL.GNAS.GENOTYPE for cfg in trained] == ["random"]
    assert list(tables[MAIN]) == ["fixed", "searched"]
    assert MISSING not in tables
    (folder,) = RESULTS.glob("s-fixed_*_seed0")
    assert sorted(file.name for file in folder.iterdir()) == ["genotype.json", "results.json"]
    assert results_of(folder) == results_of(Path(trained[0].OUTPUT_DIR))
    assert len(list(Path("output/studies").glob("s_mini.*"))) == 4

    shutil.rmtree(folder)  # as if it had been killed before the record was made
    study({"other name": FIXED}, "SOLVER.CHECKPOINT_PERIOD", 1, file="other.yaml")
    shutil.rmtree("output")
    assert study({"fixed": FIXED, "searched": {}})[MAIN] == tables[MAIN]
    assert len(trained) == 1


def test_seeds_are_averaged_and_what_is_missing_is_marked(study, record, trained):
    for seed, ap in (0, 10.0), (1, 15.0), (7, 90.0):
        record(f"run{seed}", ap, seed)
    tables = study({"fixed": FIXED, "searched": {}}, "--no-train", "--seeds", 0, 1, 2)
    row = tables[MAIN]["searched"]
    assert list(map(float, row["target mean"])) == pytest.approx([12.5, np.std([10, 15], ddof=1)])
    assert (row["seeds"][0], tables[MAIN]["fixed"]["seeds"][0]) == ("2 of 3", "0 of 3")
    assert tables[MAIN]["fixed"]["target mean"] == ("", "")
    assert [row["seeds"][0] for row in tables[MISSING].values()] == ["0, 1, 2", "2"]
    assert not trained


def test_no_run_with_other_settings_or_data_is_mixed_in(study, record):
    changes = [
        lambda results: results.update(seed=1),
        lambda results: results.update(protocol="adaptation"),
        lambda results: results.update(training_fingerprint="other"),
        lambda results: results["input_hashes"].update(labelled="other"),
        lambda results: results["input_hashes"].update({"MODEL.WEIGHTS": "other"}),
        lambda results: results["settings"].update({"SEARCH.ROUNDS": 2}),
        lambda results: results["settings"].update(FIXED),
        lambda results: results["settings"].pop("SOLVER.MAX_ITER"),
        lambda results: results["domains"]["dusk_rainy"].update(fingerprint="other"),
        lambda results: results["domains"]["dusk_rainy"]["classes"].pop("bus"),
        lambda results: results["domains"].pop(results["targets"].pop()),
        lambda results: results["sources"].append(results["targets"].pop()),
    ]
    for number, change in enumerate(changes):
        record(f"other{number}", change=change)
    assert list(study({"a": {}}, "--no-train")) == [MISSING]
    record("the one", 42.0)
    file = RESULTS / "the one/results.json"  # as a formatter may leave it
    file.write_text(json.dumps(json.loads(file.read_text(), parse_int=float), sort_keys=True))
    assert study({"a": {}}, "--no-train")[MAIN]["a"]["target mean"] == ("42.0", "")


def test_files_count_by_their_contents_and_no_path_is_kept(study, finished_run, data, tmp_path):
    def files(folder):
        lists = [next(folder.glob(f"{domain}/**/train.txt")) for domain in ("*clear", "*foggy")]
        return [
            *("MODEL.GNAS.GENOTYPE", folder / "cells.json", "MODEL.WEIGHTS", folder / "start.pth"),
            *("DATASETS.TRAIN", lists[0], "DATASETS.TEST", lists[1]),
            *("MODEL.DANN.WEIGHT", 0.1, "MODEL.DANN.IN_FEATURES", "res3"),
            *("DATASETS.UNLABELLED", next(folder.glob("night_rainy/**/JPEGImages"))),
        ]

    def counts(folder, *flags):
        tables = study({"a": {}}, "--no-train", *flags, *files(folder))
        assert (MISSING in tables) != ("s, adaptation: 11-point mAP by domain" in tables)
        return MISSING not in tables

    first = shutil.copytree(data, tmp_path / "first")
    (first / "cells.json").write_text(dumps(random_genotype(3)))
    shutil.copy(finished_run / "model_final.pth", first / "start.pth")
    assert train(tmp_path / "plain", *files(first)) == 0
    assert counts(first, "--adopt", tmp_path / "plain", finished_run)
    assert f"{finished_run} is not adopted" in study.err
    for file in *RESULTS.glob("*/*"), *Path("output/studies").glob("s_mini.*"):
        assert tmp_path.name not in file.read_text("utf-8")

    moved = shutil.copytree(first, tmp_path / "moved")
    (moved / "cells.json").write_text(json.dumps(random_genotype(3)))
    assert counts(moved)
    changes = [
        lambda: (moved / "cells.json").write_text(dumps(random_genotype(4))),
        lambda: torch.save(stored(finished_run) | {"model": {}}, moved / "start.pth"),
        lambda: next(moved.glob("night_rainy/**/*.jpg")).unlink(),
    ]
    for change in changes:
        shutil.copytree(first, moved, dirs_exist_ok=True)
        change()
        assert not counts(moved)


def test_a_domain_that_goes_by_its_path_loses_it(study, data, tmp_path):
    fog = shutil.copytree(data / "dusk_rainy", tmp_path / "mine/daytime_foggy")
    lists = f"[daytime_foggy_train, {fog}]"
    assert MISSING not in study({"a": FIXED}, "DATASETS.TEST", lists)
    (run,), (kept,) = Path("output/studies/runs").iterdir(), RESULTS.iterdir()
    assert str(fog) in results_of(run)["targets"]
    assert tmp_path.name not in str(results_of(kept))


def test_an_interrupted_run_goes_on_where_it_stopped(study, trained, monkeypatch):
    steps, batch = [], TrainingBatches.__getitem__

    def interrupt(self, step):
        steps.append(step)
        if steps == [0, 1]:
            signal.raise_signal(signal.SIGTERM)
        return batch(self, step)

    monkeypatch.setattr(TrainingBatches, "__getitem__", interrupt)
    study({"a": FIXED, "never begun": {}}, status=128 + signal.SIGTERM)
    assert MISSING not in study({"renamed": FIXED}, "--resume")
    assert steps == [0, 1, 2]
    assert len({cfg.OUTPUT_DIR for cfg in trained}) == 1


def test_a_claimed_run_is_left_to_its_invocation_and_a_failure_stops_no_other(study, monkeypatch):
    begun = []

    def diverge(cfg, **_):
        begun.append((cfg.SEED, cfg.MODEL.GNAS.GENOTYPE, Path(cfg.OUTPUT_DIR).name))
        raise UserError("diverged")

    monkeypatch.setattr(job, "train", diverge)
    rows = {"a": {}, "b": FIXED}
    assert list(study(rows, "--seeds", 5, 3, status=1)) == [MISSING]
    assert "row b, seed 3: diverged" in study.err
    assert [run[:2] for run in begun] == [(5, ""), (5, "random"), (3, ""), (3, "random")]
    with FileLock(Path("output/studies/.locks", begun[0][2].removeprefix("s-a_"))):
        study(rows, "--seeds", 5, status=1)
    assert begun[4:] == begun[1:2]
    assert "Another invocation is training row a, seed 5" in study.err


def test_a_file_that_changes_during_the_study_is_noticed(study, monkeypatch):
    def change_and_train(cfg, train=job.train, **options):
        Path("cells.json").write_text(dumps(random_genotype(1)))
        train(cfg, **options)

    Path("cells.json").write_text(dumps(random_genotype(0)))
    monkeypatch.setattr(job, "train", change_and_train)
    assert list(study({"a": {"MODEL.GNAS.GENOTYPE": "cells.json"}}, status=1)) == [MISSING]
    assert "changed meanwhile" in study.err


def test_rows_on_other_data_get_a_table_of_their_own(study, record):
    record("all")
    tables = study({"all": {}, "fog": {"DATASETS.TEST": "daytime_foggy_train"}}, "--no-train")
    assert list(tables["s, source-only, part 1 of 2: 11-point mAP by domain"]) == ["all"]
    assert list(tables[MISSING]) == ["fog"]


def test_published_figures_are_labelled_and_kept_from_other_data(study, record):
    record("run")
    assert "published" not in str(study({"a": {}}, published="table1"))
    table = study({"a": {}}, "--published", published="table1")["s: published figures"]
    assert table["SRCD (published)"]["target mean"] == ("29.6", "")
    assert "cannot be compared" in Path("output/studies/s_mini.md").read_text("utf-8")


def test_the_manuals_commands(trained, capsys):
    Path("genotype.json").write_text(dumps(random_genotype(0)))
    Path("widths.yaml").write_text(*blocks("docs/studies.md", "yaml"))
    for _, command, *words in commands("docs/studies.md"):
        assert main([command, "--no-train", *words, *SMALL]) == 0
        assert "missing runs" in capsys.readouterr().out


def test_record_of_older_training_code_is_trained_again(study, record, trained):
    record("old", change=lambda results: results.pop("training_version"))
    study({"searched": {}})
    assert len(trained) == 1 and "1 record(s) of another training version" in study.err
    assert (RESULTS / "old/results.json").exists()


def test_tables_do_not_replace_other_files(study, record, capsys):
    record("run")
    command = ["report", str(RESULTS / "run"), "--output", "tables"]
    assert [main(command), main(command), main([*command, "--overwrite"])] == [0, 1, 0]
    Path("tables/s_mini.md").write_text("notes")
    study({"searched": {}}, "--output", "tables", status=1)
    assert Path("tables/s_mini.md").read_text() == "notes"
