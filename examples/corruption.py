"""A custom kernel writes past the end of its output, into the tensor that follows it."""

import ctypes

import torch

import stepscope


@torch.library.custom_op("demo::fill", mutates_args=["out"])
def fill(out: torch.Tensor, count: int) -> None:
    ctypes.memset(out.data_ptr(), 0xFF, 4 * count)


scratch, head = torch.zeros(16).split(8)
with stepscope.watch(head, name="head"):
    fill(scratch, 11)
