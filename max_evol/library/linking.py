"""Moves the kernels and helpers that several ports have in common to one module.

A port imports a definition only if that, and all that it refers to, has the same text there, so the
linked port computes what the checked one does. The forms of one kernel are merged first.
"""

import ast
import builtins
import collections
import itertools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from max_evol.library import merging
from max_evol.library.merging import Constants

# A port's own, which its user edits or its test looks up.
_OWN = ("Config", "forward", "REQUIRES_X64")
_HEADING = '"""The kernels and helpers that several launchers use."""'
_MOST_GROUPS = 64  # of one kernel's forms that are tried


@dataclass(frozen=True)
class _Definition:
    text: str
    reads: frozenset[str]
    is_import: bool


class PythonModule:
    """A module's text, and those of its top-level definitions that could live in another."""

    def __init__(self, text: str) -> None:
        self.lines, self.statements = text.split("\n"), ast.parse(text).body
        bound = collections.Counter(name for each in self.statements for name in _bound(each))
        self.names = set(bound)
        self.reads = {statement: merging.outer_names(statement) for statement in self.statements}
        self._uses: dict[str, set[str]] = {name: set() for name in bound}
        for statement, reads in self.reads.items():
            for name in _bound(statement):
                self._uses[name] |= reads
        # Any other statement may change what it names, as `f.defvjp(...)` does.
        others = (each for each in self.statements if not _is_definition(each))
        fixed = {*_OWN, *vars(builtins), *(name for each in others for name in self.reads[each])}
        self.movable: dict[str, _Definition] = {}
        for statement in filter(_is_definition, self.statements):
            (name,), is_import = (
                _bound(statement),
                isinstance(statement, ast.Import | ast.ImportFrom),
            )
            if bound[name] == 1 and (is_import or name not in fixed):
                text = "\n".join(self.lines[_lines(statement)])
                self.movable[name] = _Definition(text, self.reads[statement], is_import)

    def closure(self, name: str) -> dict[str, _Definition] | None:
        """Return a definition with all that it needs, or None if some of that cannot move."""
        needed = self.reached([name])
        in_order = {key: each for key, each in self.movable.items() if key in needed}
        return in_order if len(in_order) == len(needed) else None

    def reached(self, names: Iterable[str]) -> set[str]:
        """Return those of `names` that the module defines, and all that they refer to."""
        found: set[str] = set()
        pending = set(names)
        while pending := pending & self.names - found:
            found |= pending
            pending = {used for name in pending for used in self._uses[name]}
        return found

    def replaced(self, name: str, text: str) -> "PythonModule":
        """Return the module with another text for a movable definition."""
        lines = list(self.lines)
        lines[_lines(next(each for each in self.statements if name in _bound(each)))] = [text]
        return PythonModule("\n".join(lines))


def link(
    ports: Mapping[str, str],
    kernels: Mapping[str, Mapping[str, Constants]],
    shared_name: str,
    before: str,
    still_used: Iterable[str],
) -> tuple[dict[str, str], str]:
    """Return each port's text with its imports from the shared module, and that module's text.

    `kernels` has each port's, as `FILE:NAME`. The definitions `still_used` of the shared module's
    text `before` stay as they are.
    """
    modules, old = {key: PythonModule(text) for key, text in ports.items()}, PythonModule(before)
    kept = old.reached(still_used)
    shared = {name: each for name, each in old.movable.items() if name in kept}
    for kernel in dict.fromkeys(name for own in kernels.values() for name in own):
        users = {key: own[kernel] for key, own in kernels.items() if kernel in own}
        _merge_some(kernel.rpartition(":")[2], users, modules, shared)
    closures = (
        m.closure(n) for m in modules.values() for n, d in m.movable.items() if not d.is_import
    )
    counts = collections.Counter(tuple(closure.items()) for closure in closures if closure)
    for closure, count in counts.items():
        if count > 1 and all(shared.get(name, each) == each for name, each in closure):
            shared.update(closure)
    imports = [each.text for each in shared.values() if each.is_import]
    rest = [each.text for each in shared.values() if not each.is_import]
    text = "\n\n\n".join(["\n\n".join([_HEADING, "\n".join(imports)]).strip(), *rest]) + "\n"
    return {key: _importing(module, shared, shared_name) for key, module in modules.items()}, text


def _merge_some(
    name: str,
    users: Mapping[str, Constants],
    modules: dict[str, PythonModule],
    shared: dict[str, _Definition],
) -> None:
    """Give the largest group of ports that can have it one body for their kernel `name`."""
    keys = [key for key in users if modules[key].closure(name)]
    groups = (g for size in range(len(keys), 1, -1) for g in itertools.combinations(keys, size))
    body = f"{name}_body"
    for group in itertools.islice(groups, _MOST_GROUPS):
        forms = [(modules[key].movable[name].text, users[key]) for key in group]
        closures = [modules[key].closure(name) or {} for key in group]
        needed = [(n, each) for closure in closures for n, each in closure.items() if n != name]
        joined = dict(needed) | shared
        if (
            len({text for text, _ in forms}) < 2
            or any(joined[n] != each for n, each in needed)
            or any(body in module.names for module in modules.values())
            or not (found := merging.merged(body, forms))
        ):
            continue
        definition = PythonModule(found[0]).movable[body]
        if shared.get(body, definition) == definition:
            shared.update([*needed, (body, definition)])
            for key, call in zip(group, found[1], strict=True):
                modules[key] = modules[key].replaced(name, call)
            return


def imported_from(text: str, module: str) -> set[str]:
    """Return the words in a text's imports from a module. The text need not parse."""
    found = re.findall(rf"from\s+{re.escape(module)}\s+import\s+(\([^)]*\)|.*)", text)
    return set(re.findall(r"\w+", " ".join(found)))


def _importing(module: PythonModule, shared: Mapping[str, _Definition], shared_name: str) -> str:
    def is_shared(name: str) -> bool:
        closure = module.closure(name)
        return closure is not None and closure.items() <= shared.items()

    moved = {
        name for name, each in module.movable.items() if not each.is_import and is_shared(name)
    }
    staying = [each for each in module.statements if not moved & {*_bound(each)}]
    read = {name for each in staying for name in module.reads[each]}
    bodies = read & shared.keys() - module.names
    if not moved and not bodies:
        return "\n".join(module.lines)
    # A public name may be a launcher that the package exports.
    wanted = sorted(name for name in moved | bodies if name in read or not name.startswith("_"))
    unused = {n for n, each in module.movable.items() if each.is_import and n not in read}
    lines = list(module.lines)
    for statement in module.statements:
        if (moved | unused) & {*_bound(statement)}:
            lines[_lines(statement)] = ["\0"] * len(lines[_lines(statement)])
    first = next(
        s for s in module.statements if not isinstance(s, ast.Import | ast.ImportFrom | ast.Expr)
    )
    line = f"from {shared_name} import {', '.join(wanted)}"
    if len(line) > 100:
        line = f"from {shared_name} import (\n{''.join(f'    {name},\n' for name in wanted)})"
    head, body = (
        "\n".join(part) + "\n"
        for part in (lines[: _lines(first).start], lines[_lines(first).start :])
    )
    head, body = re.sub("\0\n", "", head), re.sub("(\0\n)+\n*", "", body)
    return "\n\n".join([head.rstrip(), *[line] * bool(wanted)]) + f"\n\n\n{body.strip()}\n"


def _is_definition(statement: ast.stmt) -> bool:
    """Return whether a statement does nothing but bind one name."""
    kinds = (
        ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign
    )
    is_future = getattr(statement, "module", None) == "__future__"
    writes = any(isinstance(node, ast.Global) for node in ast.walk(statement))
    return (
        isinstance(statement, kinds) and len(_bound(statement)) == 1 and not (is_future or writes)
    )


def _bound(node: ast.AST) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    return [name for child in ast.iter_child_nodes(node) for name in _bound(child)]


def _lines(statement: ast.stmt) -> slice:
    start = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", ())])
    return slice(start - 1, statement.end_lineno)
