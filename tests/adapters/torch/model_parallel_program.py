"""What each of two ranks runs, where they share out the model."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, parallel

import gradsight as gs


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 6), nn.Tanh(), nn.Linear(6, 2)).double()


def batch():
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(8, width, generator=generator, dtype=torch.float64) for width in (3, 2)]


def take_step(model, folder, backward):
    with gs.watch(model, dir=folder, tensors="*"):
        backward()
        torch.optim.SGD(model.parameters(), 0.1).step()


def tensor_parallel(mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    model, (x, y) = parallel.parallelize_module(network(), mesh, plan), batch()
    take_step(model, "tensor", lambda: nn.functional.mse_loss(model(x), y).backward())


def pipeline(folder, part):
    rank, (x, y) = dist.get_rank(), batch()
    stage = pipelining.PipelineStage(part, rank, 2, torch.device("cpu"))
    schedule = pipelining.ScheduleGPipe(stage, 4, nn.functional.mse_loss)
    take_step(part, folder, lambda: schedule.step(target=y) if rank else schedule.step(x))


def with_a_partial_tensor(mesh):
    model, (x, y) = network(), batch()

    def backward():
        out = model(x)
        gs.tap(DTensor.from_local(out, mesh, [Partial()]), "term")
        nn.functional.mse_loss(out, y).backward()

    with warnings.catch_warnings(action="ignore"):
        take_step(model, "partial", backward)


def fully_sharded_and_moved():
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(network())
    with gs.watch(model, dir="moved"):
        model(batch()[0]).sum().backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
        model.cpu()
    model.float()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("error", gs.GradsightWarning)
    mesh = init_device_mesh("cpu", (2,))
    tensor_parallel(mesh)
    half = network()[2:] if dist.get_rank() else network()[:2]
    pipeline("pipeline", half)
    pipeline("renumbered", nn.Sequential(*half))
    with_a_partial_tensor(mesh)
    fully_sharded_and_moved()
    dist.destroy_process_group()
