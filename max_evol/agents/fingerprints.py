"""Fingerprints that renamed variables, comments, layout and incidental numbers do not change."""

import ast
import hashlib
import re

from max_evol.tools.failure import Failure

_NUMBER = re.compile(r"(?<![\w.])\d+(?:,\d{3})*(?:\.\d+)?(?:e[-+]?\d+)?")
_INCIDENTAL = re.compile(
    r"0x[0-9a-f]+"  # addresses
    r"|(?:/[^\s/:'\"]+){2,}(?::\d+)*"  # paths
    r"|\bline \d+|\bseed[ =]\d+"
)
_QUOTED_NAME = re.compile(r"(['`])\w+\1")

# The attribute in which each kind of node holds a name that the module chose for itself.
_DEFINITIONS: dict[type[ast.AST], str] = {
    ast.Name: "id",
    ast.arg: "arg",
    ast.FunctionDef: "name",
    ast.ClassDef: "name",
}


def code_fingerprint(code: str) -> str:
    try:
        tree = ast.parse(code)
    except (SyntaxError, ValueError, RecursionError):
        return _digest("".join(re.sub(r"#.*", "", code).split()))
    nodes = list(ast.walk(tree))
    for node in nodes:
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_text(statement)]
    _rename(list(ast.walk(tree)))
    return _digest(ast.dump(tree))


def error_fingerprint(failure: Failure) -> str:
    text = _QUOTED_NAME.sub("name", _NUMBER.sub("#", _essence(failure)))
    return _digest(f"{failure.step} {failure.kind} {' '.join(text.split())}")


def quantities(failure: Failure) -> tuple[float, ...]:
    """The numbers in an error, such as bytes asked for or elements that differ."""
    return tuple(float(text.replace(",", "")) for text in _NUMBER.findall(_essence(failure)))


def _essence(failure: Failure) -> str:
    return _INCIDENTAL.sub("", failure.message.lower())


def _is_text(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _rename(nodes: list[ast.AST]) -> None:
    """Numbers the module's own names in order of definition. Imports and builtins keep theirs."""
    numbers: dict[str, str] = {}
    parameters = {node.arg for node in nodes if isinstance(node, ast.arg)}
    for node in nodes:
        if type(node) in _DEFINITIONS and not isinstance(getattr(node, "ctx", None), ast.Load):
            numbers.setdefault(getattr(node, _DEFINITIONS[type(node)]), f"${len(numbers)}")
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg in parameters:
            node.arg = numbers[node.arg]
        elif attribute := _DEFINITIONS.get(type(node)):
            name = getattr(node, attribute)
            setattr(node, attribute, numbers.get(name, name))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
