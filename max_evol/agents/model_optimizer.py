"""The optimizer with models: generations of rewrites, each of one kernel, asked for in parallel."""

import itertools
import math
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace

from max_evol.agents import design_context
from max_evol.agents.design_reader import DesignReader
from max_evol.agents.dialogue import Dialogue
from max_evol.agents.llm.messages import Reply
from max_evol.agents.llm.router import ModelRouter
from max_evol.agents.records import Briefing, Toolbox
from max_evol.failure import FailureError
from max_evol.tools.search.designs import Design, DesignArchive, DesignBench
from max_evol.tools.search.kernel_units import KernelUnit, PortText

PATIENCE = 5  # designs in a row that may bring no gain
_EXPLORE = 0.1


@dataclass(frozen=True)
class RewriteOptions:
    """The limits and the seed of a search over designs."""

    seconds: float
    at_once: int
    seed: int
    is_deadline: bool  # otherwise a generation that has begun in time is finished


class ModelOptimizer:
    """Evolves a port's code. Only requests run on threads: one thread judges all the replies."""

    def __init__(
        self,
        router: ModelRouter,
        tools: Toolbox,
        bench: DesignBench,
        briefing: Briefing,
        archive: DesignArchive,
        options: RewriteOptions,
    ) -> None:
        self.notes: list[str] = []
        self.stalled: str | None = None
        self._router, self._tools, self._bench = router, tools, bench
        self._briefing, self._archive, self._options = briefing, archive, options
        self._rng = random.Random(options.seed)
        self._deadline = time.monotonic() + options.seconds
        self._numbers = itertools.count(1)
        self._structures: dict[str, int] = {}
        self._spent = False

    def evolve(self, judged: Callable[[Design], object]) -> None:
        """Add designs to the archive until the time, the budget or the ideas run out.

        It closes the router, which ends and counts the requests that are still awaited.
        """
        with ThreadPoolExecutor(self._options.at_once, thread_name_prefix="rewrite") as pool:
            try:
                while self._left() > 0 and not (self._spent or self.stalled):
                    self._generation(pool, judged)
                    if time.monotonic() > self._deadline:
                        break
            finally:
                self._router.close()

    def _generation(self, pool: ThreadPoolExecutor, judged: Callable[[Design], object]) -> None:
        archive, began = self._archive, len(self._archive.designs)
        dialogues = [self._dialogue(slot) for slot in range(self._options.at_once)]
        awaited = {pool.submit(each.ask): (each, reader) for each, reader in dialogues}
        while awaited and self._left() > 0:
            done, _ = wait(awaited, min(self._left(), threading.TIMEOUT_MAX), FIRST_COMPLETED)
            for future in [future for future in awaited if future in done][:1]:
                dialogue, reader = awaited.pop(future)
                if design := self._advance(dialogue, reader, future):
                    archive.designs.append(design)
                    self._keep_lesson(design)
                    judged(design)
                elif not dialogue.ended:
                    awaited[pool.submit(dialogue.ask)] = dialogue, reader
        archive.designs += [reader.failed for _, reader in awaited.values() if reader.failed]
        if awaited:
            self.notes.append(f"The time ran out with {len(awaited)} of the rewrites unfinished.")
        # In the order of asking, so that what follows does not depend on who answered first.
        archive.designs.sort(key=lambda each: each.number)
        new = archive.designs[began:]
        barren = sum(each.number > archive.leader.number for each in archive.designs)
        if barren >= PATIENCE:
            self.stalled = f"{barren} rewrites in a row brought no gain"
        elif new and all(each.verdict == "unusable" for each in new):
            self.stalled = "a whole generation of rewrites brought no new module"

    def _advance(
        self, dialogue: Dialogue[Design], reader: DesignReader, answer: Future[Reply]
    ) -> Design | None:
        """Judge a reply, and return the design if its conversation is over."""
        try:
            return dialogue.take(answer.result())
        except FailureError as error:
            if error.failure.kind not in ("model", "budget"):
                raise
            dialogue.ended = True
            if error.failure.kind == "budget":
                if not self._spent:
                    self.notes.append(f"No more rewrites were asked for: {error.failure.message}.")
                self._spent = True
                if not reader.design.author:  # it never had a reply
                    return None
            return reader.failed or replace(reader.design, failure=error.failure)

    def _dialogue(self, slot: int) -> tuple[Dialogue[Design], DesignReader]:
        """Open a conversation. The first rewrites the leader, and the last crosses if it can."""
        archive, number = self._archive, next(self._numbers)
        crossing = number % max(self._options.at_once, 2) == 0
        mate = archive.mate(archive.leader) if crossing else None
        parent = archive.leader if mate or not slot else archive.parent(self._rng)
        profile, text = self._bench.profile(parent), PortText(parent.code)
        unit = text.unit(mate.kernel) if mate else self._unit(text, profile.kernel_ms, slot)
        parents = (parent, mate) if mate else (parent,)
        design = Design(number, parent.code, "unusable", kernel=unit.kernel, parents=parents)
        target = self._briefing.target
        assert target
        opening = design_context.opening(self._briefing, self._tools, archive, design, profile)
        reader = DesignReader(
            self._tools, self._bench, target, archive, design, self._structures, self._left
        )
        lead = self._lead(number)
        return Dialogue(self._router, "optimizer", opening, reader, lead=lead, track=number), reader

    def _unit(self, text: PortText, kernel_ms: dict[str, float], slot: int) -> KernelUnit:
        """Choose a kernel by its share of the time, or each in turn if that is not known."""
        shares = dict.fromkeys(text.all_units, 0.0)
        for name, ms in kernel_ms.items():
            if named := [unit for unit in shares if unit.kernel in name]:
                shares[max(named, key=lambda unit: len(unit.kernel))] += ms
        if not any(shares.values()):
            return text.units[(len(self._archive.designs) - 1 + slot) % len(text.units)]
        if not slot:
            return max(shares, key=lambda unit: shares[unit])
        return self._rng.choices(list(shares), list(shares.values()))[0]

    def _lead(self, number: int) -> int:
        """Choose a model: each once, and then by Thompson sampling on their designs' gains."""
        labels = [self._router.label(name) for name in self._router.models("optimizer")]
        if number <= len(labels) or self._rng.random() < _EXPLORE:
            return (number - 1) % len(labels)

        def drawn(label: str) -> float:
            own = [each for each in self._archive.designs if each.author == label]
            gains = sum(map(design_context.gained, own))
            return self._rng.betavariate(1 + gains, 1 + len(own) - gains)

        return labels.index(max(labels, key=drawn))

    def _keep_lesson(self, design: Design) -> None:
        if design.verdict != "unusable" and self._briefing.target:
            title, text = design_context.lesson(design, self._briefing, self._tools.source)
            self._tools.library.keep_lesson(title, text, self._briefing.target)

    def _left(self) -> float:
        """Return the seconds that the present generation may still take."""
        return self._deadline - time.monotonic() if self._options.is_deadline else math.inf
