"""Finds a kernel's guards: the operations that go one way or another by the values they meet."""

from dataclasses import dataclass
from typing import NamedTuple

from max_evol.capture.ttir import access, dataflow, formats, tiles
from max_evol.capture.ttir.parse import Region, TtirOp, entry, walk

TRUTH = ("true", "false")
OPERANDS = ("first operand", "second operand")
RANGE = ("below", "within", "above")
PASSES = ("no pass", "one pass", "many passes")
ORDER = ("less", "equal", "greater")
UNEQUAL, COLLISION = "unequal", "collision"
NEGATIVE = ("negative first operand", "negative second operand")
# Python and JAX round these another way below zero, or a port may take the operand as positive.
SIGNED = (
    *("arith.divsi", "arith.remsi", "arith.shrsi", "math.absi"),
    *("arith.fptosi", "arith.remf", "math.absf"),
)
# A comparison of loaded values steers the search for inputs. A verdict counts what it decides.
COMPARISON = "comparison"

_EXTREMES = {
    f"arith.{name[:3]}{suffix}": name
    for name in ("minimum", "maximum")
    for suffix in ("si", "ui", "numf", "imumf")
}
_EQUALITIES = {"arith.cmpi": (0, 1), "arith.cmpf": (1, 6, 8, 13)}  # by predicate
_ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
_MASK_POSITIONS = {"tt.load": 1, "tt.store": 2, "tt.atomic_rmw": 2}
_LANEWISE = (
    *("arith.", "math.", "tt.extern_elementwise", "tt.precise_", "tt.clampf", "tt.fp_to_fp"),
    *("tt.bitcast", "tt.broadcast", "tt.expand_dims"),
)

type LaneMask = tuple[int, tuple[int, ...]]  # a load's mask, and the axes since added to its tile


class Side(NamedTuple):
    """One way that a guard can go. It is the same in every specialisation of the kernel."""

    file: str
    line: int
    column: int
    guard: str  # "branch", "where", "mask", "minimum", "maximum", "clamp", "loop" or "atomic"
    name: str


@dataclass(frozen=True)
class Guard:
    """The sides of one operation, and what decides between them."""

    sides: dict[str, Side]  # by name
    loads: frozenset[str]  # "integer" and "float", if loaded values of that kind decide it
    lane_masks: tuple[LaneMask, ...]  # of those loads. A lane that is only padding reaches no side
    limits: tuple[int, ...]  # the operands, by position, that loaded values are held against
    # The format that a compared float was widened from, which may not hold the limit.
    narrow: str | None = None


def find_guards(functions: dict[str, Region]) -> dict[int, Guard]:
    """Return the guards that the user wrote, by the `id` of their operations."""
    finder = _GuardFinder(functions)
    # The evaluator does not run a reduction's region if that is a single operation.
    simple = (op for op in finder.ops if op.name == "tt.reduce" and tiles.combiner(op))
    skipped = {id(inner) for op in simple for inner in walk(op.regions[0])}
    own = (op for op in finder.ops if not (op.from_library or id(op) in skipped))
    return {id(op): guard for op in own if (guard := finder.guard(op))}


class _GuardFinder:
    def __init__(self, functions: dict[str, Region]) -> None:
        self.ops = [op for region in functions.values() for op in walk(region)]
        self._made = {result: op for op in self.ops for result in op.results}
        edges = dataflow.edges(functions)
        starts: dict[str, list[int]] = {"integer": [], "float": []}
        for op in self.ops:
            if op.name in (*dataflow.LOADS, *access.WRITERS) and op.results:
                kind = "float" if op.types[0].element in formats.FLOATS else "integer"
                starts[kind] += op.results
        self._loaded = {kind: dataflow.closure(values, edges) for kind, values in starts.items()}
        ids = (op.results[0] for op in self.ops if op.name == "tt.get_program_id")
        self._by_program = dataflow.closure(ids, edges)
        places = (value for op in self.ops for value in _addressing(op))
        self._addressing = dataflow.closure(places, ((to, origin) for origin, to in edges))

    def guard(self, op: TtirOp) -> Guard | None:
        names, tested = self._sides(op)
        if not (names and op.place):
            return None
        sides = {name: Side(*op.place, op.column, guard, name) for name, guard in names.items()}
        loads = self._loads(tested) | ({"integer"} if op.name in _ATOMICS else set())
        compares = op.name in (*_EXTREMES, *_EQUALITIES, "tt.clampf") and loads
        limits = (at for at, value in enumerate(tested) if compares and not self._loads([value]))
        made = (self._made[value] for value in tested if value in self._made)
        narrow = next((m.operand_types[0].element for m in made if m.name == "arith.extf"), None)
        return Guard(sides, loads, self._lane_masks(tested), tuple(limits), narrow)

    def _sides(self, op: TtirOp) -> tuple[dict[str, str], list[int]]:
        """Return the kind of guard by the name of each side, and the values that decide."""
        if op.name in ("scf.if", "cf.cond_br", "arith.select"):
            guard = "where" if op.name == "arith.select" else "branch"
            return dict.fromkeys(TRUTH, guard), op.operands[:1]
        if op.name in _EXTREMES:
            return dict.fromkeys(OPERANDS, _EXTREMES[op.name]), op.operands
        if op.name == "tt.clampf":
            return dict.fromkeys(RANGE, "clamp"), op.operands
        if op.name in _EQUALITIES and self._loads(op.operands):
            equality = op.integer("predicate") in _EQUALITIES[op.name]
            return dict.fromkeys(("equal", UNEQUAL) if equality else ORDER, COMPARISON), op.operands
        if op.name in SIGNED and op.results[0] not in self._addressing:
            kind = "float" if op.operand_types[0].element in formats.FLOATS else "integer"
            pairs = zip(NEGATIVE, op.operands[: 1 if "shr" in op.name else 2], strict=False)
            loaded = (name for name, value in pairs if kind in self._loads([value]))
            return dict.fromkeys(loaded, COMPARISON), op.operands
        if op.name == "scf.while":
            test = entry(op.regions[0]).ops[-1]
            return dict.fromkeys(PASSES, "loop"), test.operands[:1]
        if op.name == "scf.for":
            return dict.fromkeys(self._passes(op.operands[:3]), "loop"), op.operands[:3]
        if op.name in (*dataflow.LOADS, *access.WRITERS):
            mask = [value for value in _mask(op) if not self._is_constant(value)]
            bounded = op.name.startswith("tt.descriptor") or op.integers("boundaryCheck")
            names = dict.fromkeys(TRUTH if mask or bounded else (), "mask")
            return names | ({COLLISION: "atomic"} if op.name in _ATOMICS else {}), mask
        return {}, []

    def _passes(self, bounds: list[int]) -> tuple[str, ...]:
        """Return a loop's sides. Bounds that are sizes alone give no pass only for empty inputs."""
        if self._loads(bounds) or self._by_program.intersection(bounds):
            return PASSES
        return () if all(map(self._is_constant, bounds)) else PASSES[1:]

    def _is_constant(self, value: int) -> bool:
        return value in self._made and self._made[value].name == "arith.constant"

    def _loads(self, values: list[int]) -> frozenset[str]:
        return frozenset(kind for kind, found in self._loaded.items() if found.intersection(values))

    def _lane_masks(self, values: list[int]) -> tuple[LaneMask, ...]:
        pending: list[LaneMask] = [(value, ()) for value in values]
        seen, masks = set(pending), set[LaneMask]()
        while pending:
            value, axes = pending.pop()
            op = self._made.get(value)
            if op is None or not self._loads([value]):
                continue
            if op.name == "tt.load":
                masks.update((mask, axes) for mask in _mask(op))
            elif op.name.startswith(_LANEWISE):
                axes = (op.integer("axis"), *axes) if op.name == "tt.expand_dims" else axes
                pairs = zip(op.operands, op.operand_types, strict=True)
                rank = len(op.types[0].shape) - (op.name == "tt.expand_dims")
                new = {(operand, axes) for operand, kind in pairs if len(kind.shape) == rank} - seen
                seen |= new
                pending += new
        return tuple(sorted(masks))


def _addressing(op: TtirOp) -> list[int]:
    """Return the operands that say where an access goes, or how far a loop runs."""
    if op.name in ("tt.addptr", "tt.advance", "tt.make_tensor_ptr", "tt.descriptor_load"):
        return op.operands[1:]
    return op.operands[:3] if op.name == "scf.for" else _mask(op)


def _mask(op: TtirOp) -> list[int]:
    """Return an access's mask, in a list that is empty if it has none."""
    at = _MASK_POSITIONS.get(op.name, len(op.operands))
    return op.operands[at : at + 1]
