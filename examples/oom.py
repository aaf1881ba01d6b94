"""Scores every pair of 4,096 vectors at once."""

import torch

vectors = torch.randn(4096, 64)
differences = vectors[:, None] - vectors[None]
print(differences.norm(dim=2).mean())
