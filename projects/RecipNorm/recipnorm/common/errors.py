"""The exceptions that the command line prints without a traceback."""

import errno
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from io import TextIOWrapper

# torch, oneDNN, OpenCV and ONNX Runtime report a failed allocation as a generic error.
_OUT_OF_MEMORY = re.compile(
    "out of memory|can't allocate memory|not enough memory|insufficient memory|bad_alloc"
    "|failed to allocate",
    re.IGNORECASE,
)


class UserError(Exception):
    """A mistake that the user can mend. The message names the file or key, and the cause."""

    status = 1  # of the process that it ends


class CorruptFileError(UserError):
    """The file was read completely, and its contents are invalid."""


class Stopped(UserError):
    """A signal ended the run."""

    def __init__(self, signal: int, where: str = "") -> None:
        super().__init__(f"stopped{where}; to go on, repeat the command with --resume")
        self.status = 128 + signal


def is_out_of_memory(error: Exception) -> bool:
    """Whether `error` is a failed allocation, on the CPU or on a GPU."""
    if isinstance(error, MemoryError | UserError):
        return isinstance(error, MemoryError)
    return getattr(error, "errno", None) == errno.ENOMEM or bool(_OUT_OF_MEMORY.search(str(error)))


def is_disk_full(error: BaseException | None) -> bool:
    """Whether `error`, or the error that a `UserError` wraps, is a full disk or quota."""
    cause = error.__context__ if isinstance(error, UserError) else error
    return isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def format_error(error: BaseException, max_length: int = 300) -> str:
    """The type and message of a library's exception, on one line."""
    return " ".join(f"{type(error).__name__}: {error}"[:max_length].split())


def exit_status(program: str, command: Callable[[], int | None]) -> int:
    """Run a command, with a ``UserError`` as one line."""
    if isinstance(sys.stdout, TextIOWrapper):  # a name may have letters that the locale lacks
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return command() or 0
    except UserError as error:
        message, status = str(error), error.status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        message, status = "out of memory: use a smaller batch size or smaller images", 1
    with suppress(OSError):  # after SIGHUP, the terminal is closed
        print(f"{program}: error: {message}", file=sys.stderr)
    return status
