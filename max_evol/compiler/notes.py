"""The notes that say what a function of a port is specialised on."""

import re
from collections.abc import Collection, Iterable, Mapping

from max_evol.compiler.ir.program import Function

SPECIALISED = re.compile(r"(\w+) is specialised on (.*), because of (\S+)\.")


def without_training_repeats(functions: Iterable[Function], notes: Collection[str]) -> list[str]:
    """Drop each specialisation of training that one of the source's functions has too."""
    training = {function.backward for function in functions}
    found = [match for match in map(SPECIALISED.fullmatch, notes) if match]
    # Training has the sizes of several functions in one, and so may number their names.
    about = {match[0]: (re.sub(r"_\d+\b", "", match[2]), match[3]) for match in found}
    said = {about[match[0]] for match in found if match[1] not in training}
    repeats = {match[0] for match in found if match[1] in training and about[match[0]] in said}
    return [note for note in notes if note not in repeats]


def with_new_names(note: str, renamed: Mapping[str, Mapping[str, str]]) -> str:
    """Follow the renaming of variables, which is by function, in a note on one function."""
    if not (match := SPECIALISED.fullmatch(note)):
        return note
    names = renamed.get(match[1], {})
    condition = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), match[2])
    return note[: match.start(2)] + condition + note[match.end(2) :]
