"""Reads models and optimizers through their dictionaries, so that none of the job's code runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from stepscope.record.survey import tensors
from stepscope.record.survey.objects import class_name, instance_dict, is_a

Named = list[tuple[object, str]]

_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
_DEEPEST_STATE = 3


def name_modules(modules: list[Any]) -> Named:
    """Every module in or under these, with its path. A model's own name is its class."""
    children = {id(child) for module, _ in _descend(modules) for _, child in _children(module)}
    roots = [module for module in modules if id(module) not in children]
    return [(module, path or class_name(type(module))) for module, path in _descend(roots)]


def tensors_of(modules: Named, optimizers: list[Any]) -> Iterator[tuple[object, str, str | None]]:
    """(tensor, role, its module's name)."""
    weights: dict[int, tuple[object, str | None]] = {}
    for module, name in modules:
        for _, parameter in _items(_field(module, "_parameters")):
            weights.setdefault(id(parameter), (parameter, name))
    for optimizer in optimizers:
        for _, group in _items(_field(optimizer, "param_groups")):
            for key, parameters in _items(group):
                if type(key) is str and key == "params":
                    for _, parameter in _items(parameters):
                        weights.setdefault(id(parameter), (parameter, None))
    for weight, owner in weights.values():
        if is_a(weight, tensors.Tensor):
            yield weight, "weights", owner
            yield tensors.gradient(weight), "gradients", owner
    for module, name in modules:
        for _, buffer in _items(_field(module, "_buffers")):
            yield buffer, "buffers", name
    for optimizer in optimizers:
        for parameter, state in _items(_field(optimizer, "state")):
            owner = weights.get(id(parameter), (None, None))[1]
            for tensor in _nested(state, _DEEPEST_STATE):
                yield tensor, "optimizer state", owner


def _descend(roots: list[Any]) -> Iterator[tuple[object, str]]:
    seen = set()
    pending = [(root, "") for root in reversed(roots)]
    while pending:
        module, path = pending.pop()
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield module, path
        for key, child in reversed(_children(module)):
            pending.append((child, path if key in _WRAPPERS else f"{path}.{key}" if path else key))


def _children(module: object) -> list[tuple[str, object]]:
    items = _items(_field(module, "_modules"))
    return [(k, child) for k, child in items if type(k) is str and is_a(child, torch.nn.Module)]


def _nested(value: object, depth: int) -> Iterator[object]:
    if is_a(value, tensors.Tensor):
        yield value
    elif depth:
        for _, item in _items(value):
            yield from _nested(item, depth - 1)


def _field(thing: object, name: str) -> object:
    return (instance_dict(thing) or {}).get(name)


def _items(container: Any) -> list[tuple[Any, Any]]:
    if is_a(container, dict):
        return list(dict.items(container))
    return list(enumerate(container)) if type(container) is list or type(container) is tuple else []
