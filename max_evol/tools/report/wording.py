"""The sentences that the terminal and the HTML report share."""

import re
from collections.abc import Mapping, Sequence

from max_evol.tools.bench.alternation import tied
from max_evol.tools.bench.records import Measurement, Timing
from max_evol.tools.report import launch_times, tpu
from max_evol.tools.report.result import BenchmarkSize, DesignReport, Result, SearchSummary, Usage
from max_evol.tools.verify.records import KernelResources

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_STOPS = {
    "budget": "the budget was spent",
    "roofline": "the port was near the roofline",
    "exhausted": "nothing new was left to try",
    "stalled": "it had stopped finding gains",
    "failed": "it could not go on",
    "interrupted": "it was interrupted",
}


def printable(text: object) -> str:
    """Spells out what would move a cursor, reorder text, or fail to encode."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def verdict(result: Result) -> str:
    slow = result.tpu and tpu.slowness(result.tpu)
    outcome = _outcome(result)
    if shortfalls := _shortfalls(result) if result.exit_code == 0 else "":
        return f"slower than the source, at {shortfalls}. {outcome[0].upper()}{outcome[1:]}"
    return f"{outcome}. It is slow: {slow}" if slow else outcome


def _shortfalls(result: Result) -> str:
    timing, found = result.timing, []
    if timing and _is_slower(timing):
        found.append(f"{timing.speedup:.2f} times its speed forward")
    for size in result.benchmarks[1:]:
        if size.timing and _is_slower(size.timing):
            found.append(f"{size.timing.speedup:.2f} times its speed for {size.name}")
    if (step := launch_times.total(result.launches, training=True)) and launch_times.is_slower(
        step
    ):
        found.append(f"{step.source_ms / step.port_ms:.2f} times its speed in a training step")
    return " and ".join(found)


def _is_slower(measurement: Measurement) -> bool:
    return measurement.speedup < 1 and not tied(measurement.port, measurement.source)


def _outcome(result: Result) -> str:
    subject = "the candidate" if result.command == "verify" else "the port"
    against = "the approved reference" if getattr(result, "reference", None) else "the source"
    step = result.failure.step if result.failure else ""
    unbuilt = ", nor become machine code, which takes the `cuda` extra"
    return {
        "verified": f"{subject} matches {against} on {result.device}",
        "checked": (
            f"{subject} matches {against} in the interpreter, and {built(result)}."
            f" It has not run on an accelerator{unbuilt if result.only_lowered else ''}"
        ),
        "unchecked": f"{subject} could not be checked here, so it may be wrong",
        "failed": f"{subject} did not get past the {step} step",
        "unsupported": f"this is beyond what max_evol can {result.command}",
        "error": "the run did not finish",
    }[result.status]


def benchmark_size(size: BenchmarkSize) -> str:
    """Say how one of several benchmark sizes fared."""
    shapes = ", ".join(f"[{','.join(map(str, shape))}]" for shape in size.shapes)
    if size.problem:
        return f"{size.name} ({shapes}) has no port of its own: {size.problem}"
    if not size.run_id:
        return f"{size.name} ({shapes}) was neither tuned for nor checked"
    return f"{size.name} ({shapes}): {speed(size.timing) if size.timing else 'passed, untimed'}"


def built(result: Result) -> str:
    """Say how far the compile step took a port, as in "compiles for gpu on a100"."""
    card = f" on {result.card}" if result.card else ""
    return f"{'lowers' if result.only_lowered else 'compiles'} for {result.target}{card}"


def resources(kernel: KernelResources) -> str:
    spills = (
        f"{count(kernel.spilled_bytes, 'byte')} spilled" if kernel.spilled_bytes else "no spills"
    )
    text = f"{kernel.name}: {count(kernel.registers, 'register')}, {spills}"
    if kernel.shared_bytes is None:
        return text
    return f"{text}, {count(kernel.shared_bytes, 'byte')} of shared memory"


def speed(measurement: Measurement) -> str:
    text = (
        f"{_time(measurement.port)} against Triton's {_time(measurement.source)}:"
        f" {measurement.speedup:.2f} times its speed, by device time on {measurement.device}"
    )
    if _is_slower(measurement):
        text = f"Slower than the source: {text}"
    if position := measurement.roofline:
        about = "" if position.exact else "an estimated "
        text += f"; {about}{position.share:.0%} of the {position.bound} roofline"
    return text


def search(summary: SearchSummary) -> str:
    text = f"{count(sum(summary.tried.values()), 'candidate')} in {summary.seconds:.0f} s"
    text += f", until {_STOPS.get(summary.stopped, summary.stopped)}"
    if summary.tie:
        return f"{text}; none beat the first port by more than the noise"
    return f"{text}; the first port took {summary.first_ms:.4g} ms" if summary.first_ms else text


def launch_search(tried: Mapping[str, int], seconds: float, stopped: str) -> str:
    verdicts = ", ".join(f"{number} {verdict}" for verdict, number in sorted(tried.items()))
    return f"{verdicts or 'no candidate'} in {seconds:.0f} s, until {_STOPS.get(stopped, stopped)}"


def rewrites(designs: Sequence[DesignReport]) -> str:
    tried = count(len(designs), "design")
    for best in (each for each in designs if each.verdict == "delivered"):
        basis = "an estimate of " * best.estimated
        times = f"{basis}{best.ms:.4g} ms, from the tuned port's {best.start_ms:.4g}"
        if best.training_ms and best.start_training_ms:
            times += (
                f"; a training step {best.training_ms:.4g} ms, from {best.start_training_ms:.4g}"
            )
        return f"{tried}; number {best.number} is delivered: {times}"
    return f"{tried}; none clearly beat the tuned port"


def design(each: DesignReport) -> str:
    fate = each.why.partition("\n")[0] or f"{'an estimate of ' * each.estimated}{each.ms:.4g} ms"
    fate += f", a training step {each.training_ms:.4g} ms" if each.training_ms else ""
    fate += ", so it was not checked" * (each.verdict == "slow")
    fate += f", after {count(each.repairs, 'repair')}" * bool(each.repairs)
    origin = " and ".join(f"design {n}" if n else "the tuned port" for n in each.parents)
    idea = f"{each.idea}: " if each.idea else ""
    return f"{each.number}. {each.kernel}, from {origin}: {idea}{fate} ({each.verdict})"


def agreement(result: Result) -> str:
    cases = len({check.case for check in result.checks})
    breadth = f"{count(cases, 'input')} at {count(len(result.sizes), 'size')}"
    if all(check.error == 0 for check in result.checks):
        return f"{breadth}; no difference from the source"
    used = max(check.used for check in result.checks)
    return f"{breadth}; the largest error was {used:.0%} of its tolerance"


def usage(used: Usage) -> str:
    about = "about " if used.estimated else ""
    cost = "" if used.cost is None else f", costing {used.cost:.4f}"
    return (
        f"{used.agent}, {used.model}: {count(used.requests, 'request')},"
        f" {about}{used.input_tokens:,} tokens in and {used.output_tokens:,} out{cost}"
    )


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _time(timing: Timing) -> str:
    return f"{timing.median_ms:.4g} ms \u00b1{timing.spread:.1%}"
