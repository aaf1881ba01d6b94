"""Tells a NaN or Inf that does harm from one that was meant, by looking at one call.

Harm begins where arithmetic makes a NaN or a new infinity, or sums over one. The results of that
call are marked, and whatever takes a marked tensor is its spread. An unmarked infinity was put
there on purpose, and an unmarked NaN that is only moved about may be memory not yet written.
"""

from __future__ import annotations

import functools
import math
import re
import weakref
from typing import Any

from stepscope.record.dump.tensors import (
    NAN,
    NEG_INF,
    POS_INF,
    Tensors,
    fault_of_number,
    leaves,
)

# Operators go by their name without the underscores around it.
_MOVES = re.compile(
    r"(new_)?(empty|full)(_like|_strided)?|new|resize(_as)?|set|(as_)?tensor|from_numpy|asarray"
    r"|[gs]etitem|(foreach_)?copy|clone|deepcopy|detach|contiguous|cpu|cuda|npu|pin_memory"
    r"|to|type(_as)?|astype|cast|half|float|double|bfloat16|requires_grad|share_memory"
    r"|(view|reshape|expand)(_as)?|broadcast(_to|_tensors)?|as_strided|(un)?flatten|(un)?squeeze"
    r"|expand_dims|t|transpose|permute|swapaxes|movedim|narrow|select|(tensor_)?split|chunk|unbind"
    r"|cat|concat(enate)?|[hv]?stack|pad|repeat(_interleave)?|tile|roll|flip|tri[ul]|diagonal"
    r"|(masked_|index_)?fill(_diagonal)?|where|gather|(masked_)?scatter|index_(select|copy|put)"
    r"|all_gather.*|all_to_all.*|send|recv"
)
_FLIPS_SIGN = re.compile(r"[ir]?(sub|mul|div|truediv|pow)|neg(ative)?|abs|square|multiply|divide")
_SUMS = re.compile(r"sum|mean|var|std|.*norm|.*loss|.*entropy|linear|matmul|b?mm|dot|conv.*")
_ADDS_OR_CASTS = re.compile(
    r"[ir]?add|baddbmm|to|type(_as)?|astype|cast|half|bfloat16|float|(foreach_)?copy|setitem"
)
# What stands for "never" in an additive mask: each float type's lowest value, and the round ones.
_MASK_VALUES = (-65504.0, -3.3895313892515355e38, -3.4028234663852886e38, -1.7976931348623157e308)
_ROUND_MASK_VALUES = (-1e9, -1e10, -1e12, -1e20, -1e30)


@functools.cache
def only_moves(api: str) -> bool:
    """Whether an operator allocates, copies, casts or rearranges, and computes nothing."""
    return _MOVES.fullmatch(api.strip("_")) is not None


@functools.cache
def can_overflow(api: str) -> bool:
    return not only_moves(api) or _ADDS_OR_CASTS.fullmatch(api.strip("_")) is not None


class Judge:
    def __init__(self, tensors: Tensors) -> None:
        self._tensors = tensors
        self._marked: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def fault(self, values: object) -> int:
        """Of all the tensors in nested values."""
        fault = 0
        for value in leaves(values):
            if self._tensors.is_tensor(value):
                fault |= self._tensors.fault(value)
        return fault

    def mark(self, results: object) -> None:
        for value in leaves(results):
            if self._tensors.is_tensor(value) and self._tensors.fault(value):
                self._marked[id(value)] = value

    def is_marked(self, values: object) -> bool:
        """Whether any tensor among them came from a harmful call, and is still not finite."""
        return bool(self._marked) and any(
            id(value) in self._marked and self._tensors.fault(value) for value in leaves(values)
        )

    def begins_harm(self, api: str, inputs: object, fault: int) -> bool:
        """For a call with no marked input, whose results have this non-zero fault."""
        name = api.strip("_")
        values = leaves(inputs)
        given = self.fault(values)
        for value in values:
            if isinstance(value, float):
                given |= fault_of_number(value)
        if only_moves(api):
            # Only a narrowing cast can overflow here. A NaN hides what else a tensor holds.
            if not can_overflow(api) or (given | fault) & NAN:
                return False
        elif fault & NAN or _SUMS.fullmatch(name):
            return True
        if not fault & ~given:
            return False
        if given and fault != NEG_INF | POS_INF and _FLIPS_SIGN.fullmatch(name):
            return False
        return fault != NEG_INF or not self._makes_mask(name, values)

    def _makes_mask(self, name: str, inputs: list[Any]) -> bool:
        if name != "log" and not _ADDS_OR_CASTS.fullmatch(name):
            return False
        described = [self._tensors.describe(v) for v in inputs if self._tensors.is_tensor(v)]
        if name == "log":
            return any(map(_holds_zeros_and_ones, described))
        lowest = [tensor["Min"] or 0 for tensor in described]
        lowest += [value for value in inputs if isinstance(value, (int, float))]
        return any(
            math.isclose(low, value, rel_tol=1e-7)
            for low in lowest
            for value in _MASK_VALUES + _ROUND_MASK_VALUES
        )


def _holds_zeros_and_ones(tensor: dict[str, Any]) -> bool:
    if tensor["Mean"] is None:
        return True  # booleans
    if tensor.get("requires_grad") or tensor["Min"] != 0 or tensor["Max"] != 1:
        return False
    # Between 0 and 1, only those two equal their own square.
    total = tensor["Mean"] * math.prod(tensor["shape"])
    return math.isclose(total, tensor["Norm"] ** 2, rel_tol=1e-5)
