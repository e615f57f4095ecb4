"""Tables as Markdown, CSV and LaTeX, in which a name is always text. parts.html has the HTML."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from io import StringIO
from statistics import fmean, stdev
from typing import NamedTuple

from tabulate import tabulate

# An underscore between letters is no emphasis, and most domains' names have one.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # A row that began with [ or * would give the line break before it an argument.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"±": r"$\pm$", "×": r"$\times$"}
)


class Spread(NamedTuple):
    """A mean, and the sample standard deviation where there are several values."""

    mean: float
    sd: float | None = None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(fmean(known), stdev(known) if len(known) > 1 else None) if known else None

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.sd is None else f" ± {self.sd:.1f}")


Cell = str | Spread | None


class Table(NamedTuple):
    """A row's first cell names it. None is a figure that does not exist."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    note: str = ""

    @property
    def alignment(self) -> list[str]:
        columns = ([row[i] for row in self.rows] for i in range(len(self.header)))
        return ["left" if any(isinstance(c, str) for c in cells) else "right" for cells in columns]

    def lines(self, escape: Callable[[str], str] = str) -> list[list[str]]:
        """The header and the rows, as text."""
        rows = [self.header, *self.rows]
        return [["-" if cell is None else escape(str(cell)) for cell in row] for row in rows]


def markdown_text(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", " ".join(text.split()))


def latex_text(text: str) -> str:
    return " ".join(text.split()).translate(_LATEX)


def csv_text(text: str) -> str:
    """A spreadsheet would run a cell that begins as a formula does."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def to_markdown(tables: Iterable[Table]) -> str:
    blocks = []
    for table in tables:
        header, *rows = table.lines(markdown_text)
        grid = tabulate(rows, header, "pipe", colalign=table.alignment, disable_numparse=True)
        blocks += [f"## {markdown_text(table.title)}", grid, markdown_text(table.note)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_latex(tables: Iterable[Table]) -> str:
    lines = [r"% Needs \usepackage{booktabs,graphicx}."]
    for table in tables:
        header, *rows = (" & ".join(cells) + r" \\" for cells in table.lines(latex_text))
        columns = "".join(side[0] for side in table.alignment)
        lines += [
            r"\begin{table}[ht]\centering\small",
            rf"\caption{{{latex_text(f'{table.title}. {table.note}')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # only shrinks
            rf"\begin{{tabular}}{{{columns}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}}",
            "\\end{table}\n",
        ]
    return "\n".join(lines)


def to_csv(tables: Iterable[Table]) -> str:
    """One line for each cell, so that tables of any shape share a file. Nothing is rounded."""
    buffer = StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(["table", "row", "column", "value", "sd"])
    for table in tables:
        for name, *cells in table.rows:
            for column, cell in zip(table.header[1:], cells, strict=True):
                value = cell if isinstance(cell, Spread) else (csv_text(cell or ""), None)
                writer.writerow([*map(csv_text, (table.title, str(name), column)), *value])
    return buffer.getvalue()
