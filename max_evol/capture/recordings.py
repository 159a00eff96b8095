"""The calls that a user's own command made of a library's launchers. Standard library only."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from max_evol.capture.records import Scalar

FORMAT_VERSION = 1

MAX_VARIANTS = 8
MAX_SIZES = 3  # of one variant
DROPPED_CALL = "recorded_call"  # starts the name of one that is not checked, in a result

# What tells the command's processes which folder to watch, and where to write what they see.
FOLDER_VARIABLE = "RECORD_MAX_EVOL_FOLDER"
OUTPUT_VARIABLE = "RECORD_MAX_EVOL_OUTPUT"


@dataclass(frozen=True)
class RecordedTensor:
    """Enough of a tensor to draw another like it."""

    shape: tuple[int, ...]
    dtype: str
    order: tuple[int, ...]  # of its axes in memory, the outermost first
    integers: tuple[int, ...] = ()  # its first elements, if it holds integers or flags
    spread: tuple[float, ...] = ()  # or else its mean, deviation, least and greatest, if known


@dataclass(frozen=True)
class RecordedGroup:
    """A tuple, a list or a dict."""

    kind: Literal["tuple", "list", "dict"]
    items: tuple["RecordedValue", ...]
    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class RecordedObject:
    """A constant such as a dtype, or with `fields` an instance of a class."""

    module: str
    name: str  # of the constant or the class
    fields: dict[str, "RecordedValue"] | None = None


type RecordedValue = RecordedTensor | RecordedGroup | RecordedObject | Scalar


@dataclass(frozen=True)
class RecordedCall:
    """The arguments of one call, in the order of its recording's `names`."""

    values: tuple[RecordedValue, ...]
    variant: str  # the same for calls whose ranks, dtypes and flags are
    outline: str  # the same if their sizes and numbers are too
    elements: int


@dataclass(frozen=True)
class Recording:
    """A launcher, and a few distinct calls of it."""

    module: str
    file: str
    function: str  # as in `file.py:function`
    names: tuple[str, ...]
    positional: int  # how many of `names` are passed by position
    calls: tuple[RecordedCall, ...]
    exports: tuple[tuple[str, str], ...] = ()  # the files and names under which the library has it
    files: dict[str, str] = field(default_factory=dict)  # the hash of each that it depends on
    digest: str = ""  # of the definitions and the constants that it reaches
    notes: tuple[str, ...] = ()
    paths: tuple[str, ...] = ()  # the folders of the user's own in which the command found modules
    omitted: int = 0  # how many of the last `names` no call passed, as in `FrameCall`
    format_version: int = FORMAT_VERSION

    @property
    def root(self) -> Path:
        """The folder that holds the module, or its outermost package."""
        folders = Path(self.file).parents
        depth = self.module.count(".") + (Path(self.file).name == "__init__.py")
        return folders[min(depth, len(folders) - 1)]


@dataclass
class RecordedProcess:
    """What one process of the command has called so far."""

    on_gpu: bool = False
    launchers: dict[str, Recording] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # what launches kernels, and why
    skipped: dict[str, str] = field(default_factory=dict)  # kernels that were not run, and why
    inner: dict[str, Recording] = field(default_factory=dict)  # launchers that others call
    callees: dict[str, list[str]] = field(default_factory=dict)  # those that each one calls

    def below(self, caller: str) -> dict[str, Recording]:
        """Return the outermost launchers that were recorded inside calls of this one."""
        found: dict[str, Recording] = {}
        pending = [*self.callees.get(caller, ())]
        for name in pending:  # it grows
            if name in self.inner:
                found[name] = self.inner[name]
            else:
                pending += [each for each in self.callees.get(name, ()) if each not in pending]
        return found


def as_passed(recording: Recording) -> Recording:
    """Return a recording without the defaults that no call passed."""
    count = len(recording.names) - recording.omitted
    calls = tuple(replace(call, values=call.values[:count]) for call in recording.calls)
    names, positional = recording.names[:count], min(recording.positional, count)
    return replace(recording, names=names, positional=positional, calls=calls, omitted=0)


def file_digest(file: str) -> str:
    """Return the hash of a file, or "" if there is none."""
    return hashlib.sha256(Path(file).read_bytes()).hexdigest() if Path(file).is_file() else ""


def kept(calls: tuple[RecordedCall, ...], new: RecordedCall) -> tuple[RecordedCall, ...]:
    """Return the calls to keep: of each variant the first, the smallest and the largest."""
    alike = [call for call in calls if call.variant == new.variant]
    if not alike:
        return (*calls, new) if len({call.variant for call in calls}) < MAX_VARIANTS else calls
    if any(call.outline == new.outline for call in alike):
        return calls
    if len(alike) < MAX_SIZES:
        return (*calls, new)
    later = [*alike[1:], new]
    ends = min(later, key=lambda call: call.elements), max(later, key=lambda call: call.elements)
    gone = [call for call in later if all(call is not end for end in ends)][-1]
    return calls if gone is new else (*(call for call in calls if call is not gone), new)
