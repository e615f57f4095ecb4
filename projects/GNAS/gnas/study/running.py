"""Training the runs that a study lacks, beside any other invocation that does the same."""

import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from detectron2.config import CfgNode
from filelock import FileLock, Timeout

from gnas.engine import job
from gnas.engine.data_checks import check_box_sizes
from gnas.engine.lineage import TRAINING_VERSION
from gnas.engine.resuming import continue_or_start
from gnas.report.runs import VERSION_KEY, Run, read_run
from gnas.study.definition import Study
from gnas.study.planning import Trial, blaming
from gnas.study.records import portable, read_records, save_record
from recipnorm.common.errors import UserError
from recipnorm.page.saving import check_tables, save_tables
from recipnorm.page.tables import Table

Found = dict[str, Run]  # by the trial's key


@dataclass
class Runner:
    """
    Attributes:
        output: for the tables, and for each run's whole folder under ``runs``.
        results: for the records of the finished runs.
    """

    study: Study
    trials: list[Trial]
    output: Path
    results: Path
    tabulate: Callable[[Found], list[Table]]

    def __post_init__(self) -> None:
        self._table_stem = self.output / f"{self.study.name}_{self.study.size}"
        check_tables(self._table_stem, overwrite=True)  # continuing a study updates its table
        _check_writable(self.output / ".locks")

    def found(self) -> Found:
        records, found = read_records(self.results), {}
        for trial in self.trials:
            if run := next(filter(trial.matches, records), None):
                found[trial.key] = portable(run, trial.contents)
        return found

    def collect(self, folders: Sequence[Path]) -> None:
        """Record the runs that the study needs: from these folders, and finished but unrecorded."""
        offered = [read_run(folder, str(folder)) for folder in folders]
        for run in offered:
            if not any(trial.matches(run) for trial in self.trials):
                _say(f"{run.name} is not adopted: no row has its settings, seed, data and code.")
        versions = [run.settings[VERSION_KEY] for run in read_records(self.results)]
        if outdated_count := sum(version != TRAINING_VERSION for version in versions):
            _say(f"{outdated_count} record(s) of another training version do not count.")
        runs = [*offered, *read_records(self.output / "runs")]
        for trial in self._missing():
            if match := next(filter(trial.matches, runs), None):
                self._record(trial, match)

    def train(self, processes: int) -> list[Trial]:
        """Returns those that failed. One row that diverges does not hold up the others."""
        self._check()
        failed: list[Trial] = []
        # From the top after each run: an invocation that had claimed one may have been stopped.
        while any(self._try(trial, processes, failed) for trial in self._missing(failed)):
            self.save_tables()
        for trial in self._missing(failed):
            _say(f"Another invocation is training {trial}.")
        return failed

    def save_tables(self) -> list[Table]:
        # Under a lock, so that the last one to write has seen every run.
        with FileLock(self.output / ".locks/tables"):
            tables = self.tabulate(self.found())
            save_tables(
                tables, self._table_stem, "G-NAS", self.study.title, [f"{self.study.size} size"]
            )
        return tables

    def _missing(self, but: Sequence[Trial] = ()) -> list[Trial]:
        done = self.found().keys() | {trial.key for trial in but}
        return [trial for trial in self.trials if trial.key not in done]

    def _check(self) -> None:
        """Refuse now what `gnas train` would refuse when a run's turn has come."""
        missing, built = self._missing(), set()
        for trial in missing:
            with blaming(self.study, trial.row):
                continue_or_start(cfg := self._config(trial), trial.lineage.copy(), resume=True)
                if trial.row not in built:
                    job.check_initial_model(cfg, trial.datasets.class_names)
                    check_box_sizes(cfg, trial.datasets.train)
                    built.add(trial.row)
        if missing:
            _check_writable(self.results)
        _say(f"{self.results} has {len(self.trials) - len(missing)} of {len(self.trials)} runs.")

    def _try(self, trial: Trial, processes: int, failed: list[Trial]) -> bool:
        """Whether this invocation got the trial."""
        lock = FileLock(self.output / ".locks" / trial.key, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            return False
        try:
            if trial.key not in self.found():
                self._train(trial, processes)
        except UserError as error:
            if error.status != UserError.status:  # a signal
                raise
            _say(f"gnas: error: {self.study.origin}, {trial}: {error}")
            failed.append(trial)
        finally:
            lock.release()
        return True

    def _train(self, trial: Trial, processes: int) -> None:
        cfg = self._config(trial)
        _say(f"Training {trial}.")
        job.train(cfg, resume=True, cluster=job.Cluster(processes))
        run = read_run(Path(cfg.OUTPUT_DIR), trial.row)
        if not trial.matches(run):
            raise UserError(f"its data or its files changed meanwhile; see {cfg.OUTPUT_DIR}")
        self._record(trial, run)

    def _config(self, trial: Trial) -> CfgNode:
        cfg = trial.cfg.clone()
        cfg.OUTPUT_DIR = str(self._folder(trial, self.output / "runs"))
        return cfg

    def _record(self, trial: Trial, run: Run) -> None:
        save_record(portable(run, trial.contents), folder := self._folder(trial, self.results))
        _say(f"Recorded {trial} in {folder}")

    def _folder(self, trial: Trial, parent: Path) -> Path:
        """Named for the row, unless another study has begun the run under a name of its own."""
        words = re.findall(r"[a-z0-9]+(?:\.[0-9]+)?", f"{self.study.name} {trial.row}".lower())
        name = f"{'-'.join(words)[:80] or 'run'}_{trial.key}"
        return min(parent.glob(f"*_{trial.key}"), default=parent / name)


def _check_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"{folder}: cannot be written: {error.strerror}") from None


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
