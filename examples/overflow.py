"""Takes the root of a distance that is zero for one pair of inputs."""

import torch
from torch import nn

torch.manual_seed(0)
encoder = nn.Linear(16, 8)
optimizer = torch.optim.AdamW(encoder.parameters())
for step in range(6):
    a, b = torch.randn(2, 32, 16)
    if step == 3:
        b[5] = a[5]  # a duplicate in the data
    distance = (encoder(a) - encoder(b)).pow(2).sum(1).sqrt()
    distance.mean().backward()
    optimizer.step()
    optimizer.zero_grad()
