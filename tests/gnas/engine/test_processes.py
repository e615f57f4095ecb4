"""`train_net.py --num-gpus 2 MODEL.DEVICE cpu`, as a user starts it."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from gnas.nas.genotype import load_genotype
from tests.commands import arguments, results_of, stored, train
from tests.runs import assert_same_weights
from tests.voc_files import write

SCRIPT = Path(__file__).parents[3] / "projects/GNAS/train_net.py"
OPTS = (
    *("MODEL.DEVICE", "cpu", "MODEL.RESNETS.NORM", "RN", "SOLVER.AMP.ENABLED", False),
    *("SOLVER.MAX_ITER", 60, "SOLVER.WARMUP_ITERS", 1, "TEST.IMS_PER_BATCH", 1),
    *("MODEL.RPN.IN_FEATURES", "p3", "MODEL.ANCHOR_GENERATOR.SIZES", "[[24, 48]]"),  # p2 is spare
    *("MODEL.RPN.POST_NMS_TOPK_TEST", 200, "TEST.DETECTIONS_PER_IMAGE", 1000),
    *("DATASETS.TEST", "(daytime_clear_test,night_rainy_train)"),
)


SHORT = ("SOLVER.MAX_ITER", 3, "SOLVER.CHECKPOINT_PERIOD", 1)
# Every process imports this. Each notes what its search found, and the second dies in the retrain.
MORTAL = """
if __name__ != "__main__":
    print("a worker is starting\\n", end="", flush=True)
import os, signal, sys, torch
from detectron2.utils import comm
from gnas.cli import main
from gnas.engine import trainer

derive, run_step = trainer.derive, trainer.PhaseTrainer.run_step

def noted(alphas):
    torch.save((alphas, derive(alphas)), f"{__file__}.{comm.get_rank()}")
    return derive(alphas)

def mortal(self, batch):
    if (self.folder.name, self.step, comm.get_rank()) == ("retrain", 2, 1):
        os.kill(os.getpid(), signal.SIGKILL)
    return run_step(self, batch)

trainer.derive, trainer.PhaseTrainer.run_step = noted, mortal
if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
"""


def start(folder, script=SCRIPT, *opts):
    flags = ["--num-gpus", "2", "--resume"]
    command = [sys.executable, script, *arguments(folder, *OPTS, *opts, flags=flags)[1:]]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.mark.usefixtures("data")
def test_two_processes_search_stop_resume_and_score_as_one_does(tmp_path):
    with start(tmp_path / "run") as job:
        next(line for line in job.stdout if line.startswith("retrain 1/"))
        job.send_signal(signal.SIGTERM)
        _, message = job.communicate()
    assert job.returncode == 128 + signal.SIGTERM
    assert message.count("\n") == 1
    assert "--resume" in message

    with start(tmp_path / "run") as job:
        output, message = job.communicate()
    assert (job.returncode, message) == (0, "")
    assert "2 process(es)" in output
    assert output.count("Resuming retrain") == output.count("| target mean") == 1
    gate = stored(tmp_path / "run")["model"]["backbone.bottom_up.res3.0.conv1.norm.gate"]
    assert 0.5 <= gate.min() < gate.max() <= 1

    weights = ("MODEL.WEIGHTS", tmp_path / "run/model_final.pth")
    assert train(tmp_path / "one", *OPTS, *weights, flags=["--eval-only"]) == 0
    two, one = (results_of(tmp_path / name)["domains"] for name in ("run", "one"))
    figures = [[domain["AP50_area"] for domain in results.values()] for results in (two, one)]
    assert max(figures[0]) > 0
    torch.testing.assert_close(*figures, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("data")
def test_two_processes_agree_on_the_genotype_and_one_stops_when_the_other_dies(tmp_path, capsys):
    with start(tmp_path / "run", script := write(tmp_path / "job.py", MORTAL), *SHORT) as job:
        _, message = job.communicate()  # returns once no process holds the pipes
    assert job.returncode == 1
    assert "process 1 terminated with signal SIGKILL" in message.splitlines()[-1]
    assert "--resume" in message.splitlines()[-1]
    first, second = (torch.load(f"{script}.{rank}") for rank in (0, 1))
    torch.testing.assert_close(first[0], second[0], rtol=0, atol=0)
    assert first[1] == second[1] == load_genotype(tmp_path / "run/genotype.json")

    assert train(tmp_path / "run", *OPTS, *SHORT, flags=["--resume"]) == 0
    assert capsys.readouterr().out.count("ran in 2 process(es) and goes on in 1") == 1


@pytest.mark.usefixtures("data")
def test_workers_do_not_outlive_a_parent_that_is_killed_as_they_start(tmp_path):
    with start(tmp_path / "run", write(tmp_path / "job.py", MORTAL), *SHORT) as job:
        for _ in range(2):
            next(line for line in job.stdout if "a worker is starting" in line)
        job.kill()
        job.communicate()
    assert not list(tmp_path.rglob("*.pth"))


@pytest.mark.usefixtures("data")
def test_machines_without_shared_output_directory_fail_before_training(tmp_path):
    flags = ["--num-machines", "2", "--dist-url", (tmp_path / "rendezvous").as_uri()]
    jobs = [
        subprocess.Popen(
            [
                sys.executable,
                SCRIPT,
                *arguments(tmp_path / rank, flags=[*flags, "--machine-rank", rank])[1:],
            ],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    for job in jobs:
        output, message = job.communicate()
        assert job.returncode == 1 and "all machines share" in message and "Phase" not in output


def test_train_net_runs_without_installation():
    # -S leaves out site-packages, and so the installed package.
    assert b"--config-file" in subprocess.check_output([sys.executable, "-S", SCRIPT, "--help"])


@pytest.mark.usefixtures("data")
def test_torchrun_gives_the_weights_of_num_gpus(tmp_path):
    with start(tmp_path / "expected", SCRIPT, *SHORT) as job:
        job.communicate()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += [
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*torchrun, SCRIPT, *arguments(tmp_path / "run", *OPTS, *SHORT)[1:]]
    output = subprocess.check_output(command, text=True)
    assert "2 process(es)" in output and output.count("| target mean") == 1
    assert_same_weights(tmp_path / "run", tmp_path / "expected")
