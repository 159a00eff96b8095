"""Fuses keyword and vector rankings into one."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from max_evol.knowledge.passages import Kind, Passage

DEPTH = 100  # how far down each ranking is read
_DAMPING = 10  # small, so that the top of either ranking beats the middle of both
# Example code shares its vocabulary with every question, and answers few.
_WEIGHTS: dict[Kind, float] = {"note": 1.0, "fix": 1.0, "api": 1.0, "doc": 1.0, "example": 0.7}
_DOTTED = re.compile(r"[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+")


def named(query: str, passages: Mapping[str, Passage]) -> list[str]:
    """The passages that define an API name in the query. A lone word needs no module."""
    wanted, suffix = set(_DOTTED.findall(query)), "." + query.strip("`() ")
    return [
        key
        for key, passage in passages.items()
        if any(name in wanted or name.endswith(suffix) for name in passage.names)
    ]


def fuse(
    rankings: Sequence[Sequence[str]], passages: Mapping[str, Passage], target: str | None
) -> list[Passage]:
    """Reciprocal rank fusion. A page that was cut in pieces appears once, by its best piece."""
    scores: dict[str, float] = defaultdict(float)
    for ranking in rankings:
        fitting = (key for key in ranking if fits(passages[key], target))
        for rank, key in enumerate(fitting):
            scores[key] += _WEIGHTS[passages[key].kind] / (_DAMPING + rank)
    pages: dict[tuple[str, str], Passage] = {}
    for key in sorted(scores, key=lambda key: -scores[key]):
        pages.setdefault((passages[key].title, passages[key].source), passages[key])
    return list(pages.values())


def fits(passage: Passage, target: str | None) -> bool:
    return target is None or passage.target in (None, target)
