"""Reads MLIR's generic syntax, in which every operation has the same form."""

import functools
import itertools
import re
from collections import ChainMap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import triton

_LIBRARY = f"{Path(triton.__file__).parent}/"
_STRING = r'"(?:[^"\\]|\\.)*"'
_HEAD = re.compile(r'(?:(%[^\s:]+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(?:\[([^\]]*)\])?(.*)')
_TAIL = re.compile(r".* : \([^()]*\) -> (.*) loc\((.*)\)")
_LABEL = re.compile(r"(\^\w+)(.*)")
_ARGUMENT = re.compile(r"(%[^\s:]+): (.*?) loc\(")
_ATTRIBUTE = re.compile(rf"(\w+) = (@?{_STRING}|array<[^>]*>|dense<[^>]*>|[^\s,}}]+)")
_LOCATION = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_PLACE = re.compile(rf"({_STRING}):(\d+):(\d+)|(#loc\d*)")


@dataclass(frozen=True)
class Type:
    """The type of a value in Triton's IR: a scalar, a tile, a pointer or a window."""

    shape: tuple[int, ...]  # for a window, that of its block
    element: str  # as MLIR names it. For a pointer or a window, what it points to
    pointer: bool = False
    window: bool = False  # a block pointer or a tensor descriptor
    unsigned: bool = False  # only a descriptor's type has a sign


@dataclass
class TtirBlock:
    """A basic block. Values are numbered across the whole module."""

    arguments: list[int] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    ops: list["TtirOp"] = field(default_factory=list)


type Region = dict[str, TtirBlock]  # by label, the entry first


@dataclass
class TtirOp:
    """An operation of Triton's IR, with its attributes as the text that MLIR printed."""

    name: str
    operands: list[int]
    results: list[int]
    successors: list[str]
    attributes: dict[str, str]
    regions: list[Region] = field(default_factory=list)
    types: list[Type] = field(default_factory=list)
    operand_types: list[Type] = field(default_factory=list)
    place: tuple[str, int] | None = None  # the innermost line outside Triton's own library
    column: int = 0  # on that line
    from_library: bool = False  # part of one of Triton's own jit functions
    used: bool = False

    def integer(self, name: str) -> int:
        return int(self.attributes[name])

    def integers(self, name: str) -> list[int]:
        return [int(item) for item in re.findall(r" (-?\d+)", self.attributes.get(name, ""))]

    def text(self, name: str) -> str:
        return _unquote(self.attributes[name])

    @property
    def callee(self) -> str:
        """The name of the function that a call runs. MLIR quotes it only if it has to."""
        symbol = self.attributes["callee"].removeprefix("@")
        return _unquote(symbol) if symbol.startswith('"') else symbol


def parse(text: str) -> dict[str, Region]:
    """Return the body of each function, by name."""
    reader = _Reader(text)
    module = reader.op(next(reader.lines), ChainMap())
    used = {operand for op in walk(module.regions[0]) for operand in op.operands}
    for op in walk(module.regions[0]):
        op.used = not used.isdisjoint(op.results)
        op.operand_types = [reader.types[operand] for operand in op.operands]
    return {op.text("sym_name"): op.regions[0] for op in entry(module.regions[0]).ops}


def entry(region: Region) -> TtirBlock:
    """Return a region's first block."""
    return next(iter(region.values()))


def walk(region: Region) -> Iterator[TtirOp]:
    """Yield a region's operations, each before those nested in it."""
    for block in region.values():
        for op in block.ops:
            yield op
            for inner in op.regions:
                yield from walk(inner)


class _Reader:
    def __init__(self, text: str) -> None:
        self.locations = dict(_LOCATION.findall(text))
        self.lines = (line.strip() for line in text.split("\n") if line and line[0] != "#")
        self.types: dict[int, Type] = {}
        self.numbers = itertools.count()
        self.places = functools.cache(self._places)

    def op(self, line: str, scope: ChainMap[str, int]) -> TtirOp:
        head = _HEAD.fullmatch(line)
        if head is None:
            raise ValueError(f"cannot read Triton's IR: {line[:200]}")
        result, count, name, operands, successors, rest = head.groups()
        results = [f"{result}#{i}" for i in range(int(count))] if count else _items(result)
        op = TtirOp(
            name,
            [self._number(item, scope) for item in _items(operands)],
            [self._number(item, scope) for item in results],
            _items(successors),
            dict(_ATTRIBUTE.findall(rest)),
        )
        while rest.endswith("{"):
            # Sibling regions reuse names, so each has a scope of its own.
            region, rest = self._region(scope.new_child())
            op.regions.append(region)
        tail = _TAIL.fullmatch(rest)
        if tail is None:
            raise ValueError(f"cannot read Triton's IR: {rest[:200]}")
        op.types = [_type(item) for item in _items(tail[1].strip("()"))]
        places = self.places(tail[2])
        if own := [place for place in places if not place[0].startswith(_LIBRARY)]:
            op.place, op.column = own[0][:2], own[0][2]
            op.from_library = own[0] != places[0]
        self.types.update(zip(op.results, op.types, strict=True))
        return op

    def _region(self, scope: ChainMap[str, int]) -> tuple[Region, str]:
        region: Region = {}
        block = None
        while not (line := next(self.lines)).startswith("}"):
            if label := _LABEL.fullmatch(line):
                block = region[label[1]] = TtirBlock()
                for name, kind in _ARGUMENT.findall(label[2]):
                    block.arguments.append(self._number(name, scope))
                    block.types.append(_type(kind))
                self.types.update(zip(block.arguments, block.types, strict=True))
                continue
            if block is None:
                block = region["^bb0"] = TtirBlock()
            block.ops.append(self.op(line, scope))
        return region, line

    def _number(self, name: str, scope: ChainMap[str, int]) -> int:
        if name not in scope:
            scope[name] = next(self.numbers)
        return scope[name]

    def _places(self, location: str) -> list[tuple[str, int, int]]:
        """Return a location's file, line and column, and then those of its callers."""
        places = []
        for quoted, line, column, alias in _PLACE.findall(location):
            if alias:
                places += self.places(self.locations[alias])
            else:
                places.append((_unquote(quoted), int(line), int(column)))
        return places


def _items(text: str | None) -> list[str]:
    return text.split(", ") if text else []


def _unquote(text: str) -> str:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes.fromhex(match[1].decode()) if match[1] else match[2]

    return re.sub(rb"\\([0-9A-F]{2})|\\(.)", byte, text[1:-1].encode()).decode(errors="replace")


@functools.cache
def _type(text: str) -> Type:
    # Newer Triton leaves `tensor<>` out of a descriptor's type.
    if window := re.fullmatch(r"!tt\.(?:ptr|tensordesc)<tensor<(.*)>>|!tt\.tensordesc<(.*)>", text):
        block = _type(f"tensor<{window[1] or window[2]}>")
        element, unsigned = re.sub(r"^[su]i", "i", block.element), block.element.startswith("ui")
        return Type(block.shape, element, pointer=True, window=True, unsigned=unsigned)
    if tensor := re.fullmatch(r"tensor<((?:\d+x)*)(.*)>", text):
        inner = _type(tensor[2])
        shape = tuple(int(size) for size in tensor[1].split("x")[:-1])
        return Type(shape, inner.element, inner.pointer)
    if pointer := re.fullmatch(r"!tt\.ptr<(.*)>", text):
        return Type((), pointer[1], pointer=True)
    return Type((), text)
