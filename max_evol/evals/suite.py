"""Reads a suite: a TOML file, built in or the user's own."""

import collections
import glob
import json
import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, ValidationError

from max_evol.compiler.targets import back_ends
from max_evol.evals.cases import KINDS, EvalCase, PortCase, locate
from max_evol.failure import Failure, FailureError

BUILT_IN = Path(__file__).with_name("suites")


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    format_version: Literal[1]
    kind: str
    description: str = ""
    defaults: dict[str, Any] = {}  # for every case
    cases: list[dict[str, Any]] | str  # or a JSON Lines file of them


@dataclass(frozen=True)
class Suite:
    """The cases of one suite file, all of one kind."""

    name: str
    kind: str
    description: str
    cases: tuple[EvalCase, ...]


def built_in() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.toml"))


def load(name: str) -> Suite:
    """Read a built-in suite by its name, or a file. Any mistake in it is a `usage` failure."""
    path = BUILT_IN / f"{name}.toml" if name in built_in() else Path(name).expanduser().absolute()
    if not path.is_file():
        raise refusal(f"{name} is neither a file nor one of {', '.join(built_in())}")
    place = ""
    try:
        file = _File.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
        if file.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}")
        kind, cases = KINDS[file.kind], list[EvalCase]()
        for number, row in enumerate(_rows(file, path.parent), start=1):
            place = f"case {number}: "
            for each in _expanded(file.defaults | row, number, kind, path.parent):
                cases.append(kind.model_validate(each, context={"folder": path.parent}))
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"{part}: " for part in fault["loc"][:1])
        raise refusal(place + where + fault["msg"].removeprefix("Value error, "), path) from None
    except (OSError, ValueError, TypeError) as error:
        raise refusal(f"{place}{error}", path) from None
    names = collections.Counter(case.name for case in cases)
    if not names or max(names.values()) > 1:
        raise refusal(f"two cases are {names.most_common()[0][0]}" if names else "no cases", path)
    return Suite(path.stem, file.kind, file.description, tuple(cases))


def refusal(message: str, path: Path | None = None) -> FailureError:
    return FailureError(Failure("capture", "usage", message, str(path) if path else None))


def _rows(file: _File, folder: Path) -> list[dict[str, Any]]:
    if not isinstance(file.cases, str):
        return file.cases
    lines = (folder / file.cases).read_text("utf-8").split("\n")
    return [json.loads(line) for line in lines if line.strip()]


def _expanded(
    row: dict[str, Any], number: int, kind: type[EvalCase], folder: Path
) -> Iterator[dict[str, Any]]:
    """Expand a case to port into one for each file that its source matches, on each target."""
    if not issubclass(kind, PortCase):
        yield {"name": str(number)} | row
        return
    chosen = row.pop(
        "targets", [row["target"]] if "target" in row else [t.name for t in back_ends()]
    )
    named = str(row.get("source", ""))
    sources = [named]
    if "*" in named:
        pattern = "*".join(map(glob.escape, locate(named, folder).split("*")))
        sources = sorted(each for each in glob.glob(pattern) if Path(each).name[0] != "_")
        if not sources:
            raise ValueError(f"no file matches {named}")
    for source in sources:
        name = row.get("name") or Path(source).name.replace(".py", "")
        for target in chosen:
            own = {"name": f"{name}@{target}", "target": target}
            yield row | own | ({"source": source} if source else {})
