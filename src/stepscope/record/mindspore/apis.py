"""Which of MindSpore's callables are checked, and under which names."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Iterator
from typing import Any

from mindspore import Tensor, mint, ops

# Where the functions that compute on tensors are defined. The rest of `ops` is decorators,
# transformations such as `grad`, and communication, whose results may not be ready yet.
_COMPUTING = re.compile(
    r"mindspore\.(mint|ops\.(auto_generate|functional_overload|operations\.manually_defined"
    r"|function\.(math|array|nn|clip|linalg|random|image|spectral|other)_func))"
)
_COMPUTING_PRIMITIVE = re.compile(
    r"mindspore\.ops\.(auto_generate|operations\.(manually_defined|(math|array|nn|linalg)_ops))"
)
_COMMUNICATING = re.compile(r"(?i)all_?gather|all_?reduce|reduce_?scatter|all_?to_?all|comm")

# These hand back memory that nothing has written, or no tensor that is worth a look.
_UNCHECKED = re.compile(
    r"(?i)(new_?)?empty.*|set_.*|.*hooks?|.*_info|.*storage.*|.*numpy|.*dlpack|.*bytes.*|data_.*"
    r"|init_data|assign_value.*|offload.*|flush_.*|wait_.*|move_?to|pin_memory|delete_|to_"
    r"|requires_grad_|is_.*|item|tolist|dim|ndimension|numel|nelement|stride|value|.*shape|rank"
    r"|size|dtype|depend|stop_?gradient_?|scalar.*"
)
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
_SPECIAL = {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")}
_SPECIAL |= {"__neg__", "__abs__", "__getitem__", "__setitem__"}


def functions() -> Iterator[tuple[Any, str, str]]:
    """Each API's owner, its attribute there, and its name in a dump."""
    for kind, module in (
        ("Functional", ops),
        ("Mint", mint),
        ("MintFunctional", mint.nn.functional),
    ):
        for name, value in list(vars(module).items()):
            if inspect.isfunction(value) and _COMPUTING.match(value.__module__) and _counts(name):
                yield module, name, f"{kind}.{name}"
    for name in dir(Tensor):
        value = inspect.getattr_static(Tensor, name)
        is_method = inspect.isfunction(value) or type(value) is type(str.join)
        if is_method and (name in _SPECIAL or _counts(name)):
            yield Tensor, name, f"Tensor.{name}"


def primitive_classes() -> Iterator[type]:
    """The classes that define how an operator is called. The layers of `nn` call these directly."""
    waiting, seen = [ops.Primitive], set()
    while waiting:
        kind = waiting.pop()
        if kind not in seen:
            seen.add(kind)
            waiting += kind.__subclasses__()
            if "__call__" in vars(kind) and (kind is ops.Primitive or is_checked(kind)):
                yield kind


@functools.cache
def is_checked(primitive_class: type) -> bool:
    computes = _COMPUTING_PRIMITIVE.match(primitive_class.__module__)
    return bool(computes) and _counts(primitive_class.__name__)


@functools.cache
def is_in_place(api: str) -> bool:
    name = api.partition(".")[2]
    if name.startswith("__"):
        return name == "__setitem__" or name.startswith("__i")
    return name.endswith("_") or name.startswith(("Inplace", "Assign", "assign"))


def _counts(name: str) -> bool:
    if name.startswith("_") or _COMMUNICATING.search(name):
        return False
    return name.lower() == "reshape" or not _UNCHECKED.fullmatch(name)
