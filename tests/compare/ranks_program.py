"""Records one process, and two ranks that share its batches: faithfully, and with slips."""

import sys
from collections import OrderedDict
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import gradsight as gs


def train(dir, rank=0, ranks=1):
    torch.manual_seed(0)
    model = nn.Sequential(OrderedDict(body=nn.Linear(6, 12), act=nn.ReLU(), head=nn.Linear(12, 1)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    wrapped = model
    if ranks > 1 and dir.name != "not synchronised":
        wrapped = nn.parallel.DistributedDataParallel(model)
    if dir.name == "summed":

        def total(_, bucket):
            done = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
            return done.then(lambda result: result.value()[0])

        wrapped.register_comm_hook(None, total)
    with gs.watch(model, dir=dir):
        for _ in range(20):
            x = torch.randn(16, 6)[0 if dir.name == "same data" else rank :: ranks]
            optimizer.zero_grad()
            nn.functional.mse_loss(wrapped(x), x[:, :1].sin()).backward()
            optimizer.step()


def worker(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for name in ("faithful", "same data", "summed", "not synchronised"):
        train(folder / name, rank, 2)
    dist.destroy_process_group()


if __name__ == "__main__":
    train(Path(sys.argv[1]) / "alone")
    torch.multiprocessing.spawn(worker, (Path(sys.argv[1]),), 2)
