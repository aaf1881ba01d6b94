"""Runs surveys at the core's milestones, within a budget, and writes what they find."""

from __future__ import annotations

import threading
import time

from stepscope.log.notes import Holder, Survey
from stepscope.record.core import Core
from stepscope.record.survey.budget import Budget
from stepscope.record.survey.holders import Quarry
from stepscope.record.survey.quiet import Quiet
from stepscope.record.survey.roots import Roots, in_backward, in_comprehension
from stepscope.record.survey.search import Search
from stepscope.record.survey.suspects import GraphWatch, Site, Suspects

_BLOCKS = 512  # examined for each site
_MOST_SITES = 256
# A walk may visit more objects as the job gets older.
_OBJECTS, _OBJECTS_PER_SECOND, _MOST_OBJECTS = 4000, 500, 200_000
_LEAST_WIDE_BYTES = 4096


class Surveyor:
    def __init__(self, core: Core) -> None:
        self._core = core
        self._started = time.monotonic()
        self._busy = threading.Lock()
        self._quiet = Quiet()
        self._roots = Roots()
        self._suspects = Suspects()
        self._graphs = GraphWatch()
        self._glances = Budget(0.1, 0.001)
        self._heap_reads = Budget(0.02, 0.001)
        self._hunts = Budget(0.02, 0.002)
        self._counts = Budget(0.02, 0.002)
        self._climbs = Budget(0.3, 0.002)

    def on_milestone(self, stack: int, count: int) -> None:
        self._run(count, final=False)

    def final(self) -> None:
        self._run(0, final=True)

    def _run(self, count: int, *, final: bool) -> None:
        if not self._busy.acquire(blocking=False):
            return
        try:
            with self._quiet():
                self._survey(count, final)
        finally:
            self._busy.release()

    def _survey(self, count: int, final: bool) -> None:
        time_ns = self._core.now()
        growing = []
        if final or self._glances.allows():
            with self._glances.spend():
                growing = self._suspects.update(self._core.sites())
        if final:
            growing = self._suspects.unsettled()
            hunt, counting = bool(growing), self._graphs.growing
        else:
            debts = [site.urgency(self._suspects.churn) for site in growing]
            hunt = any(debt is not None and self._hunts.allows(debt) for debt in debts)
            debt = self._graphs.urgency(count)
            counting = debt is not None and self._counts.allows(debt)

        heap_bytes = -1
        if counting or self._heap_reads.allows():
            with self._heap_reads.spend():
                heap_bytes = self._core.heap_bytes()
        complete = False
        if hunt or counting:
            complete = self._search(time_ns, growing if hunt else [], final)
        self._core.note(Survey(time_ns, heap_bytes, complete).to_json())

    def _search(self, time_ns: int, sites: list[Site], final: bool) -> bool:
        autograd = not in_backward()
        search = Search(self._core, self._roots, time_ns, autograd=autograd)
        age = time.monotonic() - self._started
        limit = min(_OBJECTS + int(age * _OBJECTS_PER_SECOND), _MOST_OBJECTS)
        with (self._hunts if sites else self._counts).spend():
            sites = sorted(sites, key=lambda site: -site.size)[:_MOST_SITES]
            quarries = {self._quarry(site): site for site in sites}
            result = search.narrow(list(quarries), limit)
            for graph in result.graphs:
                self._core.note(graph.to_json())
        if autograd:
            self._graphs.counted(result.graphs)

        missed = [quarry for quarry in quarries if quarry not in result.holders and autograd]
        for quarry in missed:
            quarries[quarry].misses += 1
        due = [quarry for quarry in missed if self._deserves_wide(quarries[quarry], final)]
        if due and (final or self._climbs.allows()):
            with self._climbs.spend():
                result.holders |= search.wide(missed, limit)
            for quarry in missed:
                quarries[quarry].wide_at_misses = 6 * quarries[quarry].misses
        for quarry, site in quarries.items():
            site.size_searched = site.size
            if quarry in result.holders:
                self._answer(site, result.holders[quarry], final)
        # At exit the locals are gone, which says nothing about the graphs that they kept.
        return result.complete and not final

    def _quarry(self, site: Site) -> Quarry:
        blocks = self._core.live_blocks(site.device, site.stack, _BLOCKS)
        sizes = {address: size for address, size, _ in blocks}
        return Quarry(site.device, site.stack, sizes, site.replaced, site.lengths)

    def _deserves_wide(self, site: Site, final: bool) -> bool:
        if site.size < _LEAST_WIDE_BYTES and site.blocks < 16:
            return False
        if site.answer is not None and (final or site.blocks > _BLOCKS):
            return False
        if final:
            return site.rises >= 3
        # Blocks in flight have no owner in Python, nor has a list that a comprehension is filling.
        due = self._suspects.churn and site.misses >= site.wide_at_misses
        return due and not (site.misses < 16 and in_comprehension())

    def _answer(self, site: Site, holders: list[Holder], final: bool) -> None:
        best, earlier = holders[0], site.answer
        # At exit the locals are gone, so only a global can be outvoted.
        if (
            final
            and earlier is not None
            and best.owner != earlier.owner
            and (earlier.scope or best.blocks <= earlier.blocks)
        ):
            return
        for holder in holders:
            self._core.note(holder.to_json())
        site.answer = best
        # What only a wide search can find would be missed again at once.
        site.wide_at_misses = 4 if site.misses >= 2 else 2
        site.misses = 0
