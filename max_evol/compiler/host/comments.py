"""Puts a launcher's comments on the assignments of its port.

A comment follows a variable that its paragraph assigns. If the code assigns that name anywhere
else too, the comment could land on the wrong statement, and is left out.
"""

import ast
import inspect
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import CodeType

from max_evol.compiler.frontend.comments import comments_in
from max_evol.compiler.ir import host
from max_evol.compiler.ir.program import Function, Statement

type _Comment = tuple[tuple[str, ...], frozenset[str]]  # its lines, and the names that it is about


def with_comments(function: Function, codes: Iterable[CodeType], placed: set[_Comment]) -> Function:
    """Add the comments of the code that a function holds, but for those already `placed`."""
    sources = [
        source
        for code in codes
        if code.co_name.isidentifier()
        and "<locals>" not in code.co_qualname
        and (source := _source(code))
    ]
    counts = Counter(name for source in sources for name, _ in _assigned(source))
    pending = []
    for source in sources:
        once = [(name, line) for name, line in _assigned(source) if counts[name] == 1]
        for comment in comments_in(source, 0):
            names = frozenset(name for name, line in once if comment.first <= line <= comment.last)
            pending.append((tuple(line for line in comment.lines if not _is_code(line)), names))
    new = [each for each in pending if each not in placed]
    return replace(function, body=_commented(function.body, new, placed))


def _commented(
    body: Sequence[Statement], pending: list[_Comment], placed: set[_Comment]
) -> tuple[Statement, ...]:
    """Each branch gets them all, so that branches which differ only in a type stay alike."""
    done: list[Statement] = []
    for statement in body:
        if isinstance(statement, host.Assign):
            names = {n for own in statement.definitions() for n in (own, re.sub(r"_\d+$", "", own))}
            found = [each for each in pending if each[1] & names]
            pending = [each for each in pending if each not in found]
            placed.update(found)
            statement = replace(statement, comment=tuple(x for lines, _ in found for x in lines))
        done.append(
            statement.with_blocks([_commented(b, pending, placed) for b in statement.blocks()])
        )
    return tuple(done)


def _source(code: CodeType) -> str | None:
    """Return a function's text, if it has one that stands alone."""
    try:
        source = textwrap.dedent(inspect.getsource(code))
        return source if isinstance(ast.parse(source).body[0], ast.FunctionDef) else None
    except (OSError, SyntaxError):
        return None


def _assigned(source: str) -> Iterator[tuple[str, int]]:
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node.lineno


def _is_code(comment: str) -> bool:
    """Whether it is a call that has been commented out."""
    return re.fullmatch(r"#\s*([\w, ]+ [-+*/]?= )?[\w.]+\(.*\)", comment) is not None
