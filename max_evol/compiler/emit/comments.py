"""Carries the user's comments from a source into its port.

The printer tags each statement with its line in the source. A comment then stands as a call of
`_comment`, which a syntax tree keeps, until the port's text is complete.
"""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence

from max_evol.compiler.ir.core import SourceComment
from max_evol.compiler.ir.host import Assign

_TAG = re.compile(r"( *)(.*)  #@(\d+)")
_CALL = re.compile(r"(?m)^( *)_comment\((.*)\)$(\n$)*")


def tagged(lines: list[str], source_line: int) -> list[str]:
    """Mark the lines of one statement with the line of the source that it comes from."""
    if not (lines and source_line):
        return lines
    first, *others = "\n".join(lines).split("\n")
    return [f"{first}  #@{source_line}", *others]


def commented(lines: Iterable[str], comments: Sequence[SourceComment]) -> Iterator[str]:
    """Remove the tags, and put each comment before the first statement that it is about."""
    pending = list(comments)
    for line in lines:
        if tag := _TAG.fullmatch(line):
            indent, line = tag[1], tag[1] + tag[2]
            for comment in [each for each in pending if each.first <= int(tag[3]) <= each.last]:
                pending.remove(comment)
                yield from (f"{indent}_comment({text!r})" for text in comment.lines)
        yield line


def as_calls(assignment: Assign) -> list[str]:
    """Write a host statement's comment. It names the variables, since the statement may yet go."""
    return [f"_comment({line!r}, {assignment.definitions()})" for line in assignment.comment]


def is_comment(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call(ast.Name("_comment"))):
            return True
    return False


def with_real_comments(text: str) -> str:
    return _CALL.sub(lambda call: call[1] + ast.literal_eval(call[2]), text)
