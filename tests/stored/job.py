"""The job behind the stored runs: two ranks that leak, one of which also makes a NaN."""

import torch
import torch.distributed as dist

import stepscope

dist.init_process_group("gloo")
model = torch.nn.Linear(4, 1)
kept = []
for step in range(1, 11):
    loss = model(torch.ones(2, 4)).sum()
    loss.backward()
    dist.all_reduce(model.weight.grad)
    kept.append(torch.zeros(1 << 18))  # leak
    if step == 7 and dist.get_rank() == 1:
        print(torch.tensor(-1.0).log().item())  # overflow
    stepscope.step()
dist.destroy_process_group()
