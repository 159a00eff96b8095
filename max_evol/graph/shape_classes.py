"""Several benchmark sizes: a run for each, and then one module that picks a port by shape."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from max_evol.compiler.emit.shape_classes import ShapeClass, are_alike, join_shape_classes
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.targets import targets
from max_evol.tools.report import files
from max_evol.tools.report.result import BenchmarkSize, Result

# Runs a command at the benchmark size with this index: `port` into a folder, or `verify` of a file.
type SizeRun = Callable[[int, Path], Result]


def port_other_sizes(first: Result, home: Path, port: SizeRun, verify: SizeRun) -> Result:
    """Replace the first size's delivered port with one for all sizes, if that passes every check.

    Otherwise the first stays, and the result says why.
    """
    assert first.module and first.target
    was_interrupted = first.search and first.search.stopped == "interrupted"
    if was_interrupted or targets()[first.target].platform == "tpu":
        return first
    folder, sizes = home / "joined" / secrets.token_hex(6), list(first.benchmarks)
    parts = {0: first}
    for at in range(1, len(sizes)):
        part = port(at, folder / str(at))
        sizes[at] = _judged(sizes[at], part)
        parts |= {} if part.exit_code else {at: part}
    classes = {
        at: ShapeClass(sizes[at].name, sizes[at].shapes, Path(str(each.module)).read_text("utf-8"))
        for at, each in parts.items()
    }
    result, contents = first, {}
    if not are_alike([*classes.values()]):
        module, copy = folder / first.module.name, folder / "copy" / first.module.name
        try:
            checks = {at: _check(_nearest_to_all(classes, at), at, copy, verify) for at in parts}
            checks[0] = _check(classes.values(), 0, module, verify)
        except RefusedError as error:
            for at in [*parts][1:]:
                why = f"its port, {parts[at].module}, could not join the first: {error}"
                sizes[at] = sizes[at].model_copy(update={"problem": why, "timing": None})
        else:
            sizes = [_judged(s, checks[at]) if at in checks else s for at, s in enumerate(sizes)]
            result, contents = _for_all(parts, sizes, checks[0]), _reports(parts)
            contents[module.name] = module.read_bytes()
    result = result.model_copy(update={"benchmarks": tuple(sizes)})
    files.deliver(first.module.parent, contents | {"result.json": result.to_json().encode()})
    return result


def verify_other_sizes(first: Result, module: Path, verify: SizeRun) -> Result:
    """Check a module at each further size. The result is the first that fails, or has them all."""
    sizes = list(first.benchmarks)
    for at in range(1, len(sizes)):
        if (result := verify(at, module)).exit_code:
            return result
        sizes[at] = _judged(sizes[at], result)
    return first.model_copy(update={"benchmarks": tuple(sizes)})


def _check(classes: Iterable[ShapeClass], at: int, module: Path, verify: SizeRun) -> Result:
    """Join the ports in this file, and check it. Raise RefusedError unless it passes."""
    files.write(module, join_shape_classes([*classes]).encode())
    result = verify(at, module)
    if result.failure:
        raise RefusedError(result.failure.message.partition("\n")[0])
    return result


def _nearest_to_all(classes: dict[int, ShapeClass], at: int) -> list[ShapeClass]:
    """Return the classes, such that every call goes to this one.

    The small cases are all near one size, and would not reach the other ports.
    """
    return [replace(each, shapes=()) if n == at else each for n, each in classes.items()]


def _judged(size: BenchmarkSize, result: Result) -> BenchmarkSize:
    problem = result.failure.message.partition("\n")[0] if result.failure else ""
    changes = {"run_id": size.run_id or result.run_id, "timing": result.timing, "problem": problem}
    return size.model_copy(update=changes)


def _for_all(parts: dict[int, Result], sizes: Sequence[BenchmarkSize], check: Result) -> Result:
    """Return the first size's result, with what the check of the delivered bytes has shown."""
    first, *others = parts.values()
    own = {"status", "sha256", "sizes", "checks", "coverage", "verifier_notes", "timing"}
    changes = {name: getattr(check, name) for name in own}
    notes = (
        f"For {sizes[at].name}: {note}"
        for at, each in parts.items()
        for note in each.notes
        if note not in first.notes
    )
    changes["notes"] = (*first.notes, *notes)
    changes["usage"] = (*first.usage, *(used for each in others for used in each.usage))
    return first.model_copy(update=changes)


def _reports(parts: dict[int, Result]) -> dict[str, bytes]:
    others = ((at, Path(str(each.report))) for at, each in parts.items() if at)
    return {f"report.{at + 1}.html": path.read_bytes() for at, path in others}
