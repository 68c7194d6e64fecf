from contextlib import nullcontext
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.incidents.job import Mode


class Net(nn.Module):
    def __init__(self, dropout=0.25, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.hidden, self.out = nn.Linear(4, 8, bias=False), nn.Linear(8, 2)
        self.drop, self.side, self.reentrant = nn.Dropout(dropout), nn.BatchNorm1d(4), reentrant

    def forward(self, x):
        self.side(x.nan_to_num())  # for its buffers
        h = self.hidden(x) * torch.log(10 + x[:, :1])  # forward
        if self.reentrant is None:
            return self.head(h)
        return checkpoint(self.head, h, use_reentrant=self.reentrant)

    def head(self, h):
        size = h.square().sum(1, keepdim=True).sqrt()  # backward
        return self.out(self.drop(h)) + 0.1 * size


def state_of(model, optimizer):
    slots = [x for state in optimizer.state.values() for x in state.values()]
    return [x.numpy() for x in (*model.state_dict().values(), *slots, torch.get_rng_state())]


def loop(x, y, watch, parts=1, is_mixed=False, compiles=False, **options):
    model, scaler = Net(**options), torch.amp.GradScaler("cpu", 4.0, enabled=False)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    run = torch.compile(model, backend="aot_eager") if compiles else model
    with watch(model):
        for inputs, targets in zip(torch.tensor(x), torch.tensor(y), strict=True):
            optimizer.zero_grad()
            for part, wanted in zip(inputs.chunk(parts), targets.chunk(parts), strict=True):
                with torch.autocast("cpu") if is_mixed else nullcontext():
                    loss = (run(part) - wanted).square().mean() / parts
                scaler.scale(loss).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
    return state_of(model, optimizer)


def by_hand(x, y, watch):
    model = Net()
    with watch(model):
        for inputs, targets in zip(torch.tensor(x), torch.tensor(y), strict=True):
            model.zero_grad()
            nn.MSELoss()(model(inputs), targets).backward()
            for weight in (model.hidden.weight, *model.out.parameters()):
                weight.data -= 1e-4 * weight.grad
    return [each.numpy() for each in model.state_dict().values()]


def in_lightning(x, y, watch):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return nn.functional.mse_loss(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = lightning.Trainer(
        max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1, **dict.fromkeys(quiet, False)
    )
    module, halves = Module(), (torch.tensor(each).flatten(0, 1).split(4) for each in (x, y))
    with watch(module):
        trainer.fit(module, torch.utils.data.DataLoader(list(zip(*halves, strict=True)), None))
    return state_of(module, trainer.optimizers[0])


MODES = {
    "torch": Mode(loop),
    "torch-accumulated": Mode(partial(loop, parts=2)),
    "torch-autocast": Mode(partial(loop, is_mixed=True)),
    "torch-checkpoint": Mode(partial(loop, reentrant=False)),
    "torch-reentrant": Mode(partial(loop, reentrant=True)),
    "torch-compiled": Mode(partial(loop, compiles=True)),
    "torch-by-hand": Mode(by_hand),
    "lightning": Mode(in_lightning),
}
