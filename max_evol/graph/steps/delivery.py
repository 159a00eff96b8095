"""Step 12: the module, its tests, the report and result.json."""

import contextlib
import json
import shutil
from pathlib import Path
from typing import Any

from max_evol.failure import FailureError
from max_evol.graph import modules, report_data, speed_note, verdict
from max_evol.graph.context import RunContext
from max_evol.graph.contracts import StepOutput
from max_evol.graph.properties import FinalChecks
from max_evol.graph.state import State
from max_evol.graph.steps import editing
from max_evol.tools.report import files, page
from max_evol.tools.report.result import Result
from max_evol.tools.report.run_history import RunHistory
from max_evol.tools.verify.outputs import claimed_by
from max_evol.tools.verify.testfile import write_tests


def deliver(given: State, context: RunContext) -> StepOutput:
    """Reach the verdict, write the run's files, and mark the run finished."""
    result, module = verdict.conclude(given, context)
    last = FinalChecks(given, context)
    if result.exit_code == 0:
        if not (context.request.narrow or context.interrupted):
            last.run()
        given = last.state
        if given.command != "verify" and not given.editing:
            with contextlib.suppress(FailureError):  # a changed file is reported below
                given = speed_note.noted(given, context)
        result, module = verdict.conclude(given, context)
        result = last.added_to(result)
    code = None
    if module:
        try:
            code = modules.read(module, "deliver")
        except FailureError as error:
            void: dict[str, Any] = {"status": "failed", "failure": error.failure, "timing": None}
            result, module = result.model_copy(update=void | {"checks": ()}), None
    if given.command != "port" and given.module and result.failure and not given.editing:
        modules.record(context, given.module, verdict="failed", failure=result.failure)
    history = report_data.gather(given, module, context)
    if code is not None and given.command != "verify":
        result = _deliver_port(result, code, history, context, last.tested)
    elif result.status != "error":
        result = _report(result, code, history, context)
    if given.editing:
        result = editing.conclude(result, given, context)
    best = modules.row(context, module).key if module else None
    context.update_run(result.status, best=best)
    context.folder.save_result(result)  # last, because it is what makes the run finished
    return StepOutput(summary=str(result.report.parent) if result.report else "nothing to write")


def _deliver_port(
    result: Result, code: bytes, history: RunHistory, context: RunContext, tested: dict[str, str]
) -> Result:
    """Write the module, its tests and the run's records to the output folder."""
    out, name = context.out, context.module_name
    staging = context.folder.work / "tests"
    shutil.rmtree(staging, ignore_errors=True)
    staging.mkdir(parents=True)
    written = write_tests(claimed_by(context.capture, code), staging, name, tested)
    tests = {path.name: path.read_bytes() for path in written}
    paths = {"module": f"{name}.py", "tests": f"test_{name}.py", "report": "report.html"}
    result = result.model_copy(update={key: out / file for key, file in paths.items()})
    result = result.model_copy(update={"notes": (*result.notes, *_replacement_note(result, out))})
    contents = {paths["module"]: code, **tests, **_records(result, code, history)}
    files.deliver(out, contents, force=context.request.force)
    return result


def _replacement_note(result: Result, out: Path) -> list[str]:
    """Warn if this port replaces one for another target, which may have taken long to tune."""
    try:
        earlier = json.loads((out / "result.json").read_bytes())
        target, run, module = earlier["target"], earlier["run_id"], earlier["module"]
    except (OSError, ValueError, LookupError, TypeError):
        return []
    if not module or target == result.target:
        return []
    return [f"This replaces the `{target}` port of run {run}. Give each target its own --out."]


def _report(result: Result, code: bytes | None, history: RunHistory, context: RunContext) -> Result:
    """Write the records of a run that has no port to deliver.

    An earlier port in the output folder, and its records, are left as they are.
    """
    has_folder = result.command != "verify" and result.name is not None
    public = has_folder and not any(context.out.glob("*_pallas.py"))
    folder = context.out if public else context.folder.path
    result = result.model_copy(update={"report": folder / "report.html"})
    if public:
        files.deliver(folder, _records(result, code, history), force=context.request.force)
    else:
        files.write(folder / "report.html", _records(result, code, history)["report.html"])
    return result


def _records(result: Result, code: bytes | None, history: RunHistory) -> dict[str, bytes]:
    text = None if code is None else code.decode("utf-8-sig", "replace")
    html = page.render(result, text, history)
    return {"report.html": html.encode(), "result.json": result.to_json().encode()}
