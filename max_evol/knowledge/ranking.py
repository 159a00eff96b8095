"""Fuses keyword and vector rankings into one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from max_evol.compiler.targets import targets
from max_evol.knowledge.passages import Passage, PassageKind

DEPTH = 200  # how far down each ranking is read
# Notes were written to answer questions. Example code shares their words, and answers few.
_WEIGHTS: dict[PassageKind, float] = {
    "note": 1.2,
    "fix": 1.2,
    "lesson": 1.0,
    "api": 1.0,
    "doc": 1.0,
    "example": 0.7,
}
_DOTTED = re.compile(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+")


def named(query: str, passages: Mapping[str, Passage]) -> list[str]:
    """Return the passages that define an API name in the query. A lone word needs no module."""
    wanted, suffix = set(_DOTTED.findall(query)), "." + query.strip("`() ")
    return [
        key
        for key, passage in passages.items()
        if any(name in wanted or name.endswith(suffix) for name in passage.names)
    ]


def fuse(
    rankings: Sequence[Mapping[str, float]], passages: Mapping[str, Passage], target: str | None
) -> list[Passage]:
    """Adds scores as shares of each ranking's best, so that a decisive match stays decisive.

    A page that was cut in pieces appears once, by its best piece.
    """
    scores: dict[str, float] = defaultdict(float)
    for ranking in rankings:
        fitting = {key: score for key, score in ranking.items() if fits(passages[key], target)}
        best = max(fitting.values(), default=0) or 1
        for key, score in fitting.items():
            scores[key] += _WEIGHTS[passages[key].kind] * score / best
    pages: dict[tuple[str, str], Passage] = {}
    for key in sorted(scores, key=lambda key: -scores[key]):
        pages.setdefault((passages[key].title, passages[key].source), passages[key])
    return list(pages.values())


def fits(passage: Passage, target: str | None) -> bool:
    """Whether a passage holds for the target."""
    if target is None:
        return True
    own = {target, *targets()[target].parts}
    if passage.target:
        return passage.target in own
    # A page for every target may have a section whose code is for one back end.
    used = _back_ends(passage.text) if passage.kind == "doc" else set()
    return not used or bool(own & used)


def _back_ends(text: str) -> set[str]:
    """Return the targets whose Pallas module a text uses."""
    modules = set(re.findall(r"\b(\w+)\.[A-Za-z_]", text))
    return {t.name for t in targets().values() if modules & set(t.pallas_aliases)}
