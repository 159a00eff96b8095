"""Plants one fault at a time in a port's text."""

import ast
import random
from typing import NamedTuple

OPERATORS = {ast.Add: ast.Sub, ast.Sub: ast.Add, ast.Mult: ast.Add, ast.Div: ast.Mult}
OPERATORS |= {ast.BitAnd: ast.BitOr, ast.FloorDiv: ast.Mod, ast.Mod: ast.FloorDiv}
COMPARISONS = {
    ast.Lt: "<=",
    ast.LtE: "<",
    ast.Gt: ">=",
    ast.GtE: ">",
    ast.Eq: "!=",
    ast.NotEq: "==",
}
FUNCTIONS = {"max": "min", "maximum": "minimum", "minimum": "maximum", "sum": "max"}
FUNCTIONS |= {"exp": "exp2", "exp2": "exp", "rsqrt": "sqrt", "zeros": "ones", "log": "log2"}
FUNCTIONS |= {"div": "floor_divide", "rem": "remainder", "atomic_add": "atomic_max"}
ROUNDED = ("exp", "exp2", "rsqrt", "sum", "dot", "log", "cumsum", "_reduce")
BY_LANE_MASKS = {"_load": 2, "_store": 3}  # by position


class Mutant(NamedTuple):
    kind: str
    description: str
    text: str
    numbers: list[float]


def mutants(text):
    """Yields each `Mutant` of the kernels, backward ones too, and of their launches, shuffled."""
    tree = ast.parse(text)
    nodes = [node for root in _regions(tree) for node in ast.walk(root)]
    faults = [(node, *fault) for node in nodes for fault in _faults(node)]
    random.Random(0).shuffle(faults)
    seen = {ast.unparse(tree)}
    for node, kind, new in faults:
        if (code := replaced(tree, node, ast.parse(new, mode="eval").body)) not in seen:
            seen.add(code)
            change = f"line {node.lineno}:{node.col_offset}: {ast.unparse(node)[:60]} -> {new[:70]}"
            above = (f for f in tree.body if f.lineno <= node.lineno <= f.end_lineno)
            yield Mutant(kind, change, code, numbers_in(next(above)))


def replaced(tree, node, new):
    """The text of `tree` with `new` in the place of `node`."""
    before = type(node), vars(node)
    node.__class__, node.__dict__ = type(new), vars(new)
    text = ast.unparse(tree)
    node.__class__, node.__dict__ = before
    return text


def numbers_in(code):
    """The constants of the code that a fault lies in. An input may have to equal one."""
    constants = (node.value for node in ast.walk(code) if isinstance(node, ast.Constant))
    return sorted({float(value) for value in constants if type(value) in (int, float)})


def _regions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and any(
            a.arg.endswith("_ref") for a in node.args.args
        ):
            yield from node.body
        elif isinstance(node, ast.keyword) and node.arg == "grid":
            yield node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("BlockSpec"):
            yield from (argument for argument in node.args if isinstance(argument, ast.Lambda))


def _faults(node):
    if not isinstance(node, ast.expr) or isinstance(getattr(node, "ctx", None), ast.Store):
        return
    text = ast.unparse(node)
    match node:
        case ast.Call():
            yield from _call_faults(node, text)
        case ast.BinOp(left, op, right) if type(op) in OPERATORS:
            yield "wrong operator", ast.unparse(ast.BinOp(left, OPERATORS[type(op)](), right))
            yield "dropped operand", ast.unparse(left)
        case ast.Compare(left, [op], [right]) if type(op) in COMPARISONS:
            left, right = ast.unparse(left), ast.unparse(right)
            yield "off by one", f"({left}) {COMPARISONS[type(op)]} ({right})"
            if isinstance(op, ast.Lt):
                yield "off by one", f"({left}) < ({right}) - 1"
        case ast.Constant(float(value)):
            yield "wrong constant", repr(value * 1.05 if value else 1.0)
        case ast.Attribute(attr="float32"):
            yield "lower precision", "jnp.bfloat16"
        case ast.Attribute(attr="inf"):
            yield "wrong constant", "0.0"
        case ast.Lambda(args, ast.Tuple(items)) if items:
            head, parts = f"lambda {ast.unparse(args)}: ", [ast.unparse(item) for item in items]
            for i, part in enumerate(parts):
                for kind, new in (("off by one", f"({part}) + 1"), ("stuck index", "0")):
                    yield kind, f"{head}({', '.join([*parts[:i], new, *parts[i + 1 :]])},)"
            yield "swapped axis", f"{head}({', '.join(reversed(parts))},)"
        case ast.Subscript(value, ast.Tuple([first, second])):
            swapped = ast.Subscript(value, ast.Tuple([second, first]))
            yield "swapped axis", ast.unparse(swapped)


def _call_faults(node, text):
    name = ast.unparse(node.func).rpartition(".")[2]

    def with_keywords(keywords):
        return ast.unparse(ast.Call(node.func, node.args, keywords))

    def with_argument(at, value):
        arguments = [*node.args[:at], ast.Constant(value), *node.args[at + 1 :]]
        return ast.unparse(ast.Call(node.func, arguments, node.keywords))

    for dropped, kind in (({"mask", "other"}, "dropped mask"), ({"precision"}, "lower precision")):
        if dropped & {keyword.arg for keyword in node.keywords}:
            yield kind, with_keywords([k for k in node.keywords if k.arg not in dropped])
    for keyword in node.keywords:
        if keyword.arg == "axis" and ast.unparse(keyword.value) in ("0", "1"):
            other = ast.keyword("axis", ast.Constant(1 - keyword.value.value))
            yield (
                "swapped axis",
                with_keywords([other if k is keyword else k for k in node.keywords]),
            )
    if name in FUNCTIONS:
        function = ast.parse(f"{'plgpu' if 'atomic' in name else 'jnp'}.{FUNCTIONS[name]}").body[0]
        yield "wrong function", ast.unparse(ast.Call(function.value, node.args, node.keywords))
    if name in ROUNDED:
        yield "lower precision", f"(lambda v: v.astype(jnp.bfloat16).astype(v.dtype))({text})"
    if name in BY_LANE_MASKS and len(node.args) > BY_LANE_MASKS[name]:
        yield "dropped mask", with_argument(BY_LANE_MASKS[name], True)
    if name == "_reduce":
        yield "wrong function", with_argument(0, "min" if "max" in text[:13] else "max")
    if name in ("arange", "_arange", "program_id"):
        yield "off by one", f"{text} + 1"
    if name == "cdiv":
        yield "off by one", f"({ast.unparse(node.args[0])}) // ({ast.unparse(node.args[1])})"
    if name == "where" and len(node.args) == 3:
        yield "dropped guard", ast.unparse(node.args[1])
        yield "dropped guard", ast.unparse(node.args[2])
    if name in ("maximum", "minimum") and len(node.args) == 2:
        yield from (("dropped guard", ast.unparse(operand)) for operand in node.args)
    if name == "clip":
        yield "dropped guard", ast.unparse(node.args[0])
    if name in ("when", "cond"):
        for always in (True, False):
            taken = ast.Call(node.func, [ast.Constant(always), *node.args[1:]], node.keywords)
            yield "dropped guard", ast.unparse(taken)
    if name == "ds":
        yield "off by one", f"pl.ds(({ast.unparse(node.args[0])}) + 1, {ast.unparse(node.args[1])})"
    if name.startswith(("wait_", "commit_")) or name.endswith(("_wait", "_arrive")):
        yield "dropped wait", "None"
