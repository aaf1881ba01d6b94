"""What operators do to a NaN or an infinity, by name."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from typing import Any

import torch

COMPILED = "compiled region"
GRADIENT = "AccumulateGrad"


def _names(text: str) -> re.Pattern[str]:
    return re.compile("|".join(text.split()))


_SOURCES = {"uninitialised": _names(r"(new_)?empty.* resize.*"), "outside": _names("lift_fresh.*")}
_TAKES_SHAPE = _names(r".*_like new_.*")
_OVERWRITES = _names("copy fill zero normal uniform random exponential")
_MOVES = _names(
    r"""clone copy _to_copy .*_copy _copy_from.* _pin_memory cat _chunk_cat stack repeat.* flip roll
    tri[lu] diag.* full.* new_full fill.* scalar_tensor masked_.* where .*pad(_nd|\dd)? index
    index_(select|put|fill) _index_put_impl gather take put embedding scatter .*_scatter threshold
    (slice|select|diagonal)_backward"""
)
_MIXES = _names(
    r"""b?mm mv v?dot add(b?mm|mv) baddbmm linear .*conv.* sum mean prod (std|var).* .*_norm.*
    .*_loss.* binary_cross_entropy.* .*rnn.* .*lstm.* _?embedding_bag.* .*avg_pool.*"""
)
_ADDS = _names("add addmm baddbmm")
_TAKES_MASK = _names(".*attention.* .*softmax.* .*transformer.*")
_SELECTS = _names(r"where masked_.* index.* _index_put_impl gather take embedding scatter.*")
_READS = _names("_local_scalar_dense resolve_neg equal")
_REFUSES = _names("multinomial bernoulli binary_cross_entropy _assert_async _linalg_check_errors")
_SINGULAR = _names("div reciprocal rsqrt sqrt pow log.*")


@dataclass(frozen=True)
class Operator:
    family: str  # `add` for aten::add, aten::add_ and aten::_foreach_add_
    arguments: list[Any]  # of its schema
    by_item: bool  # it works on the items of its lists one by one
    source: str | None  # what its result holds is not its doing
    ignored: frozenset[int]  # arguments whose values do not matter
    takes_shape: bool
    moves: bool  # it only copies, selects or fills
    mixes: bool  # one bad element spoils results that depend on good ones too
    adds: bool  # its first argument is often a mask
    takes_mask: bool
    selects: bool  # by a mask or an index
    reads: bool
    refuses: bool  # it raises on bad values
    singular: bool  # it fails at zero, however small the gradient


@functools.cache
def operator_named(name: str, overload: str) -> Operator:
    arguments = torch._C._get_schema(name, overload).arguments if "::" in name else []
    base = name.rpartition("::")[2]
    family = base.removeprefix("_foreach_").removesuffix("_")
    ignored = {index for index, argument in enumerate(arguments) if argument.is_out}
    if base.endswith("_") and _OVERWRITES.fullmatch(family):
        ignored.add(0)

    def among(names: re.Pattern[str]) -> bool:
        return bool(names.fullmatch(family))

    return Operator(
        family=family,
        arguments=arguments,
        by_item=base.startswith(("_foreach_", "_fused_", "_amp_foreach")),
        source=next((source for source, names in _SOURCES.items() if among(names)), None),
        ignored=frozenset(ignored),
        takes_shape=among(_TAKES_SHAPE),
        moves=among(_MOVES),
        mixes=among(_MIXES),
        adds=among(_ADDS),
        takes_mask=among(_TAKES_MASK),
        selects=among(_SELECTS),
        reads=among(_READS),
        refuses=among(_REFUSES),
        singular=among(_SINGULAR),
    )
