"""Keeps a large intermediate result in a variable long after its last use."""

import torch


def step():
    raw = torch.randn(2048, 2048)
    summary = raw.mean(0)
    table = torch.outer(summary, summary)
    return table.sum()


for _ in range(8):
    step()
