"""Evaluates with gradients on and keeps each loss, and with it the activations."""

import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1))
validation_losses = []
for _ in range(20):
    batch = torch.randn(1024, 256)
    validation_losses.append(model(batch).square().mean())
