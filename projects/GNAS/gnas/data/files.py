"""What the readers of datasets share."""

import gc
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from recipnorm.common.errors import UserError
from recipnorm.common.files import fold


class BadFilesError(UserError):
    """Files that are broken or ambiguous. `problems` holds one line for each."""

    def __init__(self, problems: Sequence[str]) -> None:
        super().__init__(list(problems))
        self.problems = list(problems)

    def __str__(self) -> str:
        first, *others = self.problems
        return (
            f"{first} (and {len(others):,} more: `gnas check --decode` lists them)"
            if others
            else first
        )


def locate(folder: Path, *names: str) -> Path:
    """`folder/name/…` in the letter case that it has on disk, or as given if it is not there."""
    for name in names:
        if not os.path.lexists(folder / name) and folder.is_dir():
            name = next((n for n in sorted(os.listdir(folder)) if fold(n) == fold(name)), name)  # noqa: PTH208
        folder = folder / name
    return folder


@contextmanager
def without_gc() -> Iterator[None]:
    """For readers: records hold no cycles, and searching them would take a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
