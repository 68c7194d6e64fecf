"""How often a healthy run is said to spike, and how many planted spikes are caught.

    python benchmarks/spikes.py [STEPS]

It trains small models on small batches, which are the noisiest, and gives each step's loss and
gradient norm to the alarms. A planted spike is one batch whose inputs are 10 times too large,
with other examples' targets.
"""

import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import product

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import nn
from torch.nn import functional

from gradsight._recording.incidents.alarm import Alarms

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def policy_gradient(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    policy = torch.distributions.Categorical(logits=logits)
    reward = ((action := policy.sample()) == labels).float()
    return -(policy.log_prob(action) * (reward - 0.5)).mean()


def tasks() -> Iterator[tuple[str, torch.Tensor, torch.Tensor, int, Loss]]:
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    images = images.float() / 16
    x, y = (torch.tensor(each).float() for each in load_diabetes(return_X_y=True))
    yield "digits", images, labels, 10, functional.cross_entropy
    yield "diabetes", x / x.std(0), ((y - y.mean()) / y.std())[:, None], 1, functional.mse_loss
    yield "autoencoder", images, images, 64, functional.mse_loss
    yield "bandit", images, labels, 10, policy_gradient


def main(steps: int) -> None:
    optimizers = {"sgd": (torch.optim.SGD, 0.03), "adam": (torch.optim.Adam, 0.003)}
    totals = torch.zeros(4, dtype=torch.int64)
    print(f"{'run':<28}false spikes   planted, caught")
    for (name, x, y, width, loss_of), size, kind in product(tasks(), (2, 8, 32), optimizers):
        torch.manual_seed(size)
        model = nn.Sequential(nn.Linear(x.shape[1], 64), nn.ReLU(), nn.Linear(64, width))
        optimizer = optimizers[kind][0](model.parameters(), optimizers[kind][1])

        alarms, false, planted = Alarms(), 0, []
        for step in range(steps):
            rows = torch.randint(len(x), (size,))
            for factor in (10, 1) if step % 500 == 499 else (1,):
                optimizer.zero_grad()
                (loss := loss_of(model(factor * x[rows]), y[rows - int(factor > 1)])).backward()
                norm = nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
                numbers = {"loss": loss.item(), "grad_norm": norm.item()}
                if factor > 1:
                    planted.append(bool(deepcopy(alarms).leaps(numbers)))
                else:
                    false += bool(alarms.leaps(numbers))
            optimizer.step()
        print(f"{f'{name}, {kind}, batch {size}':<28}{false:12}   {len(planted)}, {sum(planted)}")
        totals += torch.tensor([steps, false, len(planted), sum(planted)])
    print(
        "{1} false spikes in {0:,} steps. {3} of {2} planted ones caught.".format(*totals.tolist())
    )


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(int(sys.argv[1]) if sys.argv[1:] else 4000)
