"""What each of two ranks runs under a launcher."""

import contextlib
import os
import signal
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn

import gradsight as gs

STEPS = 3


def network():
    torch.manual_seed(0)
    # Five rows do not split evenly, and one row leaves rank 1 an empty shard.
    return nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1)).double()


def batch(step):
    generator = torch.Generator().manual_seed(step)
    return (torch.randn(8, width, generator=generator, dtype=torch.float64) for width in (3, 1))


def wrapped(model, engine):
    if engine == "ddp":
        return nn.parallel.DistributedDataParallel(model)
    from torch.distributed.fsdp import fully_shard

    fully_shard(model[0])
    return fully_shard(model)


def without_sync(model, engine, on):
    if engine == "fsdp":
        model.set_requires_gradient_sync(not on)
    return model.no_sync() if on and engine == "ddp" else contextlib.nullcontext()


def train(model, engine, micro_batches=1, after_step=lambda step: None):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        x, y = (each.chunk(2)[dist.get_rank()] for each in batch(step))
        for n, (inputs, targets) in enumerate(
            zip(x.chunk(micro_batches), y.chunk(micro_batches), strict=True)
        ):
            with without_sync(model, engine, n < micro_batches - 1):
                (nn.functional.mse_loss(model(inputs), targets) / micro_batches).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)


def collectives(work):
    """How many this rank takes part in."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    work()
    return dist.group.WORLD._get_sequence_number_for_group() - before


def record(engine, micro_batches, watch_first=False):
    alone = wrapped(network(), engine)
    expected = collectives(lambda: train(alone, engine, micro_batches))
    model = network()
    if not watch_first:
        model = wrapped(model, engine)
    name = f"{engine}-{micro_batches}{'-early' * watch_first}"
    with gs.watch(model, dir=name, tensors="*"):
        if watch_first:
            model = wrapped(model, engine)
        assert collectives(lambda: train(model, engine, micro_batches)) == expected > 0


def record_until_killed():
    def after_step(step):
        if step == 0 or dist.get_rank() == 0:
            watcher.flush()
        if step == 1:
            dist.barrier()
            if dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    # So that rank 1's second step is still in memory when it dies.
    sys.modules["gradsight._recording.sinks.parquet"].INTERVAL = 600
    model = wrapped(network(), "fsdp")
    watcher = gs.watch(model, dir="killed")
    train(model, "fsdp", after_step=after_step)


def worker(rank):
    """With no launcher's variables, and watched before the process group exists."""
    model = network()
    with gs.watch(model):
        store = dist.FileStore("store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        train(wrapped(model, "ddp"), "ddp")
    dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "workers":
        torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")
    elif sys.argv[1] == "unwatched":
        dist.init_process_group("gloo")
        train(wrapped(network(), "fsdp"), "always in sync", micro_batches=2)
        dist.destroy_process_group()
    else:
        dist.init_process_group("gloo")
        warnings.simplefilter("error", gs.GradsightWarning)
        for engine in ("ddp", "fsdp"):
            record(engine, 1)
            record(engine, 2)
            record(engine, 1, watch_first=True)
        record_until_killed()
