import errno
import multiprocessing
import os
import signal
import time
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recipnorm.common.checkpoints import Checkpoints
from recipnorm.common.errors import UserError, exit_status
from recipnorm.common.stopping import deferred_stop


def save_checkpoints(checkpoints, *steps):
    for step in steps:
        checkpoints.save(step, {"step": step, "model": {"w": torch.arange(99)}, "optimizer": {}})


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.mark.parametrize("code", [errno.EACCES, errno.EIO, errno.ESTALE])
def test_latest_raises_read_error_without_fallback(tmp_path, monkeypatch, code):
    def fail(_):
        raise OSError(code, os.strerror(code))

    save_checkpoints(Checkpoints(tmp_path), 25, 30)
    for method in ("read_bytes", "iterdir"):
        with monkeypatch.context() as patch, pytest.raises(UserError, match=os.strerror(code)):
            patch.setattr(Path, method, fail)
            Checkpoints(tmp_path).latest()


@pytest.mark.parametrize(
    ("content", "cause"), [({"x": Path()}, "builtins alone"), ({}, "not a training checkpoint")]
)
def test_latest_raises_for_intact_file_that_cannot_be_used(tmp_path, content, cause):
    save_checkpoints(Checkpoints(tmp_path), 25)
    torch.save(content, tmp_path / "step_0000030.pth")
    with pytest.raises(UserError, match=cause):
        Checkpoints(tmp_path).latest()


@given(fraction=st.floats(0, 0.99))
def test_truncated_checkpoint_is_skipped_and_kept(tmp_path_factory, fraction):
    directory = tmp_path_factory.mktemp("phase")
    save_checkpoints(Checkpoints(directory), 25, 30)
    for _ in range(2):
        newest, checkpoints = directory / "step_0000030.pth", Checkpoints(directory)
        os.truncate(newest, int(fraction * newest.stat().st_size))
        assert checkpoints.latest()["step"] == 25
        save_checkpoints(checkpoints, 30)
    checkpoints.keep_last_only()
    assert list_names(directory) == [f"step_0000030.{s}" for s in ("damaged", "damaged2", "pth")]


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGHUP])
def test_deferred_stop_records_cluster_signals(number):
    previous = signal.signal(number, signal.SIG_DFL)
    with deferred_stop() as get_signal:
        signal.raise_signal(number)
    signal.signal(number, previous)
    assert get_signal() == number


def test_deferred_stop_leaves_sighup_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with deferred_stop() as get_signal:
        signal.raise_signal(signal.SIGHUP)
    signal.signal(signal.SIGHUP, previous)
    assert get_signal() == 0


@pytest.mark.filterwarnings("ignore:This process")
def test_forked_child_terminates_on_sigterm():
    with deferred_stop(), deferred_stop():
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(20,))
        child.start()
        child.terminate()
        child.join()
    assert child.exitcode == -signal.SIGTERM


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_exit_status_reports_out_of_memory_in_one_line(allocate, capsys):
    assert exit_status("gnas", lambda: allocate(2**50)) == 1
    assert capsys.readouterr().err.startswith("gnas: error: out of memory")
