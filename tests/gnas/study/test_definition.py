from pathlib import Path
from statistics import fmean

import pytest

from gnas import load_config
from gnas.cli import main
from gnas.config import flatten
from gnas.report.published import PUBLISHED
from gnas.study.command import SIZES
from gnas.study.definition import PACKAGED, load_study
from gnas.study.planning import plan
from tests.manual import ROOT


@pytest.mark.parametrize("size", SIZES)
def test_table_4_crosses_nas_with_g_loss_and_table_5_shares_two_rows(size, data):
    four, five = (
        {trial.row: trial for trial in plan(load_study(name, size).select([], [0]), [])}
        for name in ("table4", "table5.yaml")
    )
    models = {name: trial.cfg.MODEL for name, trial in four.items()}
    assert {name: (m.GNAS.GENOTYPE, m.G_LOSS.WEIGHT) for name, m in models.items()} == {
        "neither": ("random", 0),
        "G-loss": ("random", 1),
        "NAS": ("", 0),
        "both": ("", 1),
    }
    assert {m.RESNETS.DEPTH for m in models.values()} == {{"mini": 18, "full": 101}[size]}
    assert all(float(name) == trial.cfg.MODEL.G_LOSS.WEIGHT for name, trial in five.items())
    assert (five["0"].key, five["1"].key) == (four["NAS"].key, four["both"].key)
    assert (list(four), list(five)) == (list(PUBLISHED["table4"]), list(PUBLISHED["table5"]))


def test_the_baselines_rows_are_their_packaged_configs(data):
    trials = {t.row: t for t in plan(load_study("baselines").select([], [0]), [])}
    names = {
        "plain": "faster_rcnn",
        "IBN-Net": "ibn",
        "SW": "sw",
        "IterNorm": "iternorm",
        "ISW": "isw",
    }
    for row, name in names.items():
        opts = ["SEED", 0, "OUTPUT_DIR", trials[row].cfg.OUTPUT_DIR]
        assert flatten(trials[row].cfg) == flatten(load_config(f"{name}_mini.yaml", opts))


def test_every_packaged_study_is_documented():
    page = (ROOT / "docs/studies.md").read_text("utf-8")
    assert [file.stem for file in PACKAGED.iterdir() if f"| `{file.stem}` |" not in page] == []


def test_each_published_target_mean_is_that_of_its_row():
    for table in PUBLISHED.values():
        for _, *targets, mean in table.values():
            assert fmean(targets) == pytest.approx(mean, abs=0.06)


def test_a_row_wins_over_the_command_line_and_that_over_the_study(data, tmp_path):
    (tmp_path / "base.yaml").write_text("_BASE_: gnas_demo.yaml\nSEARCH: {ROUNDS: 4}")
    (tmp_path / "s.yaml").write_text(
        "config: base.yaml\nseeds: [7]\nSOLVER: {MAX_ITER: 1, WARMUP_ITERS: 1}\n"
        "rows: [{name: a}, {name: b, SOLVER: {MAX_ITER: 3}}]"
    )
    a, b = (t.cfg for t in plan(load_study(str(tmp_path / "s.yaml")), ["SOLVER.MAX_ITER", "2"]))
    assert (a.SOLVER.MAX_ITER, b.SOLVER.MAX_ITER) == (2, 3)
    assert (b.SOLVER.WARMUP_ITERS, b.SEARCH.ROUNDS, b.SEED) == (1, 4, 7)


@pytest.mark.parametrize(
    ("last_row", "words", "cause"),
    [
        ({"SOLVER.MAXITER": 1}, [], "s.yaml, row z: unknown key SOLVER.MAXITER (did you mean"),
        ({"SOLVER.MAX_ITER": 0}, [], "row z: SOLVER.MAX_ITER must be above 0"),
        ({"MODEL.GNAS.GENOTYPE": "no.json"}, [], "row z: no.json: cannot read the genotype"),
        ({"MODEL.WEIGHTS": "no.pth"}, [], "row z: MODEL.WEIGHTS: no.pth is neither"),
        ({"MODEL.RPN.IN_FEATURES": "p9"}, [], "row z: the config describes no model"),
        ({"DATASETS.TRAIN": "nowhere"}, [], "row z: DATASETS.TRAIN: no dataset nowhere"),
        ({"DATASETS.TEST": []}, [], "row z: nothing to score"),
        ({"config": "no.yaml"}, [], "row z: no config no.yaml"),
        ({"SEED": 1}, [], "row z: a study sets SEED itself: use --seeds"),
        ({"SEARCH.ROUNDS": 1}, [], "the rows a and z are the same"),
        ({}, ["--rows", "y"], "s.yaml has no row 'y', but a, z"),
        ({}, ["--seeds", "-1"], "--seeds takes whole numbers"),
        ({}, ["--seeds", *range(501)], "at most 1,000 runs"),
        ({}, ["--seeds", "0", "SOLVER.MAXITER", "1"], "command line: unknown key"),
        ({}, ["SOLVER.MAX_ITER", "1", "--no-train"], "put --no-train before"),
        ({}, ["OUTPUT_DIR", "x"], "use --output"),
        ({}, ["--num-gpus", "3", "MODEL.DEVICE", "cpu"], "must be a multiple of 3"),
        ({}, ["--rows", "a", "--results", "s.yaml"], "s.yaml: cannot be written"),
        ({}, ["--rows", "a", "--output", "s.yaml"], "cannot be written"),
        ({"SEARCH.ROUNDS": 2}, ["--rows", "z", "SEARCH.ROUNDS", "3"], "would change nothing"),
    ],
)
def test_a_mistake_in_any_row_is_one_line_before_any_run(last_row, words, cause, study, trained):
    study({"a": {}, "z": last_row}, *words, status=1)
    (line,) = study.err.splitlines()
    assert cause in line
    assert not trained


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "neither a file nor one of"),
        ("rows: [", "not valid YAML"),
        ("title: t", "expected `rows:`"),
        ("rows: {a: {SEED: 1}}", "expected `rows:`"),
        ("rows: [a]", "row 1: expected `- name:"),
        ("rows: [{name: 1.10}]", "row 1: it needs a name, in quotes"),
        ("rows: [{name: a}]", "row 1: neither it nor the study has a `config`"),
        ("rows: [{name: a, conf: x}]", "row 1: conf is not a config key"),
        ("config: x\nrows: [{name: a}, {name: a}]", "two rows are named a"),
        ("config: {full: x}\nrows: [{name: a}]", "names no file for --size mini"),
        ("config: x\nrows: [{name: a}]\nseeds: 2", "`seeds` takes a list"),
        ("config: x\nrows: [{name: a}]\npublished: table9", "`published` must be one of"),
    ],
)
def test_a_mistake_in_the_file_is_one_line(text, cause, trained, capsys):
    if text:
        Path("s.yaml").write_text(text)
    assert main(["study", "s.yaml"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "s.yaml" in line
    assert cause in line
