"""Two processes that share statistics against one process with the whole batch."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import recipnorm

# Each rank's rows of a batch of 4 source and 5 target samples.
SHARDS = [([0, 1, 2, 4], [3, 5, 6, 7, 8]), ([0, 1, 2, 3, 4], [5, 6, 7, 8])]


def make(name, sync):
    torch.manual_seed(0)
    layer = recipnorm.get_norm(name, 5, sync=sync, dtype=torch.float64)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter, 0.55, 0.95)
    x, dy = torch.randn(2, 9, 5, 4, 4, dtype=torch.float64)
    return layer, x + torch.randn(9, 5, 1, 1), dy


def step(model, x, dy, sources):
    with recipnorm.split(model, sources):
        y = model(x.requires_grad_())
    y.backward(dy)
    return y, x.grad


def check_shard(name, rows):
    whole, x, dy = make(name, sync=False)
    layer = make(name, sync=True)[0]
    model = nn.parallel.DistributedDataParallel(layer)
    for _ in range(2):  # DDP notices a parameter without a gradient on the second step.
        y, dx = step(whole, x.clone(), dy, 4)
        actual = step(model, x[rows], dy[rows], sum(row < 4 for row in rows))
        torch.testing.assert_close(actual, (y[rows], dx[rows]))
    for ours, theirs in zip(layer.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(2 * ours.grad, theirs.grad)  # DDP averages.
    torch.testing.assert_close(layer.running_mean, whole.running_mean)
    torch.testing.assert_close(layer.running_var, whole.running_var)


def worker(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
    for name in recipnorm.NORMS:
        for shards in SHARDS:
            check_shard(name, shards[rank])
    with torch.profiler.profile(acc_events=True) as profile:
        step(*make("RN", sync=True), 4)
    assert sum(event.name.startswith("c10d::") for event in profile.events()) == 2
    with pytest.raises(ValueError, match="two values per channel"):
        step(*make("RN", sync=True), 0)
    dist.barrier()
    os._exit(0)  # in Python's shutdown, a thread of gloo's can abort the process


def test_two_processes_with_uneven_batches_act_as_one(tmp_path):
    # Test modules cannot be imported by name, so `spawn` is called from this file as a script.
    store = (tmp_path / "store").as_uri()
    subprocess.run([sys.executable, __file__, store], check=True, timeout=120)


def test_sync_does_nothing_in_a_single_process():
    for name in recipnorm.NORMS:
        torch.testing.assert_close(step(*make(name, True), 4), step(*make(name, False), 4))


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, args=(sys.argv[1],), nprocs=2)
