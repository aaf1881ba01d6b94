"""One search of the job's objects. Only notes come out, so no object outlives it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from stepscope.log.notes import Graph, Holder
from stepscope.record.core import Core
from stepscope.record.survey import strays, tensors
from stepscope.record.survey.graphs import Kept, count_graphs
from stepscope.record.survey.holders import Quarry, by_origin, match, vote
from stepscope.record.survey.roots import Root, Roots
from stepscope.record.survey.trails import Trails
from stepscope.record.survey.walk import Walk

_WIDE_OBJECTS = 30_000
_MOST_GRAPHS = 32
_MOST_CLIMBS = 3


@dataclass
class Result:
    holders: dict[Quarry, list[Holder]] = field(default_factory=dict)
    graphs: list[Graph] = field(default_factory=list)
    complete: bool = False


class Search:
    def __init__(self, core: Core, roots: Roots, time_ns: int, *, autograd: bool) -> None:
        self._core = core
        self._roots = roots
        self._time_ns = time_ns
        self._autograd = autograd

    def narrow(self, quarries: list[Quarry], limit: int) -> Result:
        """From the user's variables and, for what they do not explain, libraries' running code."""
        walk = self._walk()
        walk.run(self._roots.of_user(), limit)
        trails = Trails(walk)
        graphs = count_graphs(walk, trails)
        largest = sorted(graphs, key=lambda kept: -kept.nodes)[:_MOST_GRAPHS]
        result = Result(
            self._holders(walk, trails, graphs, quarries),
            [self._graph_note(kept) for kept in largest],
            self._autograd and walk.complete and len(graphs) <= _MOST_GRAPHS,
        )
        left = [quarry for quarry in quarries if quarry not in result.holders]
        if left:
            walk.run(self._roots.of_libraries(), limit // 2)
            graphs = count_graphs(walk, trails)
            result.holders |= self._holders(walk, trails, graphs, left)
            if not tensors.CAN_READ_SAVED:
                result.holders |= self._guess(graphs, [q for q in left if q not in result.holders])
        return result

    def wide(self, quarries: list[Quarry], limit: int) -> dict[Quarry, list[Holder]]:
        """From the blocks upwards: libraries' globals, the middle of long lists, and garbage."""
        found: dict[Quarry, list[Holder]] = {}
        starts = self._starts(quarries)
        for quarry in list(starts)[:_MOST_CLIMBS]:
            if quarry not in found:
                left = [each for each in quarries if each not in found]
                found |= self._from_above(starts.pop(quarry), left)
        left = [quarry for quarry in quarries if quarry not in found]
        if left and self._autograd:
            walk = self._walk()
            walk.run(self._roots.of_user(), limit)
            found |= self._guess(count_graphs(walk, Trails(walk)), left)
        return found

    def _starts(self, quarries: list[Quarry]) -> dict[Quarry, strays.Objects]:
        """For each site, tensors that keep a few of its blocks, but not its newest."""
        walk = self._walk()
        everything = strays.all_tensors()
        wanted = {address for quarry in quarries for address in quarry.sizes}
        chosen = [
            tensor
            for tensor in everything
            if tensors.storage_address(tensor) in wanted
            or (self._autograd and tensors.graph_of(tensor) is not None)
        ]
        walk.run([Root({str(i): tensor for i, tensor in enumerate(chosen[:_WIDE_OBJECTS])})], 0)
        match(walk, count_graphs(walk, Trails(walk)), quarries)
        starts = {}
        for quarry in sorted(quarries, key=lambda quarry: -sum(quarry.sizes.values())):
            settled = list(quarry.sizes)[: max(1, len(quarry.sizes) - 2)]
            middle = len(settled) // 2
            sample = set(settled[max(0, middle - 2) : middle + 2])
            entries = [
                entry
                for held in (quarry.direct, quarry.saved)
                for entry, addresses in held.items()
                if addresses & sample
            ]
            if entries:
                starts[quarry] = {id(walk.objects[e]): walk.objects[e] for e in entries[:12]}
        return starts

    def _from_above(
        self, ancestors: strays.Objects, quarries: list[Quarry]
    ) -> dict[Quarry, list[Holder]]:
        modules = strays.climb(ancestors, self._variables())
        if modules is None:
            roots = strays.garbage_roots(ancestors)
        else:
            roots = [*self._roots.of_user(), *modules, *self._roots.of_libraries()]
            roots = [_only(root, ancestors) for root in roots]
        walk = self._walk()
        walk.run(roots, _WIDE_OBJECTS, ancestors)
        trails = Trails(walk)
        match(walk, count_graphs(walk, trails), quarries)
        found = {}
        for quarry in quarries:
            if modules is None:  # only the cycles of the sampled blocks are known, so they decide
                held = {a for each in (quarry.direct, quarry.saved) for e in each for a in each[e]}
                sample = replace(quarry, sizes={address: quarry.sizes[address] for address in held})
                holders = vote(walk, trails, sample, self._time_ns)
            else:
                holders = vote(walk, trails, quarry, self._time_ns)
            if holders:
                found[quarry] = holders
        return found

    def _variables(self) -> set[int]:
        roots = [*self._roots.of_user(), *self._roots.of_libraries()]
        return {id(value) for root in roots for value in root.variables.values()}

    def _walk(self) -> Walk:
        return Walk(self._roots.user_modules, autograd=self._autograd)

    def _holders(
        self, walk: Walk, trails: Trails, graphs: list[Kept], quarries: list[Quarry]
    ) -> dict[Quarry, list[Holder]]:
        if quarries:
            match(walk, graphs, quarries)
        votes = {quarry: vote(walk, trails, quarry, self._time_ns) for quarry in quarries}
        return {quarry: holders for quarry, holders in votes.items() if holders}

    def _guess(self, graphs: list[Kept], quarries: list[Quarry]) -> dict[Quarry, list[Holder]]:
        stack_of_node = self._core.stack_of_node
        votes = {q: by_origin(graphs, q, self._time_ns, stack_of_node) for q in quarries}
        return {quarry: holders for quarry, holders in votes.items() if holders}

    def _graph_note(self, kept: Kept) -> Graph:
        votes = kept.stacks(self._core.stack_of_node).most_common(1)
        path = kept.path
        stack = votes[0][0] if votes else 0
        return Graph(
            self._time_ns, path.text, path.owner, kept.nodes, stack, path.root.scope, path.bound
        )


def _only(root: Root, ancestors: strays.Objects) -> Root:
    variables = {name: value for name, value in root.variables.items() if id(value) in ancestors}
    return replace(root, variables=variables)
