"""One rank is late in every step. Start it with torchrun."""

import time

import torch
import torch.distributed as dist

import stepscope

dist.init_process_group("gloo")
for _ in range(30):
    gradient = torch.randn(1024)
    if dist.get_rank() == 1:
        time.sleep(0.1)
    dist.all_reduce(gradient)
    stepscope.step()
dist.destroy_process_group()
