"""Starting a job's processes, on GPUs or on the CPU."""

import json
import logging
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from multiprocessing import active_children, parent_process
from pathlib import Path
from typing import Any, NoReturn

import torch
from detectron2 import engine
from detectron2.config import CfgNode
from detectron2.utils import comm
from torch import distributed, multiprocessing
from torch.multiprocessing.spawn import ProcessException

from recipnorm.common.errors import Stopped, UserError, exit_status, is_out_of_memory
from recipnorm.common.runtime import keep_freed_memory
from recipnorm.common.stopping import on_signal, stopping_at_once
from recipnorm.common.storage import save_text

TORCHRUN_URL = "env://"


def launch(
    job: Callable[[], None],
    cfg: CfgNode,
    processes: int = 1,
    machines: int = 1,
    machine_rank: int = 0,
    dist_url: str = "auto",
) -> None:
    """Run a picklable job in each process: through Detectron2's ``launch`` or, on the CPU, gloo."""
    if processes * machines == 1:
        engine.launch(_prepared, 1, args=(job, cfg))
        return
    if dist_url == TORCHRUN_URL and distributed.is_torchelastic_launched():
        _run_torchrun_worker(job, cfg)
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)
    signals: list[int] = []

    def pass_on(signal: int) -> None:
        signals.append(signal)
        for child in active_children():
            os.kill(child.pid or 0, signal)

    with on_signal(pass_on), tempfile.TemporaryDirectory() as scratch:
        args = (job, cfg, Path(scratch))
        try:
            if cfg.MODEL.DEVICE == "cpu":
                url = Path(scratch, "rendezvous").as_uri() if dist_url == "auto" else dist_url
                threads = max(1, torch.get_num_threads() // processes)
                place = (processes * machine_rank, processes * machines, url, threads)
                multiprocessing.spawn(_cpu_worker, (*place, *args), processes)
            else:
                engine.launch(_worker, processes, machines, machine_rank, dist_url, args)
        except ProcessException as failure:
            # The others fail as soon as one process leaves, so its own words come first.
            for note in sorted(Path(scratch).glob("error_*")):
                status, message = json.loads(note.read_text())
                error = UserError(message)
                error.status = status
                raise error from None
            if not signals and isinstance(failure, multiprocessing.ProcessExitedException):
                raise UserError(
                    f"{failure}, so the others were stopped; "
                    "to go on, repeat the command with --resume"
                ) from None
            if not signals:
                raise
    if signals:  # it reached the workers before they could answer it
        raise Stopped(signals[0])


def check_shared_directory(directory: Path) -> None:
    """Raise on every rank unless all of them see a file that rank 0 creates in `directory`."""
    if comm.get_world_size() == 1:
        return
    with ExitStack() as stack:
        name = ""
        if comm.is_main_process():
            file = tempfile.NamedTemporaryFile(dir=directory, prefix=".", suffix=".partial")  # noqa: SIM115
            name = Path(stack.enter_context(file).name).name
        is_visible = comm.all_gather((directory / comm.all_gather(name)[0]).exists())
    if not all(is_visible):
        raise UserError(
            f"rank {is_visible.index(False)} does not see rank 0's {directory}: "
            "set OUTPUT_DIR to a directory that all machines share"
        )


def _run_torchrun_worker(job: Callable[[], None], cfg: CfgNode) -> NoReturn:
    if cfg.MODEL.DEVICE != "cpu":
        local_rank, gpu_count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if cfg.MODEL.DEVICE != "cuda" or local_rank >= gpu_count:
            raise UserError(
                f"torchrun needs MODEL.DEVICE cuda and a GPU for each process, but local rank "
                f"{local_rank} has MODEL.DEVICE {cfg.MODEL.DEVICE} and {gpu_count} GPU(s)"
            )
        torch.cuda.set_device(local_rank)
    distributed.init_process_group("gloo" if cfg.MODEL.DEVICE == "cpu" else "nccl")

    def run_job() -> None:
        _prepared(job, cfg)
        comm.synchronize()

    leave(exit_status("gnas", run_job))


def _cpu_worker(index: int, first: int, size: int, url: str, threads: int, *args: Any) -> None:
    _end_with_parent()  # before waiting for the others, who may never come
    torch.set_num_threads(threads)
    distributed.init_process_group("gloo", init_method=url, rank=first + index, world_size=size)
    _worker(*args)


def _worker(job: Callable[[], None], cfg: CfgNode, scratch: Path) -> None:
    _end_with_parent()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        _prepared(job, cfg)
    except UserError as error:
        save_text(json.dumps([error.status, str(error)]), scratch / f"error_{comm.get_rank()}")
        leave(error.status)
    comm.synchronize()
    leave(0)


@cache
def _end_with_parent() -> None:
    """The folder's lock dies with the parent, so a worker must not write there after it."""

    def watch() -> None:
        if parent := parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def leave(status: int) -> NoReturn:
    """End a worker without Python's shutdown, in which a thread of gloo's can abort the process."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _prepared(job: Callable[[], None], cfg: CfgNode) -> None:
    keep_freed_memory()
    torch.backends.cudnn.benchmark = cfg.CUDNN_BENCHMARK
    try:
        with stopping_at_once():
            job()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"the {'GPU' if 'CUDA' in str(error) else 'CPU'} ran out of memory: in evaluation, "
            "lower TEST.IMS_PER_BATCH and pass --resume; in training, lower SOLVER.IMS_PER_BATCH "
            "or the image size in another OUTPUT_DIR, or use more GPUs"
        ) from None
