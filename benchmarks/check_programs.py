"""Healthy steps that are large in some way, for real_size.py: python check_programs.py NAME"""

import sys
from itertools import pairwise

import torch
from torch import nn


def lbfgs() -> None:
    """One step evaluates an unrolled cell up to 20 times."""
    cell, head = nn.LSTMCell(1, 32), nn.Linear(32, 1)
    wave = torch.sin(torch.arange(101.0)[:, None, None] / 8 + torch.rand(16, 1) * 6)
    optimizer = torch.optim.LBFGS([*cell.parameters(), *head.parameters()], lr=0.5)

    def closure() -> torch.Tensor:
        optimizer.zero_grad()
        state, errors = None, []
        for now, then in pairwise(wave):
            state = cell(now, state)
            errors.append((head(state[0]) - then).square().mean())
        (loss := torch.stack(errors).mean()).backward()
        return loss

    optimizer.step(closure)


def accumulate(model: nn.Module, shape: tuple[int, ...], micro_batches: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(micro_batches):
        x, y = torch.randn(2, *shape)
        (nn.functional.mse_loss(model(x), y) / micro_batches).backward()
    optimizer.step()


def micro_batches() -> None:
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))
    accumulate(nn.Sequential(*layers, nn.Linear(128, 128)), (4, 32, 128), 256)


def modules() -> None:
    class Block(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x + super().forward(x) / 30

    blocks = (Block(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU()) for _ in range(750))
    accumulate(nn.Sequential(*blocks), (16, 32), 1)


torch.manual_seed(0)
{"lbfgs": lbfgs, "micro-batches": micro_batches, "modules": modules}[sys.argv[1]]()
