"""The printed form of the host IR, which is the Python that a port holds."""

import ast
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, assert_never

from max_evol.compiler import syntax
from max_evol.compiler.ir import host
from max_evol.compiler.ir.host import HostExpr, apply, type_of
from max_evol.compiler.ir.host_composites import expand
from max_evol.compiler.ir.program import Branch, Function, Launch, Statement, TupleType, ValueType
from max_evol.compiler.ir.static import Call, Number, Sym

type LaunchFormatter = Callable[[Launch], Sequence[str]]
type CommentFormatter = Callable[[host.Assign], Sequence[str]]

UNARY = {"-": ast.USub, "~": ast.Invert, "not": ast.Not}
BOOLEAN = {"and": ast.And, "or": ast.Or}
BINARY = {
    "+": ast.Add,
    "-": ast.Sub,
    "*": ast.Mult,
    "/": ast.Div,
    "//": ast.FloorDiv,
    "%": ast.Mod,
    "**": ast.Pow,
    "@": ast.MatMult,
    "<<": ast.LShift,
    ">>": ast.RShift,
    "&": ast.BitAnd,
    "|": ast.BitOr,
    "^": ast.BitXor,
}
COMPARISONS = {
    "<": ast.Lt,
    "<=": ast.LtE,
    ">": ast.Gt,
    ">=": ast.GtE,
    "==": ast.Eq,
    "!=": ast.NotEq,
    "is": ast.Is,
    "is not": ast.IsNot,
}
# The kinds of value whose annotation is not their own name.
ANNOTATIONS = {
    "array": "jax.Array",
    "dtype": "jax.typing.DTypeLike",
    "sequence": "tuple | list",
    "none": "None",
}


def format_function(
    function: Function,
    format_launch: LaunchFormatter,
    prologue: Iterable[str] = (),
    format_comment: CommentFormatter = lambda assignment: assignment.comment,
) -> str:
    """Print a function. `format_launch` gives a launch's lines, and `prologue` opens the body."""
    lines = [*prologue, *_format_block(function.body, format_launch, format_comment)]
    if function.docstring:
        lines.insert(0, syntax.docstring(function.docstring))
    parameters = ast.unparse(signature_tree(function))
    head = [f"def {function.name}({parameters}) -> {_annotation(function.returns)}:"]
    if function.backward:
        refused = f", without={function.undifferentiated}" * bool(function.undifferentiated)
        head.insert(0, f"@{function.decorator}({function.backward}{refused})")
    return "\n".join([*head, *syntax.indented(lines)])


def format_expr(expr: HostExpr) -> str:
    return ast.unparse(_tree(expr))


def _format_block(
    body: Iterable[Statement], format_launch: LaunchFormatter, format_comment: CommentFormatter
) -> list[str]:
    lines: list[str] = []
    for statement in body:
        if isinstance(statement, host.Assign):
            lines += format_comment(statement)
        if isinstance(statement, Launch):
            lines += format_launch(statement)
        elif isinstance(statement, Branch):
            then, otherwise = (
                _format_block(block, format_launch, format_comment) for block in statement.blocks()
            )
            lines += [f"if {format_expr(statement.test)}:", *syntax.indented(then)]
            lines += ["else:", *syntax.indented(otherwise)] if statement.otherwise else []
        elif isinstance(statement, host.Return) and _is_several(statement.value):
            lines.append(f"return {', '.join(map(format_expr, statement.value.items))}")  # type: ignore[union-attr]
        else:
            lines.append(ast.unparse(statement_tree(statement)))
    return lines


def _is_several(value: HostExpr) -> bool:
    return isinstance(value, host.TupleOf) and len(value.items) > 1


def signature_tree(function: Function) -> ast.arguments:
    """Return Python's syntax tree for a function's parameters, with `config` among them."""
    tree = ast.arguments([], [], None, [], [], None, [])
    for parameter in function.parameters:
        annotation = ast.Name(_annotation(parameter.types)) if parameter.types else None
        arg = ast.arg(parameter.name, annotation)
        default = None if parameter.default is None else _tree(parameter.default)
        if parameter.kind == "positional":
            tree.args.append(arg)
            tree.defaults += [default] if default else []
        elif parameter.kind == "keyword":
            tree.kwonlyargs.append(arg)
            tree.kw_defaults.append(default)
        elif parameter.kind == "var_positional":
            tree.vararg = arg
        else:
            tree.kwarg = arg
    tree.kwonlyargs.append(ast.arg("config", ast.Name("Config | None")))
    tree.kw_defaults.append(ast.Constant(None))
    return tree


def statement_tree(statement: Statement) -> ast.stmt:
    """Return Python's syntax tree for a statement, with `pass` for a launch and for any block."""
    match statement:
        case host.Assign(target, value):
            return ast.Assign([_tree(target)], _tree(value), lineno=0)
        case host.Return(value):
            return ast.Return(_tree(value))
        case host.Raise(error, message):
            return ast.Raise(_tree(apply(error, message)))
        case host.RaiseIf(test, error, message):
            return ast.If(_tree(test), [statement_tree(host.Raise(error, message))], [])
        case host.ExpectArray(value, rank, dtype):
            label = host.HostConstant(format_expr(value))
            wanted = host.GlobalName("jnp.bool") if dtype == "bool" else type_of(dtype)
            return ast.Expr(_tree(apply("_expect", label, value, rank, wanted)))
        case Branch():
            return ast.If(_tree(statement.test), [ast.Pass()], [])
        case Launch():
            return ast.Pass()


def _annotation(types: Iterable[ValueType]) -> str:
    return " | ".join(
        f"tuple[{', '.join(_annotation([item]) for item in each.items)}]"
        if isinstance(each, TupleType)
        else ANNOTATIONS.get(each, each)
        for each in types
    )


def _tree(expr: HostExpr) -> ast.expr:
    match expr:
        case bool() | int() | float():
            return _number(expr)
        case Sym() | Call():
            return _tree(host.from_static(expr))
        case host.Var(name) | host.GlobalName(name):
            return ast.Name(name)
        case host.TunedValue(name):
            return ast.Attribute(ast.Name("config"), name)
        case host.Discard():
            return ast.Name("_")
        case host.HostConstant():
            return _constant(expr.value, expr.kind)
        case host.TupleOf(items):
            return ast.Tuple([*map(_tree, items)])
        case host.ListOf(items):
            return ast.List([*map(_tree, items)])
        case host.DictOf(keys, values):
            return ast.Dict([*map(ast.Constant, keys)], [*map(_tree, values)])
        case host.FormatString(parts, values):
            pieces: list[ast.expr] = [ast.Constant(parts[0])]
            for value, part in zip(values, parts[1:], strict=True):
                pieces += [ast.FormattedValue(_tree(value), -1), ast.Constant(part)]
            return ast.JoinedStr(pieces)
        case host.ShapeOf(array):
            return ast.Attribute(_tree(array), "shape")
        case host.SizeOf(array, axis):
            return _subscript(host.ShapeOf(array), [axis])
        case host.Allocate(kind, shape, dtype, fill):
            fills = [] if fill is None else [fill]
            return _tree(apply(f"jnp.{kind}", shape, *fills, type_of(dtype)))
        case host.ArrayCast(array, dtype):
            return _method(array, "astype", [type_of(dtype)])
        case host.BitcastView(array, dtype):
            return _method(array, "view", [type_of(dtype)])
        case host.ReshapeView(array, sizes):
            return _method(array, "reshape", sizes)
        case host.TransposeView(array, order):
            rank = len(order)
            if order in (host.LAST_TWO_SWAPPED, (*range(rank - 2), rank - 1, rank - 2)):
                return ast.Attribute(_tree(array), "T" if order == (1, 0) else "mT")
            return _method(array, "transpose", order)
        case host.BroadcastView(array, shape):
            return _tree(apply("jnp.broadcast_to", array, shape))
        case host.SliceOf(start, stop, step):
            return ast.Slice(*(None if at is None else _tree(at) for at in (start, stop, step)))
        case host.Subscript(value, index):
            return _subscript(value, index)
        case host.SubscriptUpdate(array, index, value, combine):
            return _method(host.Subscript(host.Member(array, "at"), index), combine, [value])
        case host.Operator(symbol, args):
            return _operator(symbol, [*map(_tree, args)])
        case host.LibraryCall(function, args):
            return _call(ast.Name(function), args)
        case host.FunctionCall(function, args):
            return _call(ast.Name(function), [*args, host.Keyword("config", host.Var("config"))])
        case host.MethodCall(value, method, args):
            return _method(value, method, args)
        case host.Member(value, name):
            return ast.Attribute(_tree(value), name)
        case host.Composite():
            return _tree(expand(expr))
        case host.Keyword(name):
            raise ValueError(f"the keyword {name} is outside a call")
        case _:
            assert_never(expr)


def _number(value: Number) -> ast.expr:
    if math.isnan(value):
        return ast.Name("jnp.nan")
    if math.copysign(1, value) < 0:
        return ast.UnaryOp(ast.USub(), _number(-value))
    return ast.Name("jnp.inf") if math.isinf(value) else ast.Constant(value)


def _constant(value: Any, kind: str) -> ast.expr:
    if kind != "plain":
        return ast.Constant(value.encode("latin-1") if kind == "bytes" else complex(0, value))
    return _number(value) if isinstance(value, int | float) else ast.Constant(value)


def _operator(symbol: str, args: list[ast.expr]) -> ast.expr:
    if symbol == "if":
        return ast.IfExp(*args)
    if symbol in BOOLEAN:
        return ast.BoolOp(BOOLEAN[symbol](), args)
    if len(args) == 1:
        return ast.UnaryOp(UNARY[symbol](), args[0])
    left, right = args
    if symbol in COMPARISONS:
        return ast.Compare(left, [COMPARISONS[symbol]()], [right])
    return ast.BinOp(left, BINARY[symbol](), right)


def _subscript(value: HostExpr, index: Sequence[HostExpr]) -> ast.expr:
    return ast.Subscript(_tree(value), _tree(index[0] if len(index) == 1 else host.tuple_of(index)))


def _method(value: HostExpr, name: str, args: Sequence[HostExpr]) -> ast.expr:
    return _call(_tree(value if name == "__call__" else host.Member(value, name)), args)


def _call(function: ast.expr, args: Sequence[HostExpr]) -> ast.expr:
    positional = [_tree(arg) for arg in args if not isinstance(arg, host.Keyword)]
    named = [
        ast.keyword(arg.name, _tree(arg.value)) for arg in args if isinstance(arg, host.Keyword)
    ]
    return ast.Call(function, positional, named)
