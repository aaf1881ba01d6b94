"""Counts the autograd nodes that each path keeps, and finds what those nodes have saved."""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from stepscope.record.survey import tensors
from stepscope.record.survey.paths import Path, fold
from stepscope.record.survey.tensors import NO_SEQUENCE, Node
from stepscope.record.survey.trails import Trails
from stepscope.record.survey.walk import Walk

_EXACT_NODES = 6000  # for each path; a larger graph is estimated
_LONGEST_DESCENT = 2_000_000
_VOTERS = 512


@dataclass
class Kept:
    """The part of the graphs that one path is the first to keep."""

    path: Path
    nodes: int
    numbers: list[int]  # sequence numbers of the nodes that were seen, newest first
    seen: dict[int, list[Node]]  # those nodes and their leaves, by the entry that keeps them
    exact: bool

    def stacks(self, stack_of_node: Callable[[int], int]) -> Counter[int]:
        votes = Counter(map(stack_of_node, self.numbers[:_VOTERS]))
        del votes[0]
        return votes

    def saved(self) -> Iterator[tuple[int, list[object]]]:
        for entry, nodes in self.seen.items():
            yield entry, [value for node in nodes for value in tensors.saved_by(node)]


def count_graphs(walk: Walk, trails: Trails) -> list[Kept]:
    heads = {}
    for entry in walk.tensors if walk.autograd else ():
        node = tensors.graph_of(walk.objects[entry])
        if node is not None:
            heads[entry] = node
    numbers = {entry: tensors.sequence_number(node) for entry, node in heads.items()}

    # Oldest first: a recurrent state is older than the output that is computed from it, and so
    # gets the history that both can reach.
    def age(path: Path) -> tuple[object, ...]:
        oldest = min(numbers[entry] for entry in path.entries)
        return path.root.in_library, oldest, path.transience

    claimed: dict[int, Node] = {}  # wrappers stay alive here, or their ids would be reused
    found = [
        _count(path, {entry: heads[entry] for entry in path.entries}, claimed)
        for path in sorted(fold(trails, heads), key=age)
    ]
    return [kept for kept in found if kept.nodes]


def _count(path: Path, heads: dict[int, Node], claimed: dict[int, Node]) -> Kept:
    """Visit nodes from the newest down. What is too much to visit is taken to be as dense."""
    heap: list[tuple[int, int, int]] = []
    seen: dict[int, list[Node]] = defaultdict(list)

    def reach(node: Node, entry: int) -> None:
        if id(node) not in claimed:
            claimed[id(node)] = node
            seen[entry].append(node)
            number = tensors.sequence_number(node)
            if number != NO_SEQUENCE:
                heapq.heappush(heap, (-number, id(node), entry))

    for entry, head in heads.items():
        reach(head, entry)
    # Of a sampled container, the newer half of the sample is known to have no gaps.
    starts = sorted(-item[0] for item in heap)
    floor = starts[len(starts) // 2] if path.sampled and len(starts) > 3 else -1
    numbers: list[int] = []
    while heap and len(numbers) < _EXACT_NODES and -heap[0][0] > floor:
        number, identity, entry = heapq.heappop(heap)
        numbers.append(-number)
        for earlier in tensors.inputs_of(claimed[identity]):
            reach(earlier, entry)
    if not heap or not numbers:
        return Kept(path, len(numbers), numbers, seen, exact=True)
    oldest = _oldest_below(claimed[max(heap)[1]])
    density = len(numbers) / max(numbers[0] + heap[0][0], len(numbers))
    return Kept(path, round(density * (numbers[0] - oldest + 1)), numbers, seen, exact=False)


def _oldest_below(node: Node) -> int:
    """Always taking the oldest input runs down a chain's spine, at about one node a step."""
    number = tensors.sequence_number(node)
    for _ in range(_LONGEST_DESCENT):
        before = number
        for earlier in tensors.inputs_of(node):
            if (candidate := tensors.sequence_number(earlier)) < number:
                node, number = earlier, candidate
        if number == before:
            break
    return number
