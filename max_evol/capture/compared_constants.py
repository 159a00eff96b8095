"""The constants that a source's text compares a name with, such as "sum" for `reduction`."""

import ast
import contextlib
import functools
import linecache
from collections.abc import Iterator
from typing import Any

from max_evol.capture.reference import ReferenceRun
from max_evol.capture.ttir.parse import walk

type Compared = dict[str, list[Any]]


def files_of(run: ReferenceRun) -> list[str]:
    """Return the source's file, and those of its kernels."""
    kernels = {id(kernel): kernel for kernel in run.first.launches.kernels}.values()
    ops = (op for kernel in kernels for op in walk(kernel.body))
    files = [run.loaded.file, *(op.place[0] for op in ops if op.place and not op.from_library)]
    return [file for file in dict.fromkeys(files) if file.endswith(".py")]


def by_name(run: ReferenceRun) -> Compared:
    """Return them by the name in lower case, from the source's file and those of its kernels."""
    found: Compared = {}
    for file in files_of(run):
        for name, constants in _in_text("".join(linecache.getlines(file))).items():
            found[name] = [*found.get(name, ()), *constants]
    return found


@functools.cache
def _in_text(text: str) -> Compared:
    found: Compared = {}
    for node in ast.walk(ast.parse(text.removeprefix("\ufeff"))):
        if isinstance(node, ast.Compare):
            operands = [node.left, *node.comparators]
            constants = [constant for operand in operands for constant in _literals(operand)]
            for operand in operands:
                name = ast.unparse(operand).rpartition(".")[2].lower()
                found.setdefault(name, []).extend(constants)
    return found


def _literals(node: ast.expr) -> Iterator[Any]:
    for item in getattr(node, "elts", [node]):
        with contextlib.suppress(ValueError, TypeError):
            if type(value := ast.literal_eval(item)) in (int, float, str):
                yield value
