"""Carries a proof over to a module that is known to run the same programs."""

import difflib
import re
from dataclasses import replace

from max_evol.agents.records import PortModule
from max_evol.capture.variant_records import CASE_PREFIX
from max_evol.graph import modules
from max_evol.tools.verify.records import Numerics

_LINES = re.compile(r"(?<=\bline )\d+(?:, \d+)*")


def carried_over(proof: Numerics, old: PortModule, new: PortModule) -> Numerics:
    """Return the proof of `old` as one of `new`, whose lines its notes then name."""

    def renumbered(found: re.Match[str]) -> str:
        before, after = (modules.read(module, "deliver").splitlines() for module in (old, new))
        lines = {
            low + step + 1: min(start + step, max(start, end - 1)) + 1
            for _, low, high, start, end in difflib.SequenceMatcher(
                None, before, after
            ).get_opcodes()
            for step in range(high - low)
        }
        return ", ".join(str(lines.get(int(line), line)) for line in found[0].split(", "))

    notes = tuple(_LINES.sub(renumbered, note) for note in proof.notes)
    return replace(proof, sha256=new.sha256, notes=notes)


def extended(proof: Numerics, further: Numerics) -> Numerics:
    """Add a check of the variants' cases. Its notes on the cases as a whole speak of too few."""
    again = {each.case for each in further.agreements}
    kept = tuple(each for each in proof.agreements if each.case not in again)
    notes = [note for note in further.notes if f"{CASE_PREFIX}_" in note]
    unreached = (note for note in further.notes if note.startswith("No small case reaches"))
    notes += [f"Among the variants, {note[0].lower()}{note[1:]}" for note in unreached]
    first = replace(proof, agreements=kept, resources=further.resources)
    return first.joined(replace(further, notes=tuple(notes)))
