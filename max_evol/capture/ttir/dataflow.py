"""Which values of a kernel flow into which, without passing through memory."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from max_evol.capture.ttir import access
from max_evol.capture.ttir.parse import Region, TtirOp, entry, walk

LOADS = ("tt.load", "tt.descriptor_load")


def edges(functions: dict[str, Region]) -> list[tuple[int, int]]:
    """Return each pair of a value and one that is made from it.

    A pointer counts as made from its base alone, and not from its offset.
    """
    ops = [op for region in functions.values() for op in walk(region)]
    regions = [*functions.values(), *(region for op in ops for region in op.regions)]
    flows = [flow for op in ops for flow in _flows(op, functions)]
    flows += [flow for region in regions for flow in _jumps(region)]
    return [pair for targets, origins in flows for pair in zip(origins, targets, strict=False)]


def closure(starts: Iterable[int], steps: Iterable[tuple[int, int]]) -> set[int]:
    """Return `starts`, and every value that a chain of steps leads to from them."""
    following: dict[int, set[int]] = defaultdict(set)
    for start, end in steps:
        following[start].add(end)
    reached = set(starts)
    pending = list(reached)
    while pending:
        new = following[pending.pop()] - reached
        reached |= new
        pending += new
    return reached


def _flows(op: TtirOp, functions: dict[str, Region]) -> Iterator[tuple[list[int], list[int]]]:
    """Yield pairs of lists: values, and where each may come from."""
    inner = [entry(region) for region in op.regions if region]
    if op.name == "scf.for":
        for origins in (op.operands[3:], inner[0].ops[-1].operands):
            yield from ((op.results, origins), (inner[0].arguments[1:], origins))
        yield inner[0].arguments[:1], op.operands[:1]
    elif op.name == "scf.if":
        yield from ((op.results, block.ops[-1].operands) for block in inner)
    elif op.name == "scf.while":
        test, body = inner
        yield from ((test.arguments, op.operands), (test.arguments, body.ops[-1].operands))
        yield from (
            (targets, test.ops[-1].operands[1:]) for targets in (op.results, body.arguments)
        )
    elif op.name == "tt.call":
        callee = functions[op.callee]
        yield entry(callee).arguments, op.operands
        yield from (
            (op.results, last.operands) for last in walk(callee) if last.name == "tt.return"
        )
    elif op.name not in (*LOADS, *access.WRITERS):
        yield from ((block.arguments, op.operands * 2) for block in inner)  # a combiner's pairs
        pairs = zip(op.operands, op.operand_types, strict=True)
        pointers = [operand for operand, kind in pairs if kind.pointer]
        yield from ((op.results, [origin] * len(op.results)) for origin in pointers or op.operands)


def _jumps(region: Region) -> Iterator[tuple[list[int], list[int]]]:
    for block in region.values():
        for label, operands in successors(block.ops[-1]):
            yield region[label].arguments, operands


def successors(op: TtirOp) -> list[tuple[str, list[int]]]:
    """Return the blocks that a terminator may jump to, each with its arguments."""
    if op.name != "cf.cond_br":
        return [(label, op.operands) for label in op.successors]
    split = 1 + op.integers("operandSegmentSizes")[1]
    return list(zip(op.successors, (op.operands[1:split], op.operands[split:]), strict=True))
