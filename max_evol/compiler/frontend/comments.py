"""Finds the comments in a jit function, and the lines that each is about."""

import ast
import functools
import io
import itertools
import re
import tokenize
from collections.abc import Iterator

from max_evol.compiler.ir.core import SourceComment

_FOR_TOOLS = re.compile(r"#\s*(noqa|type:|fmt:|pylint:|pyright:|ruff:|pragma)")


@functools.lru_cache(maxsize=256)
def comments_in(source: str, offset: int) -> tuple[SourceComment, ...]:
    """Return the comments of a function whose text starts after line `offset` of its file.

    One above a statement is about its paragraph, and one beside it about that statement.
    """
    lines, comments = source.split("\n"), dict(_comments(source))
    statements = [n for n in ast.walk(ast.parse(source).body[0]) if isinstance(n, ast.stmt)][1:]
    starts, found = {node.lineno for node in statements}, []

    def is_own_line(line: int) -> bool:
        return lines[line - 1].lstrip().startswith("#")

    for node in sorted(statements, key=lambda node: node.lineno):
        before = range(node.lineno - 1, 0, -1)
        above = itertools.takewhile(lambda n: is_own_line(n) or not lines[n - 1].strip(), before)
        # What a comment says of an `if` does not hold for its `else`.
        last = (node.body[-1] if isinstance(node, ast.If) else node).end_lineno or node.lineno
        end = last
        while end + 1 in starts and not hasattr(node, "body") and _same_depth(lines, node, end + 1):
            following = next(each for each in statements if each.lineno == end + 1)
            if hasattr(following, "body"):
                break
            end = following.end_lineno or following.lineno
        beside = [node.lineno] if hasattr(node, "body") else range(node.lineno, last + 1)
        for places, until in ((sorted(above), end), (beside, last)):
            if texts := [comments.pop(line) for line in places if line in comments]:
                found.append(SourceComment(node.lineno + offset, until + offset, tuple(texts)))
    return tuple(found)


def _same_depth(lines: list[str], node: ast.stmt, line: int) -> bool:
    return len(lines[line - 1]) - len(lines[line - 1].lstrip()) == node.col_offset


def _comments(source: str) -> Iterator[tuple[int, str]]:
    """Yield each comment outside brackets with its line, unless it is code or is for a tool."""
    depth = 0
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.OP:
            depth += (token.string in "([{") - (token.string in ")]}")
        elif token.type == tokenize.COMMENT and not depth:
            text = token.string.rstrip()
            if text.isprintable() and not (_FOR_TOOLS.match(text) or _is_triton_code(text)):
                yield token.start[0], text


def _is_triton_code(comment: str) -> bool:
    return re.match(r"#\s*([\w, ]+ [-+*/]?= .*)?\btl\.\w+\(", comment) is not None
