"""Tells apart the forms of one function that are left after merging, and says nothing twice."""

import ast
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from max_evol.compiler.emit.trees import reads, without_leading_blanks
from max_evol.compiler.emit.twins.functions import KernelTraits
from max_evol.compiler.emit.twins.type_match import HALVES

_DOCSTRING = re.compile(r'def \w+\(.*\n    ("""(?s:.*?)""")')
_PARAGRAPH = re.compile(r"(?m)(^ *_comment\(.*\)\n){2,}")


def name_for_types(name: str, types: Collection[str]) -> str:
    """Return the name of a function that was named for one type, and now serves these."""
    if len(types) > len(HALVES):  # then its name has the type of some other array
        return name
    words = [dtype.removeprefix("jnp.") for dtype in sorted(types)]
    served = "16_bit" if {*types} == {*HALVES} else "_or_".join(words)
    return re.sub(rf"(?<=_)({'|'.join(words)})(?=_|$)", served, name, count=1)


def pullback_names(
    pullbacks: Sequence[ast.FunctionDef], launches: Collection[str]
) -> Iterator[tuple[str, str]]:
    """Yield a name for each pullback of one function but the first, after a launch of its own."""
    for pullback in pullbacks[1:]:
        usual, own = (
            [name for name in reads(each) if name in launches] for each in (pullbacks[0], pullback)
        )
        pairs = ((name, stem) for name in own if name not in usual for stem in usual)
        endings = (name.removeprefix(stem) for name, stem in pairs if name.startswith(f"{stem}_"))
        yield pullback.name, pullbacks[0].name + min(endings, key=len, default="")


def described_once(
    kernels: Mapping[str, str], traits: Mapping[str, KernelTraits]
) -> dict[str, str]:
    """Leave a docstring or a comment of several lines to the first form of a kernel that has it."""
    first: dict[tuple[str, str], str] = {}

    def is_said(words: str, name: str) -> str | None:
        other = first.setdefault((traits[name].source, " ".join(words.split())), name)
        return None if other == name else other

    def shortened(name: str, text: str) -> str:
        found = _DOCSTRING.match(text)
        if found and "\n" in found[1] and (other := is_said(found[1], name)):
            text = text.replace(found[1], f'"""See `{other}`."""')
        text = _PARAGRAPH.sub(lambda each: "" if is_said(each[0], name) else each[0], text)
        return without_leading_blanks(text)

    return {name: shortened(name, text) for name, text in kernels.items()}
