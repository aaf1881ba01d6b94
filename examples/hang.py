"""One rank skips an all_reduce. Start it with torchrun, and end it with Ctrl-C."""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
loss = torch.ones(1)
if dist.get_rank() != 1:
    dist.all_reduce(loss)
dist.barrier()
