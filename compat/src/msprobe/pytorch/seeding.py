"""Fixes the random generators, so that an overflow happens again in the next run."""

from __future__ import annotations

import os
import random

import numpy
import torch

from msprobe.log import MsprobeException


def seed_all(seed: int = 1234, mode: bool = False) -> None:
    """`mode` also asks for deterministic operators."""
    if type(seed) is not int or not 0 <= seed < 2**32:
        raise MsprobeException(f"seed must be an integer from 0 to {2**32 - 1}, not {seed!r}.")
    if not isinstance(mode, bool):
        raise MsprobeException(f"mode must be True or False, not {mode!r}.")
    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)  # every device's generator, too
    torch.use_deterministic_algorithms(mode)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
