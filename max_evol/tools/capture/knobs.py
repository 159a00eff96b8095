"""Finds the integers in a case file's `get_inputs`, so that it can be run again with others.

Only the case file's own code knows how to keep an index table or a list of lengths valid.
"""

import ast
import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import ModuleType
from typing import Any

_VALUES = "__sizes__"
_BUILDER = "get_inputs"
_MODEL = ("Model", "get_init_inputs")
# Integers given to these name axes or seeds.
_NOT_SIZES = frozenset(
    [
        "transpose",
        "permute",
        "movedim",
        "squeeze",
        "unsqueeze",
        "flatten",
        "size",
        "stride",
        "flip",
        "sum",
        "mean",
        "cumsum",
        "amax",
        "softmax",
        "log_softmax",
        "sort",
        "argsort",
        "argmax",
        "cat",
        "stack",
        "manual_seed",
        "seed",
        "dim",
        "axis",
        "dims",
    ]
)


class Knobs:
    """A named size is a knob of its own. Bare literals of one value move together."""

    def __init__(self, module: ModuleType, text: str, fixed: set[int]) -> None:
        self.values: list[int] = []
        self._module, self._fixed = module, fixed
        self._shared: dict[int, int] = {}
        definitions = [(node, _defined(node)) for node in ast.parse(text).body]
        # What the model also uses, such as a block size, must stay as it is.
        self._frozen = _reachable(definitions, _MODEL)
        needed = _reachable(definitions, [_BUILDER]) - self._frozen
        body = [copy.deepcopy(node) for node, names in definitions if names & needed]
        self._fixed |= {v for name in self._frozen if type(v := vars(module).get(name)) is int}
        calls = Counter(_callee(node) for top in body for node in ast.walk(top))
        functions = (node.name for node in body if isinstance(node, ast.FunctionDef))
        self._called_once = {name for name in functions if calls[name] == 1}
        self._indices: dict[ast.AST, int] = {}
        for node in body:
            self._find(node, named=False)
        tree = _Replace(self._indices).visit(ast.Module(body, []))
        self._code = compile(ast.fix_missing_locations(tree), str(module.__file__), "exec")

    def builder(self, values: Sequence[int]) -> Callable[[], Any]:
        namespace = vars(self._module) | {_VALUES: values}
        exec(self._code, namespace)
        return namespace[_BUILDER]

    def _find(self, node: ast.AST, named: bool) -> None:
        if isinstance(node, ast.Constant):
            self._add(node, named)
            return
        for child, has_name in self._children(node, named):
            self._find(child, has_name)

    def _children(self, node: ast.AST, named: bool) -> Iterator[tuple[ast.AST, bool]]:
        match node:
            case ast.Assign(targets=[ast.Tuple(elts=names)], value=ast.Tuple(elts=values)):
                pairs = zip(names, values, strict=False)
                yield from ((v, True) for n, v in pairs if not _stored(n) & self._frozen)
            case ast.Assign(value=value) | ast.AnnAssign(value=ast.expr() as value):
                scalar = not isinstance(value, ast.Tuple | ast.List)
                yield from [(value, scalar)] if _stored(node) else []
            case ast.BinOp(left=ast.Constant(), right=ast.Constant(), op=ast.Mult()):
                yield node.left, named
            case ast.BinOp(left=left, right=right):  # the 1 of `n + 1` is no size
                yield from ((x, False) for x in (left, right) if not isinstance(x, ast.Constant))
            case ast.Call(func=func, args=args, keywords=keywords):
                yield func, False
                once = _callee(node) in self._called_once
                for argument in [*args, *(k.value for k in keywords if k.arg not in _NOT_SIZES)]:
                    if not (_callee(node) in _NOT_SIZES and isinstance(argument, ast.Constant)):
                        yield argument, once
            case ast.arguments(defaults=defaults):
                yield from ((default, True) for default in defaults)
            case ast.Subscript(value=value):
                yield value, False
            case ast.UnaryOp(operand=ast.Constant()):
                return
            case _:
                yield from ((child, False) for child in ast.iter_child_nodes(node))

    def _add(self, node: ast.Constant, named: bool) -> None:
        value = node.value
        if type(value) is not int or value < (1 if named else 2):
            return
        if named:
            self._indices[node] = len(self.values)
        elif value not in self._fixed:
            self._indices[node] = self._shared.setdefault(value, len(self.values))
        if self._indices.get(node) == len(self.values):
            self.values.append(value)


class _Replace(ast.NodeTransformer):
    def __init__(self, indices: dict[ast.AST, int]) -> None:
        self.indices = indices

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if node not in self.indices:
            return node
        lookup = ast.parse(f"{_VALUES}[{self.indices[node]}]", mode="eval").body
        for part in ast.walk(lookup):
            ast.copy_location(part, node)
        return lookup


def _callee(node: ast.AST) -> str | None:
    if not isinstance(node, ast.Call):
        return None
    return getattr(node.func, "id", None) or getattr(node.func, "attr", None)


def _stored(node: ast.AST) -> set[str]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _defined(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    return _stored(node) if isinstance(node, ast.Assign | ast.AnnAssign) else set()


def _used(node: ast.AST) -> set[str]:
    """The global names that a statement reads."""
    if isinstance(node, ast.Name):
        return {node.id} if isinstance(node.ctx, ast.Load) else set()
    used = set[str]().union(*map(_used, ast.iter_child_nodes(node)))
    if isinstance(node, ast.FunctionDef):
        parameters = {part.arg for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        return used - _stored(node) - parameters | _used(node.args)
    return used


def _reachable(definitions: list[tuple[ast.stmt, set[str]]], roots: Iterable[str]) -> set[str]:
    uses: dict[str, set[str]] = {}
    for node, names in definitions:
        for name in names:
            uses.setdefault(name, set()).update(_used(node))
    reached, pending = set(roots), list(roots)
    while pending:
        new = uses.get(pending.pop(), set()) - reached
        reached |= new
        pending += new
    return reached
