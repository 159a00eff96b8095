"""The porting notes: the Markdown files beside this one. Each `##` section is one passage.

A file named after a target holds for that target alone. A section may open with
`<!-- errors: PATTERN -->`, the messages that it is cited for.
"""

import functools
import re
from pathlib import Path

from max_evol.compiler.targets import targets
from max_evol.knowledge import markup
from max_evol.knowledge.passages import Passage

_ERRORS = re.compile(r"<!-- errors: (.*?) -->")


def passages() -> list[Passage]:
    return [passage for passage, _ in _read()]


def for_error(text: str, target: str | None) -> Passage | None:
    """Find the note for an error: the target's own if any, then the longest match."""
    matches = [
        (note.target is not None, len(match[0]), note)
        for note, errors in _read()
        if errors and (target is None or note.target in (None, *targets()[target].parts))
        if (match := re.search(errors, text))
    ]
    return max(matches, key=lambda found: found[:2])[2] if matches else None


@functools.cache
def _read() -> list[tuple[Passage, str | None]]:
    found = []
    for path in sorted(Path(__file__).parent.glob("*.md")):
        target = path.stem if path.stem in targets() else None
        for heading, body in markup.markdown(path.read_text(encoding="utf-8")):
            if text := _ERRORS.sub("", body).strip():
                note = Passage("note", heading, f"porting notes, {path.name}", text, target)
                found.append((note, errors[1] if (errors := _ERRORS.search(body)) else None))
    return found
