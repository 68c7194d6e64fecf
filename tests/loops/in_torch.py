"""A generated loop, as PyTorch's users write it."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.loops import programs
from tests.loops.programs import Accumulate, Clip, Discard, Evaluate, Measure


class Second(torch.optim.SGD):
    pass


class Job:
    names = programs.WEIGHTS
    combine_losses = staticmethod(sum)

    def __init__(self, loop, weights):
        self.loop, self.model = loop, nn.Sequential()
        for name, layer in [("hidden", nn.Linear(4, 20)), ("tanh", nn.Tanh())]:
            self.model.add_module(name, layer)
        self.model.add_module("out", nn.Linear(20, 3))
        self.model.load_state_dict(dict(zip(self.names, map(torch.tensor, weights), strict=True)))
        self.parameters = list(self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", programs.SCALE, enabled=loop.is_scaled)
        self.optimizers = {"SGD": torch.optim.SGD(self.parameters, programs.RATE)}
        if loop.has_two_optimizers:
            self.optimizers = {
                "SGD": torch.optim.SGD(self.parameters[:2], programs.RATE),
                "Second": Second(self.parameters[2:], programs.RATE),
            }

    def weights(self):
        return [each.detach().numpy().copy() for each in self.parameters]

    @staticmethod
    def as_stored(array):
        return array

    @staticmethod
    def may_warn(step):
        """Only where `.grad` is changed between two passes may a number be left out."""
        kinds = [type(move) for move in programs.counted(step) if type(move) in (Accumulate, Clip)]
        return any(Accumulate in kinds[i:] for i, kind in enumerate(kinds) if kind is Clip)

    def take(self, step):
        self.zero(step.zeroing)
        for move in step.moves:
            match move:
                case Accumulate():
                    self.accumulate(move)
                case Measure(seed, last_layer_only):
                    sources = self.parameters[2:] if last_layer_only else self.parameters
                    torch.autograd.grad(self.loss(seed), sources)
                case Discard(how):
                    self.zero(how)
                case Clip(how, limit):
                    self.clip(how, limit * self.scaler.get_scale())
                case Evaluate(seed):
                    self.loss(seed).item()
        if not step.is_skipped:
            self.scaler.step(self.optimizers[self.loop.optimizer(step)])
            self.scaler.update()

    def loss(self, seed, is_checkpointed=False):
        x, y = map(torch.tensor, programs.batch(seed))
        if is_checkpointed:
            return (checkpoint(self.model, x, use_reentrant=False) - y).square().mean()
        return (self.model(x) - y).square().mean()

    def accumulate(self, move):
        loss = self.loss(move.seed, move.is_checkpointed)
        if move.measured == "before":
            torch.autograd.grad(loss**2, self.parameters[2], retain_graph=True)
        self.scaler.scale(loss).backward(retain_graph=move.measured == "after")
        if move.measured == "after":
            torch.autograd.grad(loss**2, self.parameters[2])

    def zero(self, how):
        if how != "data":
            self.model.zero_grad(set_to_none=how == "none")
            return
        for gradient in self.gradients():
            gradient.data.zero_()

    def clip(self, how, limit):
        if not self.gradients():
            return
        if how == "norm":
            nn.utils.clip_grad_norm_(self.parameters, limit)
        elif how == "value":
            nn.utils.clip_grad_value_(self.parameters, limit)
        else:
            norm = torch.stack([each.norm() for each in self.gradients()]).norm()
            for each in self.parameters:
                each.grad = each.grad * (limit / norm.clamp(min=limit))

    def gradients(self):
        return [each.grad for each in self.parameters if each.grad is not None]
