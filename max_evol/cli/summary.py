"""The closing summary of a run."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from rich.text import Text

from max_evol.failure import Failure
from max_evol.graph.edit_records import EditResult
from max_evol.tools.report import tpu, wording
from max_evol.tools.report.result import Result
from max_evol.tools.report.wording import printable

STYLES = {"verified": "green", "checked": "green", "unchecked": "yellow", "running": "yellow"}

APPROVAL = "Run this, and check the edit against it? [y/N] "

_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_LABEL = 9
_MOST_LINES = 12


def lines(result: Result) -> Iterator[Text]:
    """Yield the verdict and its details, or the error of a run that has no verdict."""
    if result.status == "error" and result.failure:
        yield error(result.failure)
        return
    yield Text()
    verdict = wording.verdict(result)
    if isinstance(result, EditResult):
        yield from diff(result.diff.splitlines())
        verdict = f"edited, and {verdict}" if result.applied else "the port was left as it was"
    status = (result.status, f"bold {STYLES.get(result.status, 'red')}")
    yield Text.assemble(status, printable(f": {verdict}."))
    for label, text in _rows(result):
        body = printable(text).replace("\n", "\n" + " " * (_LABEL + 2))
        yield Text.assemble((f"  {label:{_LABEL}}", "dim"), body)


def error(failure: Failure) -> Text:
    return Text.assemble(("error: ", "bold red"), printable(_describe(failure)))


def diff(changes: Iterable[str]) -> Iterator[Text]:
    """Colour the lines of a unified diff."""
    return (Text(printable(line), _DIFF_STYLES.get(line[:1], "")) for line in changes)


def proposal(code: str) -> Text:
    """Show the reference that a model proposes for an edit."""
    heading = "This edit changes what the port computes. The model proposes this reference:\n\n"
    return Text.assemble((heading, "yellow"), printable(code))


def _edit_rows(result: EditResult) -> Iterator[tuple[str, str]]:
    if result.summary:
        yield "edit", f"in the model's words: {result.summary}"
    if result.reference:
        yield "against", _relative(result.reference)
    if result.before_ms and result.timing:
        now = result.timing.port.median_ms
        change = f"{now / result.before_ms - 1:+.1%}"
        yield "time", f"{result.before_ms:.4g} ms before, {now:.4g} ms after ({change})"


def _rows(result: Result) -> Iterator[tuple[str, str]]:
    if isinstance(result, EditResult):
        yield from _edit_rows(result)
    if result.failure:
        yield "why", _describe(result.failure)
    if result.checks:
        yield "checks", wording.agreement(result)
    for note in result.verifier_notes:
        yield "", note
    for kernel in result.kernels:
        yield "kernel", wording.resources(kernel)
    if result.timing:
        yield "speed", wording.speed(result.timing)
    elif result.not_timed:
        yield "speed", result.not_timed
    for size in result.benchmarks:
        yield "size", wording.benchmark_size(size)
    if result.tpu:
        yield from tpu.rows(result.tpu)
    if result.search:
        yield "search", wording.search(result.search)
    if result.designs:
        yield "rewrites", wording.rewrites(result.designs)
        yield from (("", wording.design(each)) for each in result.designs)
    if result.repairs and not result.failure:
        first = result.repairs[0].failure
        why = first.message.partition("\n")[0]
        failed = wording.count(len(result.repairs), "earlier module")
        yield "repairs", f"{failed} failed, the first at {first.step}: {why}"
    for loop in result.doom_loops:
        yield "guard", f"{loop.detail.partition('\n')[0]}; sent to {loop.action}"
    for used in result.usage:
        yield "model", wording.usage(used)
    for note in result.notes:
        yield "note", note
    for label in ("module", "tests", "report"):
        if path := getattr(result, label):
            yield label, _relative(path)
    if result.run_id:
        yield "run", f"{result.run_id} (seed {result.seed})"


def _describe(failure: Failure) -> str:
    place = ":".join(str(part) for part in (_relative(failure.file), failure.line) if part)
    message = failure.message.strip().splitlines()
    if len(message) > _MOST_LINES:
        message[_MOST_LINES:] = ["... (--json has the rest)"]
    return (f"{place}: " if place else "") + "\n".join(message)


def _relative(path: Path | str | None) -> str:
    if path and Path(path).is_relative_to(Path.cwd()):
        return str(Path(path).relative_to(Path.cwd()))
    return str(path or "")
