"""The ways that a launcher's Python goes, such as to another kernel for rows past 4,096."""

import contextlib
import linecache
import sys
from types import CodeType

from max_evol.capture import compared_constants
from max_evol.capture.call import CallInputs, call
from max_evol.capture.input_validity import SEARCH_WORK
from max_evol.capture.launch import Launches
from max_evol.capture.reference import ReferenceRun
from max_evol.failure import FailureError

type Jump = tuple[CodeType, int, int]  # with the offsets that it goes from and to

_TOOL = 4  # one of the two that Python gives no role
_LEAST, _MOST = 128, 1 << 17


def thresholds(run: ReferenceRun) -> list[int]:
    """Return the integers of the order of a size that the source compares with, largest first."""
    constants = (c for group in compared_constants.by_name(run).values() for c in group)
    return sorted({c for c in constants if type(c) is int and _LEAST <= c <= _MOST}, reverse=True)


def names(jump: Jump, limits: list[int]) -> bool:
    """Say whether a jump's condition is on a line that has one of these numbers."""
    code, origin, _ = jump
    line = next(line for start, end, line in code.co_lines() if start <= origin < end)
    text = linecache.getline(code.co_filename, line or 0).replace("_", "")
    return any(str(limit) in text for limit in limits)


def taken(run: ReferenceRun, inputs: CallInputs) -> set[Jump]:
    """Return each jump that a condition in the source's files decides on these inputs.

    No kernel is built or run, since one may unroll by the size that is tried.
    """
    jumps, monitoring, files = set(), sys.monitoring, compared_constants.files_of(run)

    def note(code: CodeType, origin: int, destination: int) -> None:
        if code.co_filename in files:
            jumps.add((code, origin, destination))

    monitoring.use_tool_id(_TOOL, "max_evol")
    try:
        monitoring.register_callback(_TOOL, monitoring.events.BRANCH, note)
        monitoring.set_events(_TOOL, monitoring.events.BRANCH)
        with contextlib.suppress(FailureError):
            call(run.loaded, inputs, Launches(budget=SEARCH_WORK, skipped=True))
    finally:
        monitoring.set_events(_TOOL, 0)
        monitoring.free_tool_id(_TOOL)
    return jumps
