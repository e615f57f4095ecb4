import csv

import pytest

from recipnorm.adaptation.benchmark import Route, choose_routes, name_domains, table
from recipnorm.adaptation.settings import Recipe
from recipnorm.cli import main
from tests.pages import page_of
from tests.recipnorm.adaptation.domain_files import (
    TINY,
    after_step,
    results_of,
    same_weights,
    train,
)


def benchmark(root, output, *options):
    paths = [str(root / name) for name in ("day", "dusk", "night")]
    return main(["benchmark", *paths, "--output", str(output), *TINY, *options])


def test_a_stopped_benchmark_goes_on_and_tabulates_its_runs(domains, tmp_path, monkeypatch, capsys):
    def interrupt(learner):
        if learner.recipe.seed == 1:
            raise KeyboardInterrupt

    options = "--tasks", "day:night", "--seed", "0", "1", "--distance", "l1"
    with monkeypatch.context() as patch:
        after_step(patch, 1, interrupt)
        assert benchmark(domains, tmp_path, *options) == 130
    assert benchmark(domains, tmp_path, *options) == 0
    assert capsys.readouterr().out.count("is finished") == 2

    runs = sorted(tmp_path.glob("day_to_night/cdan_rn/seed*"))
    assert train(domains, tmp_path / "alone", "--seed", "1", "--distance", "l1") == 0
    assert same_weights(runs[1], tmp_path / "alone") and not same_weights(*runs)
    rows = csv.reader((tmp_path / "benchmark.csv").read_text("utf-8").splitlines())
    [value] = [row[3] for row in rows if row[:3] == ["Accuracy", "CDAN + RN", "day → night"]]
    assert float(value) == pytest.approx(sum(results_of(run)["accuracy"] for run in runs) / 2)
    assert page_of(tmp_path, "benchmark.html").rows[0][2:] == ["day → night", "mean"]


def test_single_best_is_the_source_with_the_best_mean_over_seeds():
    both = Route(("a", "b"), "c")
    scores = dict(zip([*both.singles(), both], [(10, 70), (50, 60), (40, 42)], strict=True))
    results = {
        (route, Recipe(seed=s)): {"accuracy": scores[route][s]} for route in scores for s in (0, 1)
    }
    _, combined, best = table(results, [both], "accuracy").lines()
    assert combined == ["CDAN + RN, combined", "adaptation", "41.0 ± 1.4", "41.0 ± 1.4"]
    assert best == ["CDAN + RN, single best", "adaptation", "55.0 ± 7.1", "55.0 ± 7.1"]


def test_the_tasks_are_every_pair_or_each_domain_from_the_others(tmp_path):
    assert len({*choose_routes("abcd", None, pooled=False)}) == 12
    pooled = choose_routes("abc", None, pooled=True)
    assert [*map(str, pooled)] == ["b + c → a", "a + c → b", "a + b → c"]
    visda = [tmp_path / name / "image_list.txt" for name in ("train", "validation")]
    assert list(name_domains(visda)) == ["train", "validation"]


def test_what_would_stop_the_last_run_stops_the_first(root, tmp_path, capsys):
    (root / "night/mug/0.png").write_bytes(b"")
    assert benchmark(root, tmp_path / "out") == 1
    assert benchmark(root, tmp_path / "out", "--tasks", "day:dusk", "day:noon") == 1
    assert benchmark(root, tmp_path / "out", "--tasks", "day:dusk", "--group-size", "7") == 1
    (tmp_path / "benchmark.md").write_text("mine")
    assert benchmark(root, tmp_path, "--tasks", "day:dusk") == 1
    errors = capsys.readouterr().err
    assert "night/mug/0.png" in errors and "--tasks day:noon" in errors
    assert "groups of 7" in errors and "benchmark.md, which it did not write" in errors
    assert not list(tmp_path.glob("out/[!.]*"))
