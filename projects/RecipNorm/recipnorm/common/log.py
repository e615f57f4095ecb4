"""What a run says, on the terminal and in its folder."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from torch import distributed

from .errors import format_error

logger = logging.getLogger("gnas")  # the distribution's name: both commands log here


class _LogFile(logging.FileHandler):
    """Silent on a full disk, which the next save reports in one line."""

    def __init__(self, file: Path) -> None:
        super().__init__(file, encoding="utf-8", errors="backslashreplace")
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%F %T"))

    def flush(self) -> None:
        with suppress(OSError):
            super().flush()

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def logging_to(file: Path) -> Iterator[None]:
    """The first process speaks for all of them."""
    handlers: list[logging.Handler] = [logging.NullHandler()]
    if not distributed.is_initialized() or distributed.get_rank() == 0:
        handlers = [logging.StreamHandler(sys.stdout), _LogFile(file)]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
            handler.close()


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def dispensable(path: Path) -> Iterator[None]:
    """Any failure to make this file is one line of the log."""
    try:
        yield
    except Exception as error:
        cause = format_error(error)
        logger.warning(f"{path} was not written; the model and the results are safe. {cause}")
