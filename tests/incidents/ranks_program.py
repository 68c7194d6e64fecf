"""What each of two ranks runs. Rank 1 meets a NaN in its second batch."""

import warnings

import torch
import torch.distributed as dist

import gradsight as gs
from tests.adapters.torch.ranks_program import batch, collectives, network, wrapped


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        x, y = (each.chunk(2)[dist.get_rank()] for each in batch(step))
        if step == dist.get_rank() == 1:
            x[2, 0] = torch.nan
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    warnings.simplefilter("ignore")
    for engine in ("ddp", "fsdp"):
        alone, model = wrapped(network(), engine), wrapped(network(), engine)
        expected = collectives(lambda: train(alone))  # noqa: B023
        with gs.watch(model, dir=engine):
            assert collectives(lambda: train(model)) == expected  # noqa: B023
    dist.destroy_process_group()
