"""Merges the forms that several ports have of one kernel, so that it has its source's `if` again.

def kernel(x_ref, y_ref):    def kernel(x_ref, b_ref, y_ref):    def body(x_ref, b_ref, y_ref):
    x = x_ref[...]               x = x_ref[...]                      x = x_ref[...]
    y_ref[...] = x               x = x + b_ref[...]          ->      if b_ref is not None:
                                 y_ref[...] = x                          x = x + b_ref[...]
                                                                     y_ref[...] = x

Each port's kernel becomes a call of the body, with values for which the tests leave exactly its own
statements. So a wrong guess at what a test stands for could mislead a reader, but not a result.
"""

import ast
import copy
import difflib
import functools
import itertools
import symtable
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from max_evol.compiler.emit.module import formatted
from max_evol.compiler.emit.trees import expression, variables

type Constants = Mapping[str, bool | int | str]  # by the name of a Triton kernel's parameter
type _Forms = frozenset[int]  # positions among the forms

_WORTHWHILE = 0.8  # of the forms' statements together, the most that the body may have
_NOTE = "Its ports' own values of the tested arguments are checked, and no other combination."


class _NotMergeableError(Exception):
    pass


@dataclass
class _Line:
    """A statement, and the forms that have it. The body of a compound one is merged too."""

    statement: ast.stmt
    owners: dict[int, ast.stmt]
    body: list["_Line"] = field(default_factory=list)


def merged(name: str, forms: Sequence[tuple[str, Constants]]) -> tuple[str, list[str]] | None:
    """Return a body called `name`, and for each form of a kernel the text that calls it.

    Return None if the forms share too little, or if no test of their arguments tells them apart.
    """
    kernels = [_function(text) for text, _ in forms]
    if not all(map(_is_plain, kernels)):
        return None
    docstring = next(filter(None, map(ast.get_docstring, kernels)), None)
    lines: list[_Line] = []
    for at, kernel in enumerate(kernels):
        lines = _aligned(lines, kernel.body[bool(ast.get_docstring(kernel)) :], at)
    positional = _union([[arg.arg for arg in kernel.args.args] for kernel in kernels])
    keywords = _union([[arg.arg for arg in kernel.args.kwonlyargs] for kernel in kernels])
    tests = _Tests(kernels, [constants for _, constants in forms], positional)
    try:
        statements = tests.written(lines, frozenset(range(len(forms))))
    except _NotMergeableError:
        return None
    optional = {k for k in keywords if any(k not in _keywords(kernel) for kernel in kernels)}
    named = [*(f"{k}=None" if k in optional else k for k in keywords), *tests.flags]
    body = _function(f"def {name}({', '.join([*positional, *['*'] * bool(named), *named])}): pass")
    note = f"{docstring}\n\n    {_NOTE}\n    " if docstring else _NOTE
    body.body = [ast.Expr(ast.Constant(note)), *statements]
    distinct = {ast.dump(kernel): kernel for kernel in kernels}.values()
    if (
        {*positional} & {*keywords}
        or any(_hides_a_name(body, kernel) for kernel in kernels)
        or _length(body) - 1 > _WORTHWHILE * sum(map(_length, distinct))
    ):
        return None
    calls = [
        _call(kernel, name, positional, {flag: constants[flag] for flag in tests.flags})
        for kernel, (_, constants) in zip(kernels, forms, strict=True)
    ]
    text = formatted("\n".join([ast.unparse(ast.fix_missing_locations(body)), *calls]))
    first, *others = (ast.get_source_segment(text, each) or "" for each in ast.parse(text).body)
    return first, others


def outer_names(statement: ast.stmt) -> frozenset[str]:
    """Return the names that a statement takes from the scope around it."""
    found: set[str] = set()
    scopes = [symtable.symtable(ast.unparse(statement), "port", "exec")]
    while scopes:
        symbols = (scope := scopes.pop()).get_symbols()
        # A class may read a module's name and then bind it.
        is_function = isinstance(scope, symtable.Function)
        found |= {s.get_name() for s in symbols if s.is_global() or not is_function}
        scopes += scope.get_children()
    return frozenset(found & {n.id for n in ast.walk(statement) if isinstance(n, ast.Name)})


def _aligned(lines: list[_Line], block: list[ast.stmt], form: int) -> list[_Line]:
    """Return the lines with one more form's statements, each in its order."""
    ours, theirs = [_heading(line.statement) for line in lines], [*map(_heading, block)]
    found: list[_Line] = []
    for kind, low, high, start, end in difflib.SequenceMatcher(
        None, ours, theirs, autojunk=False
    ).get_opcodes():
        taking = lines[low:high] if kind == "equal" else [_Line(s, {}) for s in block[start:end]]
        for line, statement in zip(taking, block[start:end], strict=True):
            line.owners[form] = statement
            line.body = _aligned(line.body, _inner(statement), form)
        found += taking if kind == "equal" else [*lines[low:high], *taking]
    return found


@dataclass
class _Tests:
    """Finds for some forms a test that they alone pass."""

    kernels: list[ast.FunctionDef]
    constants: list[Constants]
    positional: list[str]
    flags: dict[str, None] = field(default_factory=dict)  # the constants that are tested

    def written(self, lines: list[_Line], forms: _Forms) -> list[ast.stmt]:
        """Return a block that `forms` run, with a test around what only some of them have."""
        block: list[ast.stmt] = []
        rest: _Forms | None = None  # the forms that fail the last statement's test
        for owners, group in itertools.groupby(lines, lambda line: frozenset(line.owners)):
            statements = [self._statement(line) for line in group]
            if owners == forms:
                block += statements
            elif owners == rest and isinstance(block[-1], ast.If):
                block[-1].orelse = statements
            else:
                block.append(ast.If(self._test(owners, forms, statements), statements, []))
            rest = None if owners in (forms, rest) else forms - owners
        return block

    def _statement(self, line: _Line) -> ast.stmt:
        statement = copy.copy(line.statement)
        if line.body:
            vars(statement)["body"] = self.written(line.body, frozenset(line.owners))
        if isinstance(statement, ast.FunctionDef) and any(
            _hides_a_name(statement, own) for own in line.owners.values()
        ):
            raise _NotMergeableError
        return statement

    def _test(self, owners: _Forms, forms: _Forms, statements: list[ast.stmt]) -> ast.expr:
        atoms = {(text, name): holds & forms for text, name, holds in self._atoms}
        exact = [atom for atom, holds in atoms.items() if holds == owners]
        read = set().union(*map(variables, statements))
        # An array that they use is the reason. Or else the forms do not say which flag is.
        chosen = [atom for atom in exact if atom[1] in read][:1]
        chosen = chosen or [atom for atom in exact if atom[1] not in self.positional] or exact[:1]
        word = " and "
        for (one, a), (other, b) in () if chosen else itertools.combinations(atoms.items(), 2):
            if owners in (a & b, a | b):
                chosen, word = [one, other], " and " if owners == a & b else " or "
                break
        if not chosen:
            raise _NotMergeableError
        self.flags |= {name: None for _, name in chosen if name not in self.positional}
        return expression(word.join({name: text for text, name in chosen}.values()))

    @functools.cached_property
    def _atoms(self) -> list[tuple[str, str, _Forms]]:
        return list(self._simple_tests())

    def _simple_tests(self) -> Iterator[tuple[str, str, _Forms]]:
        """Yield each simple test with the name that it reads, and the forms that pass it."""
        every, taken = frozenset(range(len(self.kernels))), [*map(variables, self.kernels)]
        for name in self.constants[0]:
            if any(name in names for names in taken) or any(name not in c for c in self.constants):
                continue
            for value in dict.fromkeys(constants[name] for constants in self.constants):
                plain = f"{'' if value else 'not '}{name}"
                is_flag = all(type(constants[name]) is bool for constants in self.constants)
                holds = frozenset(at for at in every if self.constants[at][name] == value)
                yield plain if is_flag else f"{name} == {value!r}", name, holds
        for name in self.positional:
            holds = frozenset(at for at in every if name in _positional(self.kernels[at]))
            if all(_bindings(k, name) == (at in holds) for at, k in enumerate(self.kernels)):
                yield f"{name} is not None", name, holds
                yield f"{name} is None", name, every - holds


def _call(kernel: ast.FunctionDef, body: str, positional: list[str], flags: Constants) -> str:
    own, rest = _positional(kernel), ["**keywords"] * bool(kernel.args.kwonlyargs)
    given = [name if name in own else "None" for name in positional]
    given += [f"{flag}={value!r}" for flag, value in flags.items()]
    heading = f"def {kernel.name}({', '.join([*own, *rest])}):"
    return f"{heading}\n    return {body}({', '.join([*given, *rest])})"


def _hides_a_name(merged: ast.FunctionDef, own: ast.stmt) -> bool:
    """Return whether a variable of another form would hide an outer one that this form reads."""
    return bool((_locals(merged) - _locals(own)) & outer_names(own))


def _locals(function: ast.AST) -> set[str]:
    found: set[str] = set()
    pending = list(ast.iter_child_nodes(function))
    while pending:
        match node := pending.pop():
            case (
                ast.FunctionDef(name=name) | ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name)
            ):
                found.add(name)
            case ast.Lambda() | ast.comprehension():
                pass
            case _:
                pending += ast.iter_child_nodes(node)
    return found


def _bindings(kernel: ast.FunctionDef, name: str) -> int:
    nodes = list(ast.walk(kernel))
    stored = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Store))
    names = [getattr(node, "id", None) for node in stored]
    names += [node.arg for node in nodes if isinstance(node, ast.arg)]
    return [*names, *(n.name for n in nodes if isinstance(n, ast.FunctionDef))].count(name)


def _inner(statement: ast.stmt) -> list[ast.stmt]:
    """Return a statement's only block, if it has just one."""
    is_compound = isinstance(statement, ast.FunctionDef | ast.For | ast.If | ast.With)
    return vars(statement)["body"] if is_compound and not vars(statement).get("orelse") else []


def _heading(statement: ast.stmt) -> str:
    """Return a statement's text, without its `_inner` block."""
    bare = copy.copy(statement)
    if _inner(statement):
        vars(bare)["body"] = [ast.Pass()]
    return ast.unparse(bare)


def _union(lists: list[list[str]]) -> list[str]:
    """Return the names of all lists, each after the one that it first follows."""
    names: list[str] = []
    for own in lists:
        for at, name in enumerate(own):
            if name not in names:
                names.insert(names.index(own[at - 1]) + 1 if at else 0, name)
    return names


def _function(text: str) -> ast.FunctionDef:
    (function,) = ast.parse(text).body
    assert isinstance(function, ast.FunctionDef)
    return function


def _positional(kernel: ast.FunctionDef) -> list[str]:
    return [arg.arg for arg in kernel.args.args]


def _keywords(kernel: ast.FunctionDef) -> list[str]:
    return [arg.arg for arg in kernel.args.kwonlyargs]


def _is_plain(kernel: ast.FunctionDef) -> bool:
    args = kernel.args
    special = [*kernel.decorator_list, args.vararg, args.kwarg, *args.defaults, *args.kw_defaults]
    return not any(special) and not any(isinstance(node, ast.Nonlocal) for node in ast.walk(kernel))


def _length(function: ast.FunctionDef) -> int:
    """Count a function's statements, but for those that only test."""
    return sum(isinstance(n, ast.stmt) and not isinstance(n, ast.If) for n in ast.walk(function))
