"""Two forked gloo ranks on loopback."""

import multiprocessing
import os
import tempfile
from datetime import timedelta

import torch
from torch import distributed
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

from benchmarks.diagnosis.held_out import _common as sets
from benchmarks.diagnosis.held_out._torch import adam, batches, error, mlp, seeded
from benchmarks.diagnosis.registry import faulty


def _rank(rank, store, errors, watch, faulty):
    torch.set_num_threads(1)  # a forked child would hang in its parent's pool of threads
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=30), 2, rank)
    data, model = seeded(sets.digits()), DistributedDataParallel(mlp(64, 32, 10))
    shard, optimizer = data._replace(x=data.x[rank::2], y=data.y[rank::2]), adam(model)
    with watch(model):
        for x, y in batches(shard, 150):
            optimizer.zero_grad()
            F.cross_entropy((model.module if faulty else model)(x), y).backward()
            optimizer.step()
    errors[rank] = error(model.module, data)
    distributed.destroy_process_group()


@faulty("replica-drift", is_certain=True, repair="call the wrapper")
def forward_bypasses_the_wrapper(watch, faulty):
    fork = multiprocessing.get_context("fork")
    errors = fork.Array("d", 2)
    with tempfile.TemporaryDirectory() as folder:
        shared = f"{folder}/store", errors, watch, faulty
        ranks = [fork.Process(target=_rank, args=(rank, *shared)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError("A rank failed; its traceback is above.")
    return errors[0]
