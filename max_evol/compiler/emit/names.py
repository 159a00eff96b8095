"""Gives values the user's names. A name is used again once its last holder is dead."""

import builtins
import itertools
import keyword
from collections.abc import Iterable

from max_evol.compiler import ir
from max_evol.compiler.emit.definitions import is_helper
from max_evol.compiler.ir import Block, Op, Value

_PALLAS = ("pl", "plgpu", "pltpu", "pltriton")
MODULES = ("dataclasses", "functools", "jax", "jnp", "lax", "math", "np", *_PALLAS)
_BUILTINS = ("abs", "bool", "float", "int", "max", "min", "range", "round", "ValueError")
RESERVED = frozenset((*MODULES, *_BUILTINS, *keyword.kwlist, "carry", "_"))

_LONGEST = 14  # operations in one expression
_WORDS = {
    "add": "total",
    "sub": "difference",
    "mul": "product",
    "div": "ratio",
    "idiv": "quotient",
    "rem": "remainder",
    "program_id": "pid",
    "arange": "lanes",
    "dot": "product",
    **dict.fromkeys(("lt", "le", "gt", "ge", "eq", "ne", "and", "or", "not"), "mask"),
}


def free_name(wish: str, taken: Iterable[str]) -> str:
    used = {*taken, *RESERVED}
    numbered = (f"{wish}_{n}" for n in itertools.count(2))
    first = f"{wish}_" if wish in RESERVED or is_helper(wish) else wish
    return next(name for name in itertools.chain([first], numbered) if name not in used)


class Names:
    """Decides which values of a body are written inline, and names the others."""

    def __init__(self, body: Block, wishes: dict[int, str], taken: Iterable[str]) -> None:
        self._wishes = wishes
        self._taken = {*taken, *RESERVED}
        self._holders: dict[str, Value] = {}
        self.defs = ir.defining_ops(body)
        self._uses = ir.use_counts(body)
        self._stops = {loop.high for loop in ir.find(body, ir.Loop)}
        self._indices = {index for op in ir.find(body, ir.RefAccess) for index in op.indices}
        self.inlined: set[Value] = set()
        self._choose_inlined(body)
        self._clock = itertools.count()
        self.start: dict[Op, int] = {}  # the position of each operation
        self.end: dict[Op, int] = {}
        self._last_use: dict[Value, int] = {}
        self._trace(body, [], {})

    def is_used(self, value: Value) -> bool:
        return value in self._uses

    def reserve(self, wish: str) -> str:
        """Return a name for something other than a value, which nothing else will take."""
        name = free_name(wish, (*self._taken, *self._holders, *self._wishes.values()))
        self._taken.add(name)
        return name

    def release(self, name: str) -> None:
        self._taken.remove(name)

    def assign(self, value: Value, position: int) -> str:
        if not self.is_used(value):
            return "_"
        busy = (n for n, held in self._holders.items() if self._last_use.get(held, 0) > position)
        wish = self._wishes.get(value.id)
        # A made-up name must not take one that the user needs later.
        others = () if wish else self._wishes.values()
        name = free_name(wish or self._describe(value), (*self._taken, *busy, *others))
        self._holders[name] = value
        return name

    def _describe(self, value: Value) -> str:
        op = self.defs.get(value)
        if op is None:
            return "tile" if value.shape else "trip" if "i" in self._wishes.values() else "i"
        if op.name_hint:
            return op.name_hint
        if isinstance(op, ir.MemoryOp) and op.parameter:
            return op.parameter.lower().removesuffix("_ptr") + (
                "_tile" if value.shape else "_value"
            )
        if isinstance(op, ir.If):  # as the tile that one side hands on, if that has a variable
            given = [block.yields[op.results.index(value)] for block in reversed(op.blocks)]
            held = (n for each in given for n, holder in self._holders.items() if holder == each)
            if name := next(held, None):
                return name
        if isinstance(op, ir.Reshape) and op.args[0] in self.inlined:
            return self._describe(op.args[0])
        if value in self._stops:
            return "stop"
        if value in self._indices and op.fn == "add":
            return "indices" if value.shape else "index"
        source = self._called(op.args[0]) if op.args else None
        source = "i" if source == "_" else source
        if source and op.fn == "cast":
            return f"{source}_{value.dtype}"
        if source and op.fn == "mul" and "int" in value.dtype and not value.shape:
            return (
                f"{source}_start"
                if ir.constant_of(op.args[1], self.defs) is not None
                else "product"
            )
        if isinstance(op, ir.Broadcast) and ir.constant_of(op.args[0], self.defs) == 0:
            return "zeros"
        word = _WORDS.get(op.name, op.noun)
        return f"{word}_value" if hasattr(builtins, word) or keyword.iskeyword(word) else word

    def _called(self, value: Value) -> str | None:
        """Return the user's name for a value, or else that of a loop's counter."""
        held = (name for name, holder in self._holders.items() if holder == value)
        return self._wishes.get(value.id) or (None if value in self.defs else next(held, None))

    def _choose_inlined(self, block: Block) -> None:
        """Inline each unnamed value that is used in one place, in its own block."""
        sizes: dict[Value, int] = {}
        used_at = {arg: i for i, op in enumerate(block.ops) for arg in op.args}
        used_at |= dict.fromkeys(block.yields, len(block.ops))
        effects = [0, *itertools.accumulate(map(ir.has_effect, block.ops))]
        reads: set[Value] = set()  # inlined expressions that hold a load
        for i, op in enumerate(block.ops):
            for inner in op.blocks:
                self._choose_inlined(inner)
            if len(op.results) != 1 or op.blocks or ir.has_effect(op):
                continue
            value = op.result
            size = 1 + sum(sizes.get(arg, 0) for arg in op.args)
            if isinstance(op, ir.Constant) or op.IS_VIEW:
                self.inlined.add(value)
            elif value.id in self._wishes:
                continue
            elif isinstance(op, ir.Expand) and op.args[0] not in self.inlined:
                self.inlined.add(value)
            elif self._uses[value] == 1 and value in used_at and size <= _LONGEST:
                if op.STATEFUL or reads.intersection(op.args):
                    if effects[used_at[value]] != effects[i]:
                        continue
                    reads.add(value)
                self.inlined.add(value)
                sizes[value] = size

    def _trace(self, block: Block, around: list[list[Value]], depths: dict[Value, int]) -> None:
        """Find each value's last use. One in a region lasts to its end, as Python's closures do."""

        def use(value: Value, position: int) -> None:
            if value in self.inlined:
                for arg in self.defs[value].args:
                    use(arg, position)
            elif depths[value] < len(around):
                around[depths[value]].append(value)
            else:
                self._last_use[value] = position

        depths.update(dict.fromkeys(block.params, len(around)))
        for op in block.ops:
            position = self.start[op] = next(self._clock)
            if not self.inlined.intersection(op.results):
                for arg in op.args:
                    use(arg, position)
            captured: list[Value] = []
            for inner in op.blocks:
                self._trace(inner, [*around, captured], depths)
            self.end[op] = next(self._clock)
            self._last_use.update(dict.fromkeys(captured, self.end[op]))
            depths.update(dict.fromkeys(op.results, len(around)))
        position = next(self._clock)
        for value in block.yields:
            use(value, position)
