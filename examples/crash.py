"""Reads a null pointer after three steps."""

import ctypes

import torch

import stepscope

kept = torch.ones(1 << 20)
for _ in range(3):
    kept.tanh()
    stepscope.step()
ctypes.string_at(0)
