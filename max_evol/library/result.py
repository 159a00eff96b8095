"""The outcome of porting a library, as its result.json holds it and the Python API returns it."""

import json
from pathlib import Path

from pydantic import BaseModel

from max_evol.capture.recordings import DROPPED_CALL
from max_evol.tools.report.result import Result
from max_evol.tools.verify.outputs import NO_GRADIENTS

FORMAT_VERSION = 1


class LauncherResult(BaseModel):
    """One launcher of a library, and the run that ported it."""

    name: str  # its module under the folder, and its name there
    function: str  # as in `file.py:function`
    exports: tuple[tuple[str, str], ...]  # the files under the folder that have it, and its names
    fingerprint: str  # of its code, its calls and the settings
    files: dict[str, str]  # the hash of each file that it depends on
    result: Result
    kernels: dict[str, dict[str, bool | int | str]] = {}  # by `FILE:NAME`, the constants of each
    notes: tuple[str, ...] = ()
    reused: bool = False  # nothing had changed, so the result is an earlier run's
    edited: bool = False  # the package holds the user's version, which the result does not cover

    @property
    def passed(self) -> bool:
        return self.result.exit_code == 0

    @property
    def remark(self) -> str:
        """Say why there is no port, or else what is special about it."""
        if not self.passed:
            return str(self.result.failure or "").partition("\n")[0]
        edit = "your edit is kept, and is not checked" * self.edited
        result = self.result
        is_lost = NO_GRADIENTS in result.verifier_notes or "gradient_example" in result.dropped
        why = result.dropped.get("gradient_example", "").partition("\n")[0]
        lost = ("no gradients" + f": {why}" * bool(why)) * is_lost
        count = sum(name.startswith(DROPPED_CALL) for name in result.dropped)
        unchecked = f"the source fails on {count} of its calls: see its report" * bool(count)
        remarks = ["unchanged" * self.reused, edit, lost, unchecked, *self.notes]
        return "; ".join(filter(None, remarks))


class LibraryResult(BaseModel):
    """What `port_library` found, and where its files are."""

    format_version: int = FORMAT_VERSION
    folder: Path
    command: str
    command_status: int
    package: Path
    report: Path
    launchers: tuple[LauncherResult, ...]
    left_out: dict[str, str] = {}  # what launches kernels and has no port, or not for every call
    notes: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # the package's files, from the output folder
    finished: bool = True  # False while launchers are being ported, and the package is not written

    @property
    def exit_code(self) -> int:
        complete = self.finished and not self.command_status and not self.left_out
        return 0 if complete and all(each.passed for each in self.launchers) else 1

    def to_json(self) -> str:
        loose = json.dumps(self.model_dump(), default=str)
        return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2) + "\n"
