import csv
import json
import shutil

import numpy as np
import pytest

from gnas.cli import main
from gnas.data.benchmark import FULL_IMAGES
from tests.commands import results_of, train
from tests.pages import page_of


@pytest.fixture
def make(finished_run, tmp_path):
    """Writes a run of which only results.json and genotype.json are left."""

    def make(name, ap=10.0, seed=0, pools=0, change=lambda results: None, **fields):
        results = results_of(finished_run) | {"seed": seed} | fields
        for figures in (*results["domains"].values(), results["target_mean"]):
            figures.update(AP50=ap, AP50_area=2 * ap)
        change(results)
        branches = [["max_pool_3x3" if i < pools else "skip_connect", i % 2] for i in range(8)]
        nodes = [branches[i : i + 2] for i in range(0, 8, 2)]
        folder = tmp_path / name
        folder.mkdir()
        (folder / "results.json").write_text(json.dumps(results))
        (folder / "genotype.json").write_text(json.dumps({"normal": nodes, "reduction": nodes}))
        return folder

    return make


@pytest.fixture
def report(capsys):
    """The tables, as {title: {row: {column: (value, sd)}}}."""

    def report(*arguments):
        capsys.readouterr()
        assert main(["report", "--format", "csv", *map(str, arguments)]) == 0
        tables = {}
        for table, row, column, *cell in list(csv.reader(capsys.readouterr().out.splitlines()))[1:]:
            tables.setdefault(table, {}).setdefault(row, {})[column] = tuple(cell)
        return tables

    return report


def rounds(number):
    return lambda results: results["settings"].update({"SEARCH.ROUNDS": number})


def rankings(tables):
    return [list(rows) for title, rows in tables.items() if "mAP by domain" in title]


def test_seeds_are_averaged_and_other_settings_are_ranked_beside_them(make, report):
    values, pools = [10.0, 14.0, 21.0], [0, 2, 8]
    runs = [make(f"gnas_{i}", values[i], seed=i, pools=pools[i]) for i in range(3)]
    runs.append(make("wide", 30.0, change=rounds(2)))
    runs.append(make("long", 1.0, change=rounds(3)))
    tables = report(*runs, runs[0])
    assert rankings(tables) == [["wide", "gnas", "long"]]

    def figures(title, row, column):
        return [float(x) for x in tables[f"Source-only: {title}"][row][column] if x]

    spread = np.array([np.mean(values), np.std(values, ddof=1)])
    assert figures("11-point mAP by domain", "gnas", "night_rainy") == pytest.approx(spread)
    assert figures("11-point mAP by domain", "wide", "target mean") == [30]
    shares = figures("share of each operation", "gnas, normal cell", "max_pool_3x3")
    assert shares == pytest.approx([np.mean([0, 25, 100]), np.std([0, 25, 100], ddof=1)])
    differences = tables["Source-only: how the runs differ"]
    assert list(differences) == ["folders", "SEED", "SEARCH.ROUNDS"]
    assert [text for text, _ in differences["SEARCH.ROUNDS"].values()] == ["2", "default", "3"]
    tables = report(*runs, "--metric", "AP50_area")
    assert figures("area mAP by domain", "gnas", "target mean") == pytest.approx(2 * spread)


@pytest.mark.parametrize(
    "change",
    [
        lambda results: results.update(protocol="adaptation"),
        lambda results: results.update(trained_on=["other"]),
        lambda results: results.update(training_fingerprint="other"),
        lambda results: results["domains"]["dusk_rainy"].update(fingerprint="other"),
        lambda results: results["domains"].pop(results["targets"].pop()),
    ],
)
def test_runs_on_another_footing_are_ranked_apart(change, make, report):
    assert rankings(report(make("a"), make("b", seed=1, change=change))) == [["a"], ["b"]]


def test_the_common_classes_are_averaged_by_domain_where_they_have_boxes(make, report):
    def classes(*by_target):
        def change(results):
            for domain, aps in zip(results["targets"], by_target, strict=True):
                results["domains"][domain]["classes"] = {
                    name: {"boxes": int(ap is not None), "AP50": ap, "AP50_area": ap}
                    for name, ap in ({"bus": 99} | aps).items()
                }

        return change

    def row(run):
        return report(run)["Source-only: 11-point mAP by domain"][run.name]

    some = classes({"Car": 10, "person": 20, "truck": 60}, {"Car": 50, "truck": None}, {}, {})
    assert row(make("some", change=some))["common classes"] == ("40.0", "")
    assert "common classes" not in row(make("none", change=classes({"car": None}, {}, {}, {})))


def test_a_genotype_file_counts_by_its_contents(make, report):
    def given(path):
        return lambda results: results["settings"].update({"MODEL.GNAS.GENOTYPE": path})

    runs = [
        make("a_0", change=given("one.json")),
        make("a_1", seed=1, change=given("other.json")),
        make("b", seed=2, pools=1, change=given("one.json")),
    ]
    assert rankings(report(*runs)) == [["a", "b"]]


def test_a_moved_dataset_is_the_same_and_a_changed_label_is_not(
    finished_run, scenes, tmp_path, monkeypatch, report
):
    data = shutil.copytree(scenes, tmp_path / "data")
    label = next(data.glob("night_rainy/**/*.xml"))
    label.write_text(label.read_text().replace("</xmax>", ".5</xmax>", 1))
    monkeypatch.setenv("DETECTRON2_DATASETS", str(data))
    assert train(tmp_path / "run", "SEED", 5, "SOLVER.CHECKPOINT_PERIOD", 2) == 0
    ours, theirs = results_of(tmp_path / "run"), results_of(finished_run)
    assert ours["settings"] == theirs["settings"]
    assert ours["training_fingerprint"] == theirs["training_fingerprint"] is not None
    prints = {(d, r["domains"][d]["fingerprint"]) for r in (ours, theirs) for d in r["domains"]}
    assert sorted(domain for domain, _ in prints) == sorted([*ours["domains"], "night_rainy"])
    assert len(rankings(report(finished_run, tmp_path / "run"))) == 2


def test_published_figures_stand_only_beside_their_own_protocol_and_data(make, report):
    def full(results):
        for domain in results["domains"].values():
            domain["images"] = FULL_IMAGES[domain["dataset"]]

    whole = make("whole", change=full)
    published = report(whole)["Source-only: published figures"]
    assert all(row.endswith("(published)") for row in published)
    assert published["G-NAS, AAAI 2024 (published)"]["night_sunny"] == ("45.0", "")
    for arguments in (
        [make("sample")],
        [make("adapted", change=full, protocol="adaptation")],
        [whole, "--metric", "AP50_area"],
    ):
        assert "published" not in str(report(*arguments))


def test_names_stay_text_in_every_saved_file(make, report, tmp_path):
    def rename(results):
        for domain in results["domains"].values():
            domain["classes"]["<i>&"] = domain["classes"].pop("bus")

    report(make("=a|b", change=rename), "--classes", "--output", tmp_path)
    page = page_of(tmp_path, "comparison.html")
    assert not page.all("i")
    assert sum("<i>&" in row for row in page.rows) == 5
    expected = {"md": r"| =a\|b ", "csv": ",'=a|b,<i>&,", "tex": r"i\textgreater{}\& & mAP"}
    for suffix, text in expected.items():
        assert text in (tmp_path / f"comparison.{suffix}").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("results.json", None, "results.json: No such file"),
        ("results.json", "{", "results.json: not the results of a run"),
        ("results.json", "[]", "results.json: not the results of a run"),
        ("results.json", "{}", "it has no 'domains'"),
        ("genotype.json", "{}", "genotype.json: not a valid genotype"),
        ("notes.txt", "", "a and b have the same settings and the same seed"),
    ],
)
def test_a_mistake_is_one_line(file, content, cause, make, capsys):
    good, bad = make("a"), make("b")
    (bad / file).unlink() if content is None else (bad / file).write_text(content)
    assert main(["report", str(good), str(bad)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
