"""Turns a model's replies into one design: spliced in, compiled, tuned, checked and repaired."""

from collections.abc import Callable
from dataclasses import replace

from max_evol.agents import prompt_context, replies
from max_evol.agents.dialogue import ToolResults, keeping, look_up, raise_if_declined
from max_evol.agents.fingerprints import code_fingerprint
from max_evol.agents.llm.messages import Reply
from max_evol.agents.records import Toolbox
from max_evol.agents.replies import UnusableError
from max_evol.compiler.schedule import TargetName
from max_evol.failure import FailureError
from max_evol.tools.report.wording import printable
from max_evol.tools.search import designs
from max_evol.tools.search.designs import Design, DesignArchive, DesignBench
from max_evol.tools.search.kernel_units import OutsideUnitError, PortText

_WORTH_CHECKING = 1.25  # times the parent's time


class DesignReader:
    """Reads the replies of one conversation. `structures` is shared: it is the novelty filter."""

    def __init__(
        self,
        tools: Toolbox,
        bench: DesignBench,
        target: TargetName,
        archive: DesignArchive,
        design: Design,
        structures: dict[str, int],
        seconds_left: Callable[[], float],
    ) -> None:
        self.design = design
        self.failed: Design | None = None  # its latest version, while that fails
        self._tools, self._bench, self._seconds_left = tools, bench, seconds_left
        self._target: TargetName = target
        self._parent = PortText(design.code)
        self._unit = self._parent.unit(design.kernel)
        self._latest = self._parent
        self._structures = structures
        self._tried = set[str]()
        structures.setdefault(_structure(archive.designs[0].code), 0)

    def __call__(self, reply: Reply, last: bool) -> Design | ToolResults:
        self.design = replace(self.design, author=reply.model)
        raise_if_declined(reply)
        answers = look_up(self._tools, self._target, reply.text)
        if answers and not (last or replies.has_code(reply.text)):
            return ToolResults(answers)
        with keeping(answers):
            code = self._new_module(reply.text)
        idea = self.design.idea or printable(replies.summary(reply.text)) or "a rewrite"
        repairs = self.failed.repairs + 1 if self.failed else 0
        remark = f"A model has since rewritten {self._unit.kernel}: {idea}."
        self.design = replace(
            self.design, code=PortText(code).with_remark(remark), idea=idea, repairs=repairs
        )
        try:
            return self._judged(self.design)
        except FailureError as error:
            if error.failure.kind == "unavailable":
                raise
            self.failed = replace(self.design, verdict="failed", failure=error.failure)
            if last:
                return self.failed
            self._latest = PortText(code)
            told = prompt_context.failure(error.failure, self.design.code)
            if note := self._tools.library.note_for(error.failure.message, self._target):
                told += f"\n\n{prompt_context.passages([note])}"
            advice = "Mend it. What you send next applies to this version."
            return ToolResults([*answers, ("CHECK", f"{told}\n\n{advice}")])

    def _new_module(self, reply: str) -> str:
        """Return the module that a reply makes. Raise UnusableError unless it is new."""
        try:
            code = replies.applied(reply, self._latest)
            code = self._parent.accepted(self._unit, code, self._latest)
        except OutsideUnitError as error:
            raise UnusableError(f"{error} Nothing was applied.") from None
        twin = self._structures.setdefault(_structure(code), self.design.number)
        if twin != self.design.number:
            name = f"design {twin}" if twin else "the first port"
            raise UnusableError(f"It is {name} again, but for names and values that are tuned.")
        if (exact := code_fingerprint(code)) in self._tried:
            raise UnusableError("It is a version that has already failed.")
        self._tried.add(exact)
        return code

    def _judged(self, design: Design) -> Design:
        """Tune a design, and check it if it is near its parent's time. Raise if it fails."""
        written = replace(design, rating=self._bench.rate(design))
        assert written.rating
        text = PortText(design.code)
        code, rating = designs.tuned(
            design.code,
            written.rating,
            text.used_text(text.unit(design.kernel)),
            lambda trial: self._bench.rate(replace(design, code=trial)),
            self._seconds_left(),
        )
        best = replace(design, code=code, rating=rating, untuned_ms=written.ms)
        if best.cost > _WORTH_CHECKING * design.parents[0].cost:
            return replace(best, verdict="slow")
        try:
            self._bench.verify(best)
        except FailureError as error:
            if code == design.code or error.failure.kind == "unavailable":
                raise
            self._bench.verify(best := written)  # a tuned value may have carried meaning
        return replace(best, verdict="passed")


def _structure(code: str) -> str:
    return code_fingerprint(designs.without_values(code))
