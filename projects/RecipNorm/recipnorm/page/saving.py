"""Tables as files."""

from collections.abc import Sequence
from pathlib import Path

from ..common.files import check_overwrite, contains_bytes
from ..common.storage import save_text
from .render import render
from .tables import Table, to_csv, to_latex, to_markdown


def is_rendered_page(path: Path) -> bool:
    """Whether `path` is an HTML file made from `page.html`."""
    return path.is_file() and contains_bytes(path, b'<header>\n  <p class="kicker">')


def check_tables(stem: Path, overwrite: bool) -> None:
    """Reject a `save_tables` that would replace other files. Its page identifies its own."""
    is_own = is_rendered_page(Path(f"{stem}.html"))
    for suffix in ("html", "md", "csv", "tex"):
        check_overwrite(Path(f"{stem}.{suffix}"), overwrite, lambda _: is_own)


def save_tables(
    tables: Sequence[Table], stem: Path, kicker: str, title: str, facts: Sequence[str]
) -> None:
    """Write `stem` with .md, .csv, .tex and .html. The other arguments head the page."""
    heading = {"kicker": kicker, "title": title, "facts": facts}
    page = render("recipnorm.page", "tables.html", tables=tables, **heading)
    texts = {"md": to_markdown(tables), "csv": to_csv(tables), "tex": to_latex(tables)}
    for suffix, text in ({"html": page} | texts).items():
        save_text(text, Path(f"{stem}.{suffix}"))
