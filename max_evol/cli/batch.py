"""Several sources, or a folder of them, ported one after another and summed up in a table."""

import collections
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table
from rich.text import Text

from max_evol import api
from max_evol.cli.terminal import INTERRUPTED, ProgressLines, console, refuse
from max_evol.tools.failure import Failure
from max_evol.tools.report.result import FORMAT_VERSION, Result
from max_evol.tools.report.wording import printable

_NOT_SOURCES = ("_*", "conftest.py", "setup.py", "*_pallas.py")


def sources_in(given: Sequence[str]) -> list[str]:
    """A folder stands for the Python files directly in it."""
    found: list[str] = []
    for text in given:
        folder = Path(text).expanduser()
        files = sorted(folder.glob("*.py")) if folder.is_dir() else None
        found += [text] if files is None else [str(f) for f in files if not _is_skipped(f)]
    return list(dict.fromkeys(found))


def run(given: Sequence[str], as_json: bool, flags: Mapping[str, Any]) -> int:
    """0 if every source has a passing port. A failure, of any kind, stops no other source."""
    sources, errors = sources_in(given), console(stderr=True)
    if not sources:
        return refuse(Failure("capture", "usage", "there is no source in this folder", given[0]))
    results: dict[str, Result] = {}
    interrupted = False
    for number, (source, name) in enumerate(zip(sources, _names(sources), strict=True), 1):
        errors.print(Text(f"[{number}/{len(sources)}] {printable(source)}", "bold"))
        options: dict[str, Any] = {**flags, "out": Path(flags.get("out") or "ports") / name}
        try:
            with errors.status(Text("starting")) as status:
                options["progress"] = ProgressLines(errors, status)
                results[source] = api.port(source, **options)
        except api.RunError as error:
            results[source] = error.result
        except KeyboardInterrupt:
            interrupted = True
            break
    stream = errors if as_json else console()
    stream.print(_table(results))
    passed = sum(result.exit_code == 0 for result in results.values())
    stream.print(Text(f"{passed} of {len(sources)} ported{', then interrupted' * interrupted}."))
    if as_json:
        listed = [json.loads(result.to_json()) for result in results.values()]
        json.dump({"format_version": FORMAT_VERSION, "results": listed}, sys.stdout, indent=2)
        print()
    return INTERRUPTED if interrupted else int(passed < len(sources))


def _is_skipped(file: Path) -> bool:
    return any(map(file.match, _NOT_SOURCES))


def _names(sources: Sequence[str]) -> list[str]:
    """A folder name for each, different even where two files are called the same."""
    seen: collections.Counter[str] = collections.Counter()
    names = []
    for source in sources:
        stem = Path(source).name.rpartition(":")[2].removesuffix(".py")
        name = stem
        while name in names:
            seen[stem] += 1
            name = f"{stem}_{seen[stem] + 1}"
        names.append(name)
    return names


def _table(results: Mapping[str, Result]) -> Table:
    table = Table("Source", "Status", "Target", "Port, or why there is none", box=None)
    for source, result in results.items():
        detail = str(result.failure or result.module or "").partition("\n")[0]
        cells = (source, result.status, result.target or "", detail)
        table.add_row(*(Text(printable(cell)) for cell in cells))
    return table
