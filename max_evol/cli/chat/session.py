"""One sitting of a conversation: it starts runs, and stands for the user when a run asks."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rich.text import Text

from max_evol import api
from max_evol.agents.models.redaction import redact
from max_evol.cli import summary
from max_evol.cli.chat import accounts, conversation, plans
from max_evol.cli.chat.accounts import Account
from max_evol.cli.chat.conversation import Conversation, Edit, Job, Turn, refusal
from max_evol.cli.chat.screen import Screen
from max_evol.cli.terminal import ProgressLines
from max_evol.graph.user import Review, Revision, Stuck
from max_evol.knowledge.library import Library
from max_evol.settings import Settings, load_settings
from max_evol.tools.failure import FailureError

_LONGEST_TURN = 6000
_HOW_TO_ANSWER = (
    "Enter approves. Or change it: /smaller, /larger, /set NAME=VALUE, /target T, /stop."
)


class Session:
    """`serve(session, prompt)` reads and obeys one line, so a waiting run can take commands too."""

    def __init__(
        self, folder: Path, saved: Conversation, screen: Screen, serve: Callable[..., None]
    ) -> None:
        self.folder = folder
        self.saved = saved
        self.screen = screen
        self.home = self.settings.home
        self.library = Library(self.home, self.note)
        self.question: Review | Stuck | None = None  # what the run in progress waits on
        self.leaving = False
        self._serve = serve
        self._answers: list[Any] = []
        self._approve = False  # the user has said what they want, so the edited plan goes ahead
        self._status = screen.passing.status("")

    @property
    def settings(self) -> Settings:
        return load_settings(model=self.saved.model)

    @property
    def job(self) -> Job:
        if self.saved.job is None:
            raise refusal("name a kernel first, as in /port softmax.py, or paste one")
        return self.saved.job

    def account(self, back: int = 0) -> Account:
        if len(self.saved.runs) <= back:
            raise refusal("this conversation has no run yet")
        return Account(self.home, self.saved.runs[-1 - back])

    def note(self, text: str) -> None:
        self.screen.passing.print(Text(text, "dim"), soft_wrap=True)

    def record(self, speaker: Any = None, text: str = "") -> None:
        """Saves what was shown since the last call, then the turn itself."""
        for who, said in (("tool", self.screen.said()[:_LONGEST_TURN]), (speaker, text)):
            if said:
                self.saved.turns.append(Turn(speaker=who, text=redact(said, self.settings)))
        conversation.save(self.folder, self.saved)

    def start(
        self, command: str, job: Job, *candidate: str, edit: Edit | None = None, force: bool = False
    ) -> None:
        self._require_idle()
        flags = job.model_dump(exclude={"source"}) | {"model": self.saved.model, "force": force}

        def begun() -> None:  # not before, so that a mistyped name costs nothing
            self.saved.job, self.saved.edit = job, edit

        self._run(getattr(api, command), begun, job.source, *candidate, **flags)

    def resume(self, run_id: str | None, *, force: bool) -> None:
        self._require_idle()
        run_id = run_id or self.account().folder.id
        self._run(api.resume, lambda: None, run_id, force=force, model=self.saved.model)

    def change(self, edit: Edit, effort: str | None = "none", budget: str | None = None) -> None:
        """Answers the plan under review, or else ports the same kernel again with the change."""
        if isinstance(self.question, Review):
            self.answer(plans.revision(edit, self.question))
            return
        self._require_idle()
        job, last = self.job, self.account()
        if edit.target:
            changes = {"target": edit.target, "out": self._beside(f"-{edit.target}")}
            self.start("port", job.model_copy(update=changes))
            return
        edit = edit.model_copy(update={"base": last.last.values if last.versions else {}})
        # A search would move away from the very values that were asked for.
        once = {"target": last.target, "effort": effort, "budget": budget, "out": self._beside("")}
        try:
            self.start("port", job.model_copy(update=once), edit=edit)
        finally:
            self.saved.job = job

    def answer(self, value: object) -> None:
        self._answers.append(value)

    def review(self, review: Review) -> Revision | None:
        if edit := self.saved.edit:
            self.saved.edit = None
            try:
                revision = plans.revision(edit, review)
                self._approve = True
                return revision
            except FailureError as error:
                self.screen.show(summary.error(error.failure))
        approve, self._approve = self._approve and not review.problem, False
        if review.problem:
            self.screen.say(f"That was not changed: {review.problem}", "yellow")
        self._status.stop()
        self.screen.say("\n".join(plans.lines(review)))
        if approve:
            self._status.start()
            return None
        self.note(_HOW_TO_ANSWER)
        return self._wait(review, "plan> ")

    def advise(self, stuck: Stuck) -> str | None:
        self._status.stop()
        last = stuck.attempts[-1].module
        self.screen.say(f"The repairs are getting nowhere: {stuck.detail}", "yellow")
        self.screen.say("\n".join(accounts.explained(stuck.failure, last.target)))
        self.note("Type advice for the debugger. /why and /show tell more, and /stop gives up.")
        return self._wait(stuck, "stuck> ")

    def _wait(self, question: Review | Stuck, prompt: str) -> Any:
        self.question = question
        try:
            while not self._answers:
                self._serve(self, prompt)
                if self.leaving:
                    raise KeyboardInterrupt  # which leaves the run at this question
        finally:
            self.question = None
        self._status.start()
        return self._answers.pop()

    def _run(
        self, function: Callable[..., Any], begun: Callable[[], None], *named: str, **flags: Any
    ) -> None:
        lines, seen = ProgressLines(self.screen.passing, self._status), set()

        def progress(event: api.Event) -> None:
            if event.run_id and event.run_id not in seen:
                seen.add(event.run_id)
                self.saved.runs = [*(r for r in self.saved.runs if r not in seen), event.run_id]
                begun()
                self.record()
            if event.step not in ("review", "ask"):
                lines(event)

        self._approve = False
        self._status.update("starting")
        try:
            with self._status:
                result = function(*named, **flags, progress=progress, user=self)
        except api.RunError as error:
            result = error.result
        except KeyboardInterrupt:
            self.screen.say("Paused. /resume carries on from here." if seen else "Stopped.")
            return
        for line in summary.lines(result):
            self.screen.show(line)
        if result.status not in ("verified", "checked", "error"):
            self.note("/why explains the failure.")

    def _require_idle(self) -> None:
        if self.question:
            raise refusal("a run is waiting for your answer. /stop ends the wait")

    def _beside(self, suffix: str) -> str | None:
        """A folder that is new, so that a trial never replaces a port that may be better."""
        results = (Account(self.home, run).result for run in reversed(self.saved.runs))
        named = (each.name for each in results if each and each.source == self.job.source)
        if not (name := next(filter(None, named), None)):
            return self.job.out
        stem = (Path(self.job.out).parent if self.job.out else Path("ports")) / f"{name}{suffix}"
        numbered = (Path(f"{stem}-{number}") for number in itertools.count(2))
        return str(next(p for p in itertools.chain([stem], numbered) if not p.exists()))
