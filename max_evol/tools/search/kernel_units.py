"""Finds the kernels in a port's text, and replaces one of them without touching the rest."""

import ast
import copy
import functools
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_LAUNCHES = ("pallas_call", "kernel", "core_map")
_SETTINGS = ("Config", "SMALL_TILES")  # every kernel may add its fields to these
_GAP = "\n\n\n"
_HELPER_CHARACTERS = 8000  # past this many, an excerpt has only the headings of further helpers


class OutsideUnitError(Exception):
    """A change reaches beyond the kernel that it is meant for."""


@dataclass(frozen=True)
class KernelUnit:
    """A kernel and the functions that launch it. With no launcher, it is the whole module."""

    kernel: str
    launchers: tuple[str, ...] = ()


class PortText:
    """A module as its top-level definitions. Raises SyntaxError for text that is not Python."""

    def __init__(self, code: str) -> None:
        self.code = code
        self._body = ast.parse(code).body
        self._lines = code.split("\n")
        self._nodes = {name: node for node in self._body if (name := _defined(node))}
        self._imports = [n for n in self._body if isinstance(n, ast.Import | ast.ImportFrom)]

    @functools.cached_property
    def all_units(self) -> list[KernelUnit]:
        """Every kernel that is launched, backward ones too, in the order of the text."""
        functions = {k: n for k, n in self._nodes.items() if isinstance(n, ast.FunctionDef)}
        direct = {name for name, node in functions.items() if any(_launched(node, _LAUNCHES))}
        launchers: dict[str, list[str]] = {}
        wrappers = set[str]()  # those that launch whatever kernel they are given
        for name, node in functions.items():
            for callee, kernel in _launched(node, (*_LAUNCHES, *direct)):
                if kernel in functions:
                    launchers.setdefault(kernel, []).append(name)
                    wrappers.add(callee)
        for name in sorted(direct - wrappers - {n for each in launchers.values() for n in each}):
            launchers[name] = [name]  # its kernel is defined inside it
        kernels = [name for name in self._nodes if name in launchers]
        return [KernelUnit(name, tuple(dict.fromkeys(launchers[name]))) for name in kernels]

    @functools.cached_property
    def units(self) -> list[KernelUnit]:
        """The kernels that `forward` runs."""
        run = self._reached(["forward"]) if "forward" in self._nodes else list(self._nodes)
        return [each for each in self.all_units if each.kernel in run] or [KernelUnit("forward")]

    def unit(self, kernel: str) -> KernelUnit:
        return next((u for u in self.all_units if u.kernel == kernel), KernelUnit("forward"))

    def own(self, unit: KernelUnit) -> list[str]:
        """Return the definitions that a rewrite may change, which nothing else uses."""
        if not unit.launchers:
            return list(self._nodes)
        inside = self._reached([unit.kernel, *unit.launchers])
        outside = [name for name in self._nodes if name not in inside]
        shared = self._reached(outside, stop=(unit.kernel, *unit.launchers))
        settings = [name for name in _SETTINGS if name in self._nodes]
        return list(dict.fromkeys([*settings, *(name for name in inside if name not in shared)]))

    def excerpt(self, unit: KernelUnit) -> str:
        """Return the unit in full, and the headings of what else it calls."""
        if not unit.launchers:
            return self.code
        core, room = {*_SETTINGS, unit.kernel, *unit.launchers}, _HELPER_CHARACTERS
        shown, called = [], _uses(self._nodes[name] for name in core & {*self._nodes})
        for name in self.own(unit):
            room -= 0 if name in core else len(self._text(self._nodes[name]))
            shown += [name] * (name in core or room >= 0)
        called |= _uses(self._nodes[name] for name in shown)
        parts = [
            self._text(node) if name in shown else self._heading(node)
            for name, node in self._nodes.items()
            if name in shown or name in called
        ]
        return "\n\n\n".join(["\n".join(map(self._text, self._imports)), *parts]) + "\n"

    def used_text(self, unit: KernelUnit) -> str:
        """Return the unit's own text, without the settings that it shares with other kernels."""
        own = (name for name in self.own(unit) if not (unit.launchers and name in _SETTINGS))
        return "\n".join(self._text(self._nodes[name]) for name in own)

    def spliced(self, definitions: str) -> str:
        """Return the module with these definitions in place of their namesakes, or added.

        A new one stays beside its neighbour, since a decorator or a default runs on import.
        """
        new, added = PortText(definitions), list[str]()
        edits: list[tuple[int, int, list[str]]] = []
        for name, node in new._nodes.items():
            if name not in self._nodes:
                added.append(new._text(node))
            elif not _is_heading(node):
                edits.append((*_span(self._nodes[name]), [_GAP.join([*added, new._text(node)])]))
                added = []
        if added:
            at = max((edit[1] for edit in edits), default=len(self._lines))
            edits.append((at, at, ["\n\n" + _GAP.join(added)]))
        known = {ast.dump(node) for node in self._imports}
        imports = [new._text(node) for node in new._imports if ast.dump(node) not in known]
        end = _span(self._imports[-1])[1] if self._imports else 0
        return self._edited([(end, end, imports), *edits])

    def accepted(self, unit: KernelUnit, code: str, earlier: "PortText | None" = None) -> str:
        """Return a rewrite without what it has made dead. Raise if it leaves the unit.

        `earlier` is the version that this one repairs.
        """
        new, own = PortText(code), self.own(unit)
        strayed = [
            name
            for name, node in self._nodes.items()
            if name not in own and not _same(node, new._nodes.get(name))
        ]
        if strayed:
            raise OutsideUnitError(f"It changes {', '.join(strayed)}, which other code relies on.")
        for name in (*_SETTINGS, *[unit.kernel] * bool(unit.launchers)):
            if name in self._nodes and name not in new._nodes:
                raise OutsideUnitError(f"It removes {name}, which must keep its name.")
        for name in unit.launchers:
            if _interface(self._nodes[name]) != _interface(new._nodes.get(name)):
                raise OutsideUnitError(f"It changes the decorators or the parameters of {name}.")
        imported = _bound(new._imports) - _bound(self._imports)
        once_used = _uses([*self._body, *(earlier or self)._body]) | imported
        new = new._with_fields_of(self)
        return new._without_dead(once_used, {*_SETTINGS, *unit.launchers, "forward"})

    def with_remark(self, remark: str) -> str:
        """Return the module with one more line at the end of its docstring, if it has one."""
        first = self._body[0] if self._body else None
        if not (first and _is_docstring(first) and self._text(first).endswith('"""')):
            return self.code
        opening = self._text(first)[:-3].rstrip()
        plain = textwrap.fill(remark.replace("\\", "").replace('"', "'"), 96)
        gap = "\n" if "\n" in opening else "\n\n"
        return self._edited([(*_span(first), [f'{opening}{gap}{plain}\n"""'])])

    def _with_fields_of(self, old: "PortText") -> "PortText":
        """Put back the fields of `Config` that were left out, but that some code still reads."""
        read = {n.attr for top in self._body for n in ast.walk(top) if isinstance(n, ast.Attribute)}
        lost = (read & old._fields.keys()) - self._fields.keys()
        if not lost:
            return self
        end = _span(self._nodes["Config"])[1]
        lines = [old._text(node) for name, node in old._fields.items() if name in lost]
        try:
            return PortText(self._edited([(end, end, lines)]))
        except SyntaxError:  # the two are indented differently
            raise OutsideUnitError(f"It drops {', '.join(map(str, lost))} from Config.") from None

    @property
    def _fields(self) -> dict[str | None, ast.stmt]:
        body = getattr(self._nodes.get("Config"), "body", ())
        return {_defined(node): node for node in body if isinstance(node, ast.AnnAssign)}

    def _without_dead(self, once_used: set[str], kept: set[str]) -> str:
        dead = once_used - _uses(self._body) - kept
        nodes = [node for name, node in self._nodes.items() if name in dead]
        nodes += [n for n in self._imports if _bound([n]) <= dead]
        if not nodes:
            return self.code
        node = nodes[0]
        start, end = _span(node)
        while node not in self._imports and end < len(self._lines) - 1 and not self._lines[end]:
            end += 1
        return PortText(self._edited([(start, end, [])]))._without_dead(once_used, kept)

    def _reached(self, roots: Iterable[str], stop: Iterable[str] = ()) -> list[str]:
        """Return the roots and all that their bodies use, the nearest first."""
        found, barred = list(dict.fromkeys(roots)), set(stop)
        for name in found:
            node = self._nodes[name]
            used = _uses(node.body if isinstance(node, ast.FunctionDef) else [node]) - barred
            found += [each for each in self._nodes if each in used and each not in found]
        return found

    def _text(self, node: ast.stmt) -> str:
        return "\n".join(self._lines[slice(*_span(node))])

    def _heading(self, node: ast.stmt) -> str:
        if not isinstance(node, ast.FunctionDef):
            return self._text(node)
        docstring = [f"    {ast.get_docstring(node)!r}"] * _is_docstring(node.body[0])
        return "\n".join([f"def {node.name}({ast.unparse(node.args)}):", *docstring, "    ..."])

    def _edited(self, edits: list[tuple[int, int, list[str]]]) -> str:
        lines = list(self._lines)
        for start, end, new in sorted(edits, key=lambda edit: edit[:2])[::-1]:
            lines[start:end] = new
        return "\n".join(lines).rstrip("\n") + "\n"


def _defined(node: ast.stmt) -> str | None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)
    return None


def _launched(function: ast.FunctionDef, callees: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each call of one of `callees`, with the name that its first argument comes from."""
    nodes = list(ast.walk(function))
    local = {ast.unparse(n.targets[0]): n.value for n in nodes if isinstance(n, ast.Assign)}
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        callee = ast.unparse(call.func).rpartition(".")[2]
        if callee in callees and (callee not in _LAUNCHES or call.keywords or callee != "kernel"):
            first = call.args[0] if call.args else None
            first = local.get(first.id, first) if isinstance(first, ast.Name) else first
            while isinstance(first, ast.Call) and first.args:  # through `functools.partial`
                first = first.args[0]
            yield callee, first.id if isinstance(first, ast.Name) else ""


def _uses(nodes: Iterable[ast.AST]) -> set[str]:
    names = (each for node in nodes for each in ast.walk(node) if isinstance(each, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _bound(imports: Iterable[ast.Import | ast.ImportFrom]) -> set[str]:
    aliases = (alias for node in imports for alias in node.names)
    return {alias.asname or alias.name.partition(".")[0] for alias in aliases}


def _span(node: ast.stmt) -> tuple[int, int]:
    """Return a statement's lines, its decorators' too, as a slice."""
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return first - 1, node.end_lineno or node.lineno


def _same(old: ast.stmt, new: ast.stmt | None) -> bool:
    return new is not None and ast.dump(old) == ast.dump(new)


def _interface(node: ast.stmt | None) -> list[str]:
    """Return a function's decorators and parameters, without annotations."""
    if not isinstance(node, ast.FunctionDef):
        return []
    parameters = copy.deepcopy(node.args)
    for each in ast.walk(parameters):
        if isinstance(each, ast.arg):
            each.annotation = None
    return [ast.dump(part) for part in (*node.decorator_list, parameters)]


def _is_docstring(node: ast.stmt) -> bool:
    return isinstance(node, ast.Expr) and isinstance(getattr(node.value, "value", None), str)


def _is_heading(node: ast.stmt) -> bool:
    """Whether a function is only the heading that an excerpt showed."""
    return isinstance(node, ast.FunctionDef) and ast.unparse(node.body[-1]) == "..."
