"""Two PyTorch processes, joined by gloo on loopback."""

import multiprocessing
import os
from datetime import timedelta
from tempfile import TemporaryDirectory

import torch
from torch import distributed
from torch.nn.functional import cross_entropy

from benchmarks.diagnosis.registry import faulty
from benchmarks.diagnosis.tuning._common import digits
from benchmarks.diagnosis.tuning._torch import batches, error, mlp


@faulty("replica-drift", is_certain=True, repair="call the wrapper")
def forward_bypasses_the_wrapper(watch, faulty):
    """Calling the inner module skips the averaging of gradients."""
    fork, data = multiprocessing.get_context("fork"), digits()
    result = fork.Value("d")

    def train(rank, folder):
        torch.set_num_threads(1)  # a forked child would hang in its parent's pool of threads
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.manual_seed(0)
        distributed.init_process_group(
            "gloo", f"file://{folder}/store", timedelta(seconds=60), world_size=2, rank=rank
        )
        model = torch.nn.parallel.DistributedDataParallel(mlp(64, 32, 10))
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        with watch(model):
            for x, y in batches(data, 150):
                optimizer.zero_grad()
                cross_entropy(
                    (model.module if faulty else model)(x[rank::2]), y[rank::2]
                ).backward()
                optimizer.step()
        if rank == 0:
            result.value = error(model.module, data)
        distributed.destroy_process_group()

    with TemporaryDirectory() as folder:
        ranks = [fork.Process(target=train, args=(rank, folder)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError("A rank failed; its traceback is above.")
    return result.value
