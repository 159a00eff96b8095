"""A finished port as a list of statements, which can be renamed and put beside another port's."""

import ast
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

from max_evol.compiler.emit.module import formatted, import_order

_STANDARD = re.compile(r"(import|from) (?!jax|numpy|ml_dtypes)")
_GRADIENT_PART = re.compile(r"(?<!def )\b(?:_with_vjp|_with_gradient|_saving)\(\s*(\w+)")
_SCOPES = ast.FunctionDef | ast.Lambda


@dataclass(frozen=True)
class TopLevel:
    """A statement of a port, with the comments before it."""

    node: ast.stmt
    first_line: int
    names: frozenset[str]  # those that it binds


class EmittedPort:
    """A port's docstring, imports and other statements."""

    def __init__(self, text: str) -> None:
        self._lines, tree = text.encode().split(b"\n"), ast.parse(text)
        self.docstring = ast.get_docstring(tree) or ""
        self._gradient_parts = set(_GRADIENT_PART.findall(text))
        self.imports: list[str] = []
        self.statements: list[TopLevel] = []
        end = 0
        for node in tree.body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.imports.append(ast.unparse(node))
            elif not (self.docstring and node is tree.body[0]):
                self.statements.append(TopLevel(node, end, frozenset(_bound(node))))
            end = node.end_lineno or node.lineno
        self.defined = {name: each for each in self.statements for name in each.names}

    def text(self, statement: TopLevel, names: Mapping[str, str]) -> str:
        """Return a statement's text, with new names for the module's own variables."""
        node, lines = statement.node, list(self._lines)
        found = [(name.lineno, name.col_offset, name.id) for name in _globals(node, frozenset())]
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            keyword = re.match(rb"(def|class)\s+", lines[node.lineno - 1])
            found.append((node.lineno, keyword.end() if keyword else 0, node.name))
        for line, column, name in sorted(found, reverse=True):
            before, after = lines[line - 1][:column], lines[line - 1][column + len(name.encode()) :]
            lines[line - 1] = before + names.get(name, name).encode() + after
        return b"\n".join(lines[statement.first_line : node.end_lineno]).decode().strip()

    def remove(self, name: str) -> TopLevel:
        self.statements.remove(statement := self.defined.pop(name))
        return statement

    def is_entry(self, name: str) -> bool:
        """Whether it is one of the source's functions, which a user calls."""
        return name == "forward" or name in self.aliases() or self.takes_config(name)

    def aliases(self) -> dict[str, str]:
        """Return each further name of a function that takes a `config`, with that function's."""
        values = ((name, getattr(each.node, "value", None)) for name, each in self.defined.items())
        named = {name: value.id for name, value in values if isinstance(value, ast.Name)}
        return {n: f for n, f in named.items() if f in self.defined and self.takes_config(f)}

    def takes_config(self, name: str) -> bool:
        """Whether it is a function that a user may give a `config`."""
        node = self.defined[name].node
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call):
            return ast.unparse(node.value.func) == "_by_shape"
        if not isinstance(node, ast.FunctionDef) or name in self._gradient_parts:
            return False
        keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        return any(arg.arg == "config" and default for arg, default in keywords)


def shared_names(first: EmittedPort, second: EmittedPort, own: Collection[str] = ()) -> set[str]:
    """Return the names that both ports define alike, down to all that those refer to.

    Each port keeps the names in `own` to itself.
    """

    def reads(name: str) -> set[str]:
        return {each.id for each in _globals(first.defined[name].node, frozenset())}

    defined = {*first.defined, *second.defined}
    # A statement that binds nothing may change what it names, as `f.defvjp(...)` does.
    others = (s for port in (first, second) for s in port.statements if not s.names)
    changed = {name.id for each in others for name in _globals(each.node, frozenset())}
    shared = {
        name
        for name in first.defined.keys() & second.defined.keys() - {*own, *changed}
        if ast.dump(first.defined[name].node) == ast.dump(second.defined[name].node)
    }
    while apart := {name for name in shared if reads(name) & defined - shared}:
        shared -= apart
    return shared


def module_text(docstring: str, imports: Iterable[str], statements: Iterable[str]) -> str:
    """Return a formatted module. Each import stands once, the standard library's first."""
    lines = sorted(set(imports), key=import_order)
    groups = ([i for i in lines if bool(_STANDARD.match(i)) == own] for own in (True, False))
    head = [docstring, *("\n".join(group) for group in groups)]
    return formatted("\n\n".join(head) + "\n\n\n" + "\n\n\n".join(statements) + "\n")


def _bound(node: ast.AST) -> set[str]:
    """Return the names that a statement binds in the scope where it stands."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return {node.name}
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return {node.id}
    if isinstance(node, ast.Lambda | ast.comprehension):
        return set()
    return set().union(*map(_bound, ast.iter_child_nodes(node)))


def _globals(node: ast.AST, local: frozenset[str]) -> Iterator[ast.Name]:
    """Yield each mention of a variable that no scope inside the statement binds."""
    if isinstance(node, ast.Name) and node.id not in local:
        yield node
    inside: list[ast.AST] = []
    own: set[str] = set()
    if isinstance(node, _SCOPES | ast.ClassDef):
        inside = [*node.body] if isinstance(node.body, list) else [node.body]
        own = set().union(*map(_bound, inside))
    if isinstance(node, _SCOPES):
        own |= {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
    if generators := getattr(node, "generators", ()):
        inside = [*ast.iter_child_nodes(node)]
        own = set().union(*(_bound(each.target) for each in generators))
    for child in ast.iter_child_nodes(node):
        yield from _globals(child, local | own if child in inside else local)
