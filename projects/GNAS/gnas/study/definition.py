"""A study's YAML file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gnas import config
from gnas.config import Settings, find_file, flatten, read_settings
from gnas.report.published import PUBLISHED
from gnas.study import SIZES
from recipnorm.common.errors import UserError

PACKAGED = Path(__file__).parent / "packaged"
MAX_RUNS = 1000
_CONFIG_KEYS = ("config", *(f"config.{size}" for size in SIZES))


@dataclass
class Row:
    name: str
    config: Path
    settings: Settings


@dataclass
class Study:
    """
    Attributes:
        origin: what the user called it, for messages.
        settings: those of every row. The command line wins over them, and a row's own over both.
        published: the name of the published table that goes with it, if any.
    """

    origin: str
    size: str
    title: str
    rows: list[Row]
    seeds: list[int]
    settings: Settings
    published: str

    @property
    def name(self) -> str:
        return Path(self.origin).stem

    def select(self, names: Sequence[str], seeds: Sequence[int] | None) -> "Study":
        """With these rows in the study's order, or all, and these seeds, or its own."""
        known = [row.name for row in self.rows]
        for name in names:
            if name not in known:
                raise UserError(f"{self.origin} has no row {name!r}, but {', '.join(known)}")
        if seeds and not _are_seeds(seeds):
            raise UserError("--seeds takes whole numbers from 0 to 2**31 - 1")
        rows = [row for row in self.rows if not names or row.name in names]
        seeds = list(dict.fromkeys(seeds or self.seeds))
        if len(rows) * len(seeds) > MAX_RUNS:
            raise UserError(f"{self.origin}: a study may have at most {MAX_RUNS:,} runs")
        return replace(self, rows=rows, seeds=seeds)


def load_study(origin: str, size: str = "mini", config_file: str | None = None) -> Study:
    """The study in a file, or of a packaged name. ``config_file`` replaces its own config."""
    path = find_file(origin, Path(), PACKAGED, "study")
    entries = read_settings(path)
    try:
        if not (isinstance(entries.get("rows"), list) and entries["rows"]):
            raise ValueError("expected `rows:`, with a line `- name: …` for each row")
        fields, settings = _split(entries, "title", "rows", "seeds", "published")
        base = _locate(config_file, Path()) if config_file else _config(fields, size, path.parent)
        rows: dict[str, Row] = {}
        for number, entry in enumerate(fields["rows"], start=1):
            try:
                row = _row(entry, size, path.parent, base)
            except ValueError as error:
                raise ValueError(f"row {number}: {error}") from None
            if rows.setdefault(row.name, row) is not row:
                raise ValueError(f"two rows are named {row.name}")
        if not _are_seeds(seeds := fields.get("seeds", [0, 1])):
            raise ValueError("`seeds` takes a list such as [0, 1]")
        if (published := str(fields.get("published") or "")) not in ("", *PUBLISHED):
            raise ValueError(f"`published` must be one of {', '.join(PUBLISHED)}")
    except ValueError as error:
        raise UserError(f"{origin}: {error}") from None
    title = str(fields.get("title") or path.stem)
    return Study(origin, size, title, list(rows.values()), seeds, settings, published)


def _row(entry: Any, size: str, folder: Path, base: Path | None) -> Row:
    if not isinstance(entry, dict):
        raise ValueError("expected `- name: …`, and then the row's keys")
    fields, settings = _split(flatten(entry), "name")
    # YAML would turn 1.10 into 1.1.
    if not (isinstance(name := fields.get("name"), str) and name.strip()):
        raise ValueError('it needs a name, in quotes where YAML reads no text, as in name: "0.1"')
    if not (file := _config(fields, size, folder) or base):
        raise ValueError("neither it nor the study has a `config`")
    return Row(name.strip(), file, settings)


def _split(entries: Settings, *names: str) -> tuple[Settings, Settings]:
    """A study's own keys, which are in lower case, and the config keys beside them."""
    fields = {key: value for key, value in entries.items() if not key[:1].isupper()}
    for key in fields:
        if key not in (*names, *_CONFIG_KEYS):
            raise ValueError(f"{key} is not a config key, nor {', '.join((*names, *_CONFIG_KEYS))}")
    return fields, {key: value for key, value in entries.items() if key not in fields}


def _config(fields: Settings, size: str, folder: Path) -> Path | None:
    if name := fields.get(f"config.{size}") or fields.get("config"):
        return _locate(str(name), folder)
    if fields.keys() & set(_CONFIG_KEYS):
        raise ValueError(f"`config` names no file for --size {size}")
    return None


def _locate(name: str, folder: Path) -> Path:
    path = folder / Path(name).expanduser()
    packaged = config.PACKAGED / f"{name.removesuffix('.yaml')}.yaml"
    return packaged if packaged.is_file() and not path.is_file() else path


def _are_seeds(seeds: Any) -> bool:
    is_list = isinstance(seeds, list) and bool(seeds)
    return is_list and all(type(seed) is int and 0 <= seed < 1 << 31 for seed in seeds)
