"""Recognises the compiler's inline code. Other inline code is opaque, and so stays unchecked."""

import ast
import functools
import inspect
from pathlib import Path
from typing import Any

from max_evol.compiler.emit.definitions import runtime_definitions

UNKNOWN_CODE = "the simulator knows no inline code but the compiler's own helpers, unchanged"
_MODULES = (
    "gpu_layouts",
    "gpu_ptx",
    "gpu_mma",
    "gpu_tile_ptx",
    "gpu_thread_copies",
    "gpu_tile_edges",
)


def is_tile_helper(body: Any) -> bool:
    """Whether the function of an `inline_mgpu` is one of ours for kernels of whole tiles."""
    if not isinstance(body, functools.partial) or body.args or not inspect.isfunction(body.func):
        return False
    name = body.func.__name__
    is_ours = name.startswith("_issue_") and name in _ours()
    return is_ours and body.func is body.func.__globals__.get(name) and _is_unchanged(body.func)


def is_known(body: Any) -> bool:
    """Whether the function of an `inline_mgpu` is one of ours, in a file that changes none."""
    if not (isinstance(body, functools.partial) and len(body.args) == 5 and not body.keywords):
        return False
    driver, emit = body.func, body.args[0]
    return inspect.isfunction(driver) and inspect.isfunction(emit) and _are_ours(driver, emit)


@functools.lru_cache(maxsize=256)
def _are_ours(driver: Any, emit: Any) -> bool:
    names, name = driver.__globals__, emit.__name__
    if driver is not names.get("_per_thread") or emit is not names.get(name):
        return False
    return name.startswith("_emit_") and name in _ours() and _is_unchanged(driver)


@functools.cache
def _ours() -> dict[str, str]:
    texts = (pair for module in _MODULES for pair in runtime_definitions(module).items())
    return {name: _meaning(ast.parse(text).body[0]) for name, text in texts}


@functools.lru_cache(maxsize=64)
def _is_unchanged(driver: Any) -> bool:
    """Whether each of our names in its file is bound once, and to our own definition."""
    tree = ast.parse(Path(driver.__code__.co_filename).read_bytes())
    defined = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    theirs = {node.name: node for node in defined}
    for name in _ours().keys() & driver.__globals__.keys():
        node, value = theirs.get(name), driver.__globals__[name]
        if node is None or _meaning(node) != _ours()[name]:
            return False
        code = getattr(value, "__code__", None)
        if isinstance(node, ast.FunctionDef) and (not code or code.co_firstlineno != node.lineno):
            return False
    return True


def _meaning(definition: ast.AST) -> str:
    """Return a definition without its docstrings, which a formatter may change."""
    tree = ast.parse(ast.unparse(definition))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)
