"""A network that will not learn, because its gradient fades through six sigmoids.

gradsight run examples/deep_sigmoids.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(64, 64) for _ in range(6))
        self.out = nn.Linear(64, 10)

    def forward(self, x):
        for layer in self.hidden:
            x = torch.sigmoid(layer(x))
        return self.out(x)


torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
model = Network()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for _ in range(500):
    rows = torch.randint(len(images), (32,))
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(images[rows].float() / 16), labels[rows]).backward()
    optimizer.step()
