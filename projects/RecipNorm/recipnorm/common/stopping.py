"""Termination signals: handled at once, or deferred to the end of a step."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from .errors import Stopped

# SLURM sends SIGUSR1 before a time limit, and a closed terminal sends SIGHUP. Windows has neither.
SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")]

# The handlers that each active `on_signal` replaced, outermost first.
_replaced_handlers: list[dict[signal.Signals, Any]] = []
_fork_state = threading.local()


@contextmanager
def on_signal(handle: Callable[[int], object]) -> Iterator[None]:
    """Call `handle` for each of `SIGNALS`, except SIGHUP under `nohup`, in this process only."""
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        yield
        return
    previous = {
        number: signal.getsignal(number)
        for number in SIGNALS
        if number.name != "SIGHUP" or signal.getsignal(number) != signal.SIG_IGN
    }
    _replaced_handlers.append(previous)
    try:
        _set_handlers(dict.fromkeys(previous, lambda number, _: handle(number)))
        yield
    finally:
        _set_handlers(previous)
        _replaced_handlers.pop()


def _set_handlers(handlers: dict[signal.Signals, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _block_signals() -> None:
    """Otherwise a signal could reach a forked child before its handlers are reset."""
    _fork_state.mask = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)


def _unblock_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _fork_state.mask)


def _reset_child_handlers() -> None:
    """A child that deferred SIGTERM would never exit, and `Pool.terminate` would hang."""
    if _replaced_handlers:
        _set_handlers(_replaced_handlers[0])
    _unblock_signals()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_signals,
        after_in_parent=_unblock_signals,
        after_in_child=_reset_child_handlers,
    )


@contextmanager
def deferred_stop() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the last signal that this process has had, or 0."""
    received = [0]
    with on_signal(received.append):
        yield lambda: received[-1]


class _Interruption(BaseException):
    """No Exception, or whatever is reading a file would take it for that file's fault."""


@contextmanager
def stopping_at_once() -> Iterator[None]:
    """A signal raises ``Stopped`` from here, unless a ``deferred_stop`` inside takes it."""

    def interrupt(number: int) -> NoReturn:
        raise _Interruption(number)

    try:
        with on_signal(interrupt):
            yield
    except _Interruption as interruption:
        raise Stopped(*interruption.args) from None
