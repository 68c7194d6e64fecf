"""A run that goes NaN at step 301, because one pixel of one image is missing.

gradsight run examples/bad_pixel.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 10))
optimizer = torch.optim.Adam(model.parameters())

for step in range(310):
    rows = torch.randint(len(images), (32,))
    x, y = images[rows].float() / 16, labels[rows]
    if step == 301:
        x[5, 20] = torch.nan
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    optimizer.step()
