"""Gives variables their names: the user's own wherever there is one."""

import itertools
import keyword
import re
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from max_evol.compiler.emit.definitions import is_helper
from max_evol.compiler.host.passes import AXIS, axis_of
from max_evol.compiler.ir import static
from max_evol.compiler.ir.host import ExprNode, HostExpr, SizeOf, Var, from_static
from max_evol.compiler.ir.static import Call, Expr, Sym

# What the text of a port may mention besides its own functions and variables.
RESERVED = frozenset(
    {"jax", "jnp", "lax", "pl", "plgpu", "pltpu", "np", "math", "functools", "dataclasses"}
    | {"config", "Config", "forward", "_expect", "min", "max", "abs", "round", "int", "float"}
    | {"bool", "len", "isinstance", "hasattr", "tuple", "list", "sorted", "range"}
)
# A word of a class's name. The field spells some with capitals inside, as in SiLU and RoPE.
_WORD = re.compile(r"[A-Z][a-z]{1,2}G?LU(?![a-z])|RoPE|LoRA|MoE|[A-Z]+(?![a-z])|[A-Z][a-z]+")


def parameter_name(name: str) -> str:
    """Return the port's name for one of the user's, which gains a `_` if it is reserved."""
    is_reserved = name in RESERVED or keyword.iskeyword(name) or is_helper(name)
    return f"{name}_" if is_reserved else name


def _is_total(expr: Expr) -> bool:
    """Whether an expression has a value whatever its sizes are."""
    if not isinstance(expr, Call):
        return True
    return expr.op in ("mul", "lt", "le", "gt", "ge") and all(map(_is_total, expr.args))


def unique(wanted: str, taken: Container[str]) -> str:
    """Return `wanted`, with a number if it is taken."""
    wanted = parameter_name(wanted)
    numbered = (f"{wanted.rstrip('_')}_{number}" for number in itertools.count(2))
    return next(name for name in itertools.chain([wanted], numbered) if name not in taken)


def function_names(class_name: str, taken: Container[str]) -> list[str]:
    """Return the name of a class's function, and then release 009786a's for it if that differs."""
    released = unique(re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower(), taken)

    def separated(word: re.Match[str]) -> str:
        before = class_name[: word.start()]
        is_joined = not before or before[-1] == "_"
        return word[0] if is_joined else f"_{word[0]}"

    name = _WORD.sub(separated, class_name).lower()
    return [released] if name == released or unique(name, taken) != name else [name, released]


@dataclass
class NameScope:
    """The names in use at one point of a function."""

    taken: set[str]
    names: dict[str, str] = field(default_factory=dict)  # by a variable's or a symbol's id
    holders: dict[str, str] = field(default_factory=dict)  # the array that has each name now
    statics: dict[Expr, str] = field(default_factory=dict)  # expressions that a variable holds

    def copy(self) -> "NameScope":
        return replace(
            self,
            taken=set(self.taken),
            names=dict(self.names),
            holders=dict(self.holders),
            statics=dict(self.statics),
        )

    def bind(self, target: Var | Sym, wanted: str, needed: Container[str] = ()) -> str:
        """Name a variable. An array may take over the name of one that is not `needed` any more."""
        if target.name not in self.names:
            reusable = isinstance(target, Var) and wanted in self.holders
            free = reusable and self.holders[wanted] not in needed
            name = self.names[target.name] = wanted if free else self.reserve(wanted)
            if isinstance(target, Var):
                self.holders[name] = target.name
        return self.names[target.name]

    def reserve(self, wanted: str) -> str:
        name = unique(wanted, self.taken)
        self.taken.add(name)
        return name

    def named(self, expr: Expr) -> Expr:
        """Return a static expression over the port's names, as a `Launch` holds it."""
        return static.substitute(
            expr, {name: Sym(self.names[name]) for name in static.symbols(expr)}
        )

    def resolve(self, expr: HostExpr) -> HostExpr:
        """Return a traced expression as host IR over the names that the port has here."""
        if isinstance(expr, Var):
            return Var(self.names[expr.name])
        if isinstance(expr, ExprNode):
            return expr.with_operands(self.resolve)
        known: dict[Expr, HostExpr] = {Sym(n): self._symbol(n) for n in static.symbols(expr)}
        return from_static(expr, known | {held: Var(name) for held, name in self.statics.items()})

    def unnamed(self, exprs: Iterable[Expr], labels: Mapping[object, str]) -> list[Expr]:
        """Return the parts that the user named and no variable holds yet, inner ones first."""
        found: dict[Expr, None] = {}
        for expr in exprs:
            if isinstance(expr, Call) and expr not in self.statics:
                # An operand that may not be evaluated may not be defined either.
                lazy = expr.op in ("if", "and", "or")
                sure = [a for at, a in enumerate(expr.args) if not (lazy and at) or _is_total(a)]
                found |= dict.fromkeys(self.unnamed(sure, labels))
                found |= {expr: None} if expr in labels else {}
        return list(found)

    def _symbol(self, symbol: str) -> HostExpr:
        if not symbol.startswith(AXIS):
            return from_static(Sym(self.names[symbol]))
        array, axis = axis_of(symbol)
        return SizeOf(Var(self.names[array]), axis)
