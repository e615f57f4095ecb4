"""A training's checkpoints: the newest two, of which the last good one is used."""

from pathlib import Path
from typing import Any

from .errors import CorruptFileError, UserError
from .log import logger
from .storage import load_tensors, rename_corrupt_file, save_tensors

KEPT = 2


def list_checkpoints(directory: Path) -> list[Path]:
    """Newest first. Unlike `glob`, this does not take an unreadable directory for an empty one."""
    try:
        return sorted((p for p in directory.iterdir() if p.match("step_*.pth")), reverse=True)
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise UserError(f"{directory}: cannot be read: {error.strerror}") from None


class Checkpoints:
    """Only a corrupt checkpoint is skipped, and a skipped one is renamed, never deleted."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._corrupt_paths: list[Path] = []

    def save(self, step: int, state: dict[str, Any]) -> None:
        self._rename_corrupt_files()
        path = self.directory / f"step_{step:07}.pth"
        save_tensors(state, path)
        for old_path in [p for p in list_checkpoints(self.directory) if p <= path][KEPT:]:
            old_path.unlink()

    def latest(self) -> dict[str, Any] | None:
        """The newest checkpoint that is not corrupt. Any other load error is raised."""
        for path in list_checkpoints(self.directory):
            try:
                state = load_tensors(path)
            except CorruptFileError as error:
                logger.warning(f"{error}. Going back to what came before it.")
                self._corrupt_paths.append(path)
                continue
            if not {"step", "model", "optimizer"} <= state.keys():
                raise UserError(f"{path}: not a training checkpoint: move it out of the directory")
            return state
        return None

    def keep_last_only(self) -> None:
        self._rename_corrupt_files()
        for path in list_checkpoints(self.directory)[1:]:
            path.unlink()

    def _rename_corrupt_files(self) -> None:
        """Not done in `latest`, which all ranks call at once."""
        while self._corrupt_paths:
            rename_corrupt_file(self._corrupt_paths.pop())
