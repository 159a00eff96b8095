"""Evaluates the statements of a kernel, and inlines the jit functions that it calls."""

import ast
import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import triton.language as tl

from max_evol.compat.triton_runtime import JITFunction, place_of
from max_evol.compiler.frontend import arithmetic, control, objects
from max_evol.compiler.frontend.builder import KernelBuilder, TooLargeError
from max_evol.compiler.frontend.comments import comments_in
from max_evol.compiler.frontend.control import Scope, Undefined
from max_evol.compiler.frontend.expressions import Expressions
from max_evol.compiler.frontend.values import Operand, Static, UnsupportedError, is_operand
from max_evol.compiler.ir import static
from max_evol.compiler.ir.core import SourceComment

MAX_NESTING = 64  # of calls, branches and loops together
_UNROLLED = 16  # a longer `static_range` becomes a loop, if its body allows
_RESULT = "<returned>"

type SourceLine = tuple[str, int]


class RetryError(Exception):
    """The statement at `place` cannot stay general. Evaluation starts again, knowing that."""

    def __init__(self, place: SourceLine) -> None:
        self.place = place


class _ReportedError(Exception):
    """The use of a value whose statement was already refused."""


@dataclass
class Evaluation:
    """One pass over a kernel."""

    b: KernelBuilder
    file: str
    # Statements to take literally: specialise a static `if`, unroll a `static_range`, or give
    # each side of a run-time `if` its own copy of what follows.
    literal: set[SourceLine]
    refusals: dict[SourceLine, str] = field(default_factory=dict)
    general: list[SourceLine] = field(default_factory=list)  # those around us that could be literal
    place: SourceLine = ("", 0)  # in the user's code, not in Triton's library
    depth: int = 0
    comments: dict[SourceComment, None] = field(default_factory=dict)  # in the kernel's own file

    def inline(self, function: JITFunction, /, *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(function.fn).bind(*args, **kwargs)
        bound.apply_defaults()
        place, line = self.place, self.b.line
        scope = {name: objects.imported(value) for name, value in bound.arguments.items()}
        result = _Function(self, function).run(scope)
        self.place, self.b.line = place, line
        if isinstance(result, Undefined):
            result.explain(function.__name__)
        return result


class _Function:
    def __init__(self, evaluation: Evaluation, function: JITFunction) -> None:
        self._all = evaluation
        self._b = evaluation.b
        self._tree = function.parse().body[0]
        self._file, first = place_of(function)
        self._offset = first - self._tree.lineno
        self._library = function.fn.__module__.startswith("triton.")
        if self._file == evaluation.file:
            evaluation.comments |= dict.fromkeys(comments_in(function.src, self._offset))
        self._read = Expressions(self._b, function.get_capture_scope(), evaluation.inline)

    def run(self, scope: Scope) -> Any:
        return self._block(self._tree.body, scope).get(_RESULT)

    def _block(self, statements: list[ast.stmt], scope: Scope) -> Scope:
        if self._all.depth >= MAX_NESTING:
            raise TooLargeError(f"calls, branches and loops nest more than {MAX_NESTING} deep")
        outer, self._read.scope = self._read.scope, scope
        self._all.depth += 1
        try:
            pending = statements[::-1]
            while pending and _RESULT not in self._read.scope:
                self._statement(pending.pop(), pending)
            return self._read.scope
        finally:
            self._all.depth -= 1
            self._read.scope = outer

    def _statement(self, node: ast.stmt, pending: list[ast.stmt]) -> None:
        if not self._library:
            self._all.place = self._place(node)
            if self._file == self._all.file:
                self._b.line = self._all.place[1]
        place = self._all.place
        try:
            if isinstance(node, ast.If):
                self._if(node, pending)
            elif isinstance(node, ast.For):
                self._for(node, pending)
            else:
                getattr(self, f"_{type(node).__name__.lower()}", self._read.generic_visit)(node)
        except (RetryError, TooLargeError):
            raise
        except Exception as error:  # Triton may never have evaluated this line
            if self._all.general:
                raise RetryError(self._all.general[-1]) from error
            if not isinstance(error, _ReportedError):
                known = isinstance(error, UnsupportedError)
                why = str(error) if known else f"cannot evaluate this line ({error!r})"
                self._all.refusals.setdefault(place, why)
            lost = [*_assigned(node), *([_RESULT] if isinstance(node, ast.Return) else [])]
            self._read.scope.update(dict.fromkeys(lost, Undefined(_ReportedError())))

    def _place(self, node: ast.stmt) -> SourceLine:
        return self._file, node.lineno + self._offset

    @contextlib.contextmanager
    def _trying(self, place: SourceLine) -> Iterator[None]:
        self._all.general.append(place)
        try:
            yield
        finally:
            self._all.general.pop()

    def _pass(self, node: ast.stmt) -> None:
        pass

    _assert = _pass  # compiled in only when debugging

    def _expr(self, node: ast.Expr) -> None:
        self._read.visit(node.value)

    def _return(self, node: ast.Return) -> None:
        self._read.scope[_RESULT] = self._typed(node.value and self._read.visit(node.value))

    def _typed(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self._typed, value))
        return arithmetic.typed(self._b, value) if is_operand(value) else value

    def _assign(self, node: ast.Assign) -> None:
        value = self._typed(self._read.visit(node.value))
        for target in node.targets:
            self._bind(target, value)

    def _annassign(self, node: ast.AnnAssign) -> None:
        value = node.value and self._read.visit(node.value)
        if "constexpr" not in ast.unparse(node.annotation):
            value = self._typed(value)
        self._bind(node.target, value)

    def _augassign(self, node: ast.AugAssign) -> None:
        old, change = self._read.visit(node.target), self._read.visit(node.value)
        self._bind(node.target, self._typed(objects.apply(self._b, node.op, old, change)))

    def _bind(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Tuple | ast.List):
            for part, item in zip(target.elts, value, strict=False):
                self._bind(part, item)
        elif isinstance(target, ast.Name):
            if not self._library and target.id != "_":
                self._b.name(target.id, value)
                if isinstance(value, Static):
                    value = self._b.name_static(target.id, value)
            self._read.scope[target.id] = value
        else:
            raise UnsupportedError("assignment to an item or an attribute")

    def _if(self, node: ast.If, pending: list[ast.stmt]) -> None:
        test, place = self._read.condition(node.test), self._place(node)
        literal = place in self._all.literal
        if isinstance(test, Static) and literal:
            test = bool(self._b.specialise(arithmetic.cast(self._b, test, "bool")))
        if isinstance(test, bool):
            pending += reversed(node.body if test else node.orelse)
            return
        rest = []
        if literal or _returns(node):
            rest = pending[::-1]
            pending.clear()
        scope = self._read.scope

        def side(statements: list[ast.stmt]) -> Callable[[], Scope]:
            return lambda: self._block(statements + rest, dict(scope))

        with self._trying(place) if isinstance(test, Static) else contextlib.nullcontext():
            merged, lost = control.branch(self._b, test, side(node.body), side(node.orelse))
        for name, value in merged.items():
            if name != _RESULT and not self._library:
                self._b.name(name, value)
        undefined = Undefined(None if literal else RetryError(place))
        self._read.scope = dict.fromkeys(lost - {_RESULT}, undefined) | merged

    def _for(self, node: ast.For, pending: list[ast.stmt]) -> None:
        if not isinstance(node.iter, ast.Call):
            raise UnsupportedError("a loop over something other than a range")
        kind = self._read.visit(node.iter.func)
        if kind not in (range, tl.range, tl.static_range):
            raise UnsupportedError("a loop over something other than a range")
        given = [self._read.visit(arg) for arg in node.iter.args[:3]]
        named = {keyword.arg: keyword.value for keyword in node.iter.keywords}
        start, stop, step = (0, given[0], 1) if len(given) == 1 else (*given, 1)[:3]
        bounds = start, stop, self._read.visit(named["step"]) if "step" in named else step
        place = self._place(node)
        if kind is not tl.static_range:
            self._rolled(node, bounds, Undefined())
        elif _returns(node):  # a `return` must see the later passes, and what follows them
            for index in reversed(range(*self._b.specialise(bounds))):
                pending += [*reversed(node.body), _counting(node, index)]
        elif place in self._all.literal or self._is_short(bounds):
            for index in range(*self._b.specialise(bounds)):
                scope = self._read.scope | {ast.unparse(node.target): index}
                self._read.scope = self._block(node.body, scope)
        else:
            try:
                with self._trying(place):
                    self._rolled(node, bounds, Undefined(RetryError(place)))
            except UnsupportedError as error:
                raise RetryError(place) from error

    def _is_short(self, bounds: tuple[Operand, ...]) -> bool:
        known = [self._b.resolve(self._b.static(bound).expr) for bound in bounds]
        return all(map(static.is_number, known)) and (
            len(range(*self._b.specialise(bounds))) <= _UNROLLED
        )

    def _rolled(
        self, node: ast.For, bounds: tuple[Operand, Operand, Operand], undefined: Undefined
    ) -> None:
        name = ast.unparse(node.target)

        def body(scope: Scope, index: Operand) -> Scope:
            self._b.name(name, index)
            return self._no_return(self._block(node.body, scope | {name: index}))

        earlier = self._read.scope
        outer = {key: value for key, value in earlier.items() if key != name}
        after = control.for_loop(self._b, outer, bounds, body)
        # After a `range`, Triton gives the counter's name back the value that it had before.
        kept = {name: earlier[name]} if name in earlier and not undefined.error else {}
        self._read.scope = dict.fromkeys(_assigned(node), undefined) | after | kept

    def _while(self, node: ast.While) -> None:
        outer = self._read.scope

        def test(scope: Scope) -> Any:
            self._read.scope = scope
            return self._read.visit(node.test)

        self._read.scope = control.while_loop(
            self._b, outer, test, lambda scope: self._no_return(self._block(node.body, scope))
        )

    def _no_return(self, scope: Scope) -> Scope:
        if _RESULT in scope:
            raise UnsupportedError("`return` inside a loop")
        return scope


def _returns(node: ast.AST) -> bool:
    return any(isinstance(part, ast.Return) for part in ast.walk(node))


def _counting(loop: ast.For, index: int) -> ast.stmt:
    """Return the statement that starts one pass of an unrolled loop."""
    counter = ast.Name(ast.unparse(loop.target), ast.Store())
    statement = ast.AnnAssign(counter, ast.Name("constexpr"), ast.Constant(index), simple=1)
    return ast.fix_missing_locations(ast.copy_location(statement, loop))


def _assigned(node: ast.AST) -> list[str]:
    names = (part for part in ast.walk(node) if isinstance(part, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store)]
