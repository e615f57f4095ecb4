import csv
import subprocess
import sys
import xml.etree.ElementTree as ET
from urllib.request import urlopen

import pytest
import torch

from recipnorm import RecipNorm2d
from recipnorm.page.figures import chart
from recipnorm.page.gates import gate_charts
from recipnorm.page.tables import Spread, Table, to_csv, to_latex, to_markdown


def texts(uri):
    with urlopen(uri) as svg:
        return [node.text for node in ET.parse(svg).findall(".//{*}text")]


def table_of(name):
    return [Table("t", ["runs", "AP"], [[name, Spread(1.25, 0.5)]])]


def test_the_layers_do_not_load_the_pages_and_the_pages_do_not_load_the_detector():
    code = (
        "import sys, recipnorm\n"
        "assert not {'recipnorm.page', 'matplotlib'} & set(sys.modules)\n"
        "import recipnorm.page.gates, recipnorm.page.render, recipnorm.page.tables\n"
        "assert not {'gnas', 'detectron2'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_spread_is_the_samples_and_one_value_has_none():
    assert Spread.of([1, None, 3, 5]) == (3, 2)
    assert str(Spread.of([7])) == "7.0"
    assert Spread.of([None]) is None


@pytest.mark.parametrize(
    ("name", "markdown", "latex"),
    [
        ("night_rainy", "night_rainy", r"night\_rainy"),
        ("_a_|b\nc", r"\_a\_\|b c", r"\_a\_\textbar{}b c"),
        ("<b>[x]", r"\<b\>\[x\]", r"\textless{}b\textgreater{}{[}x{]}"),
        (r"\input{$5%&}", r"\\input{\$5%\&}", r"\textbackslash{}input\{\$5\%\&\}"),
        ("007", "007", "007"),
    ],
)
def test_names_stay_text_in_markdown_and_latex(name, markdown, latex):
    assert to_markdown(table_of(name)).splitlines()[-1].startswith(f"| {markdown} ")
    assert rf"{latex} & 1.2 $\pm$ 0.5 \\" in to_latex(table_of(name)).splitlines()


@pytest.mark.parametrize(
    ("name", "cell"), [("=1+1", "'=1+1"), (" @x", "' @x"), ("-2", "'-2"), ('a,"b"\nc', 'a,"b"\nc')]
)
def test_names_stay_text_in_csv_and_figures_are_not_rounded(name, cell):
    _, row = csv.reader(to_csv(table_of(name)).splitlines(keepends=True))
    assert row == ["t", cell, "AP", "1.25", "0.5"]


def test_a_charts_label_is_neither_maths_nor_markup():
    name = r"$\frac$ <b>&"
    assert name in texts(chart(lambda axes: axes.set_xlabel(name))())


def test_each_statistics_gates_have_a_chart_over_the_stages():
    learned = RecipNorm2d(4)
    with torch.no_grad():
        learned.gate[0], learned.gate[1] = 0.9, 0.6
    group = gate_charts({"early": [learned], "late": [RecipNorm2d(8, fixed_gate=0.5)]})
    for panel, top in zip(group.panels, (0.9, 0.6), strict=True):
        labels = texts(panel.uri)
        ticks = [float(label) for label in labels if label[0].isdigit()]
        assert labels[:2] == ["early", "late"]
        assert (min(ticks), max(ticks)) == (0.5, top)
