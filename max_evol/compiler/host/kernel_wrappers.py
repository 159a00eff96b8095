"""A library's own `KernelInterface` around a kernel: whether its `run` is part of the launcher."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

from max_evol.compat.triton_tracing import Autotuner
from max_evol.compiler.host import user_code
from max_evol.compiler.host.recorder import current

_READERS = ("get", "items", "keys", "values", "copy")
_WRITERS = ("update", "pop", "popitem", "setdefault", "clear")


def is_traced(kernel: Any) -> bool:
    """Return whether to trace a wrapper's own `run`, which is so unless it caches or tunes.

    A cache would pin every size that it hashes, and a tuner would time its configs.
    """
    run = type(kernel).run
    if not _is_users(run):
        return False
    if isinstance(kernel, Autotuner):
        job = "choose a config"
        for owner in type(kernel).__mro__:
            if _is_users(vars(owner).get("run")):
                _expect_only_tunes(vars(owner)["run"])
    elif hasattr(kernel, "fn") and _only_caches(run):
        job = "cache compiled kernels"
    else:
        return True
    note = f"{run.__qualname__} is left out: it is taken to do nothing but {job}."
    current().trace_state.notes[note] = None
    return False


def _is_users(run: object) -> bool:
    return inspect.isfunction(run) and user_code.is_user_file(run.__code__.co_filename)


def _definition(run: Callable[..., Any]) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(run))).body[0]
    except (OSError, SyntaxError):
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


@functools.lru_cache(maxsize=64)
def _expect_only_tunes(run: Callable[..., Any]) -> None:
    """Refuse a tuner's `run` that may change an argument: neither the checks nor a port run it."""
    tree = _definition(run)
    change = tree and next(_argument_changes(tree), None)
    if tree is None or change:
        what = f"`{ast.unparse(change)}`" if change else "its source cannot be read"
        raise user_code.refuse(
            f"the autotuner's {run.__qualname__} may change the kernel's arguments ({what}). "
            "Do that in the launcher, or in `triton.heuristics`"
        )


def _argument_changes(run: ast.FunctionDef) -> Iterator[ast.AST]:
    """Yield what writes to the arguments of a `run`, and what it passes on besides a config."""
    given = [arg.arg for arg in ast.walk(run.args) if isinstance(arg, ast.arg)][1:]
    nodes = list(ast.walk(run))
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    held = set(given)
    for alias in assignments:  # `x = args[0]`
        if _root(alias.value) in held:
            held |= {n.id for t in alias.targets for n in ast.walk(t) if isinstance(n, ast.Name)}
    values = {ast.unparse(target): node.value for node in assignments for target in node.targets}
    held |= {name for name, value in values.items() if _is_config(value)}
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            is_name = isinstance(node, ast.Name)
            yield from [node] if _root(node) in (given if is_name else held) else []
        elif isinstance(node, ast.AugAssign) and _root(node.target) in held:
            yield node
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            method = node.func.attr
            if _root(node.func) in held and (method in _WRITERS or method.endswith("_")):
                yield node
            elif method == "run":
                passed = (*node.args, *node.keywords)
                yield from (part for part in passed if not _is_handed_on(part, given, values))


def _is_handed_on(part: ast.AST, given: list[str], values: dict[str, ast.expr]) -> bool:
    """Return whether an argument of the inner `run` is one of the outer's, or a config's."""
    value = part.value if isinstance(part, ast.Starred | ast.keyword) else part
    text, keyword = ast.unparse(value), getattr(part, "arg", None)
    if text in ("self", *given):
        return keyword in (None, text)
    if keyword:
        return keyword.startswith("num_")
    return _is_config(values.get(text, value))


def _is_config(value: ast.AST) -> bool:
    return ast.unparse(value).endswith((".all_kwargs()", ".kwargs"))


def _root(node: ast.AST) -> str | None:
    """Return `a` for `a[0].b`."""
    while isinstance(node, ast.Subscript | ast.Attribute):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


@functools.cache
def _only_caches(run: Callable[..., Any]) -> bool:
    """Return whether `run` hands its arguments on untouched, once, and stores what it gets back."""
    tree = _definition(run)
    if not tree or not tree.args.vararg or not tree.args.kwarg:
        return False
    args, kwargs = tree.args.vararg.arg, tree.args.kwarg.arg
    named = [arg.arg for arg in tree.args.kwonlyargs]
    nodes = list(ast.walk(tree))
    calls = [n for n in nodes if isinstance(n, ast.Call) and ast.unparse(n.func).endswith(".run")]
    if len(calls) != 1 or len(tree.args.args) != 1:
        return False
    passed = {ast.unparse(part) for part in (*calls[0].args, *calls[0].keywords)}
    if passed != {f"*{args}", f"**{kwargs}", *(f"{name}={name}" for name in named)}:
        return False
    for parent in nodes:
        for name in (n for n in ast.iter_child_nodes(parent) if isinstance(n, ast.Name)):
            early = name.id in (args, kwargs) or name.lineno <= calls[0].lineno
            if name.id in (args, kwargs, *named) and early and not isinstance(name.ctx, ast.Load):
                return False
            if name.id == kwargs and not _only_reads(parent):
                return False
    return _is_stored(calls[0], [n for n in nodes if isinstance(n, ast.Assign)])


def _only_reads(use: ast.AST) -> bool:
    if isinstance(use, ast.Subscript):
        return isinstance(use.ctx, ast.Load)
    if isinstance(use, ast.Attribute):
        return use.attr in _READERS
    unpacks = isinstance(use, ast.keyword) and use.arg is None
    return unpacks or isinstance(use, ast.Compare | ast.Dict)


def _is_stored(call: ast.Call, assignments: list[ast.Assign]) -> bool:
    holders = {ast.unparse(t) for a in assignments if a.value is call for t in a.targets}
    return any(
        part is call or (isinstance(part, ast.Name) and part.id in holders)
        for assignment in assignments
        if any(isinstance(target, ast.Subscript) for target in assignment.targets)
        for part in ast.walk(assignment.value)
    )
