"""Hooks the autograd nodes that one call made, to see the gradients that enter and leave it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from mindspore import Tensor

from stepscope.record.dump.tensors import leaves

# Takes the incoming gradients, those produced, and those of the latter that go to a leaf.
Listener = Callable[[Sequence[Any], list[Any], list[Any]], None]


def nodes_of(values: object) -> dict[int, Any]:
    nodes = (value._grad_node for value in leaves(values) if isinstance(value, Tensor))
    return {node._unique_id(): node for node in nodes if node is not None and not node.is_leaf()}


def listen(before: dict[int, Any], after: dict[int, Any], listener: Listener) -> None:
    """`before` has the nodes of the call's inputs, and `after` those of its results.

    A call may have made several nodes. The listener hears of each that passes gradients out.
    """
    region = _Region(listener)
    waiting = [(key, node) for key, node in after.items() if key not in before]
    seen = {*after}
    while waiting:
        key, node = waiting.pop()
        exits: dict[int, bool] = {}
        for index, (target, _) in enumerate(node.next_functions):
            if target is None:
                continue
            target_key = target._unique_id()
            if target.is_leaf() or target_key in before:
                exits[index] = target.is_leaf()
            elif target_key not in seen:
                seen.add(target_key)
                waiting.append((target_key, target))
        if exits or key in after:
            node.register_hook(region.hook(key in after, exits))


class _Region:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._incoming: list[Any] = []
        self._hooks = self._ran = 0

    def hook(self, is_entry: bool, exits: dict[int, bool]) -> Callable[[Any, Any], None]:
        self._hooks += 1

        def after_node(produced: Sequence[Any], incoming: Sequence[Any]) -> None:
            if is_entry:
                self._incoming += incoming
            leaving = [(one, exits[index]) for index, one in enumerate(produced) if index in exits]
            if leaving:
                to_leaves = [one for one, is_leaf in leaving if is_leaf]
                self._listener(self._incoming, [one for one, _ in leaving], to_leaves)
            self._ran += 1
            if self._ran % self._hooks == 0:
                self._incoming = []

        return after_node
