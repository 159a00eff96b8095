"""Runs a kernel's programs, a batch at a time. Those that branch apart run as separate groups."""

import functools
import math
from collections.abc import Callable

import numpy as np

from max_evol.capture.spec import refusal
from max_evol.capture.ttir import access, arithmetic, formats, libdevice, tiles
from max_evol.capture.ttir.coverage import CoverageRecorder
from max_evol.capture.ttir.dataflow import successors
from max_evol.capture.ttir.facts import TtirKernel
from max_evol.capture.ttir.memory import KernelFaultError, Memory
from max_evol.capture.ttir.parse import Region, TtirOp, Type, entry, walk
from max_evol.capture.ttir.races import RaceDetector
from max_evol.capture.ttir.state import AccessKind, Frame, Mode, Values, merge, take

# Work is counted in elements computed, not in seconds, so that a run can be replayed exactly.
MAX_WORK = 10**10
MAX_WHILE_TURNS = 100_000

_BATCH_ELEMENTS = 1 << 17
_WORK_PER_OPERATION = 4000  # what Python's overhead costs, in elements
_HANDLERS = arithmetic.HANDLERS | libdevice.HANDLERS | tiles.HANDLERS | access.HANDLERS
_LOOPS = ("scf.for", "scf.while")
_PROGRAM = -4  # a frame's key for the programs' flat ids. Those along the grid's axes are -1 to -3
_ENDS = ("cf.br", "cf.cond_br", "scf.yield", "scf.condition")
# Their results jump. A precise run rounds their operands, to take the decisions that the GPU does.
_STEPS = {"arith.cmpf", "arith.fptosi", "arith.fptoui", "math.floor", "math.ceil"}


class TtirEvaluator:
    """Runs one launch on `memory`, and adds what that costs to `work`."""

    def __init__(
        self,
        kernel: TtirKernel,
        memory: Memory,
        mode: Mode,
        budget: int,
        spent: int,
        coverage: CoverageRecorder | None = None,
        races: RaceDetector | None = None,
    ) -> None:
        self._coverage, self._races = coverage, races
        self._op = entry(kernel.body).ops[0]
        self.kernel, self.memory, self.mode, self.budget = kernel, memory, mode, budget
        self.work = spent
        self.count = 0
        self._grid = (1, 1, 1)
        self._frame = Frame(0)
        self._control: dict[str, Callable[..., Values]] = {
            "tt.get_program_id": lambda op, frame: [frame[-1 - op.integer("axis")]],
            "tt.get_num_programs": self._programs,
            "tt.call": self._call,
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
        }

    def run(self, grid: tuple[int, int, int], arguments: Values) -> None:
        """Run every program of the grid, or raise on a fault or past the budget."""
        self._refuse_unknown()
        self._grid = grid
        total, done, before = math.prod(grid), 0, self.work
        batch = 1 if self.kernel.waits else max(1, _BATCH_ELEMENTS // max(self.kernel.tile, 16))
        # The order of atomics changes a float sum in its last bits, which is no fault.
        backward = self.mode.contrary and not (
            self.kernel.waits or "atomic" in self.kernel.operations
        )
        starts = range(0, total, batch)
        with np.errstate(all="ignore"):
            kinds = entry(self.kernel.body).types
            arguments = [self._settle(*pair) for pair in zip(arguments, kinds, strict=True)]
            if self._coverage:
                self._coverage.start_launch()
            if self._races:
                self._races.start_launch([arguments[at].flat[0] for at in self.kernel.written])
            for start in reversed(starts) if backward else starts:
                programs = np.arange(start, min(start + batch, total))
                frame = Frame(len(programs))
                frame[_PROGRAM] = programs
                for axis, index in enumerate(np.unravel_index(programs, grid, order="F")):
                    frame[-1 - axis] = index.astype(np.int32)
                self._region(self.kernel.body, frame, arguments)
                done += len(programs)
                if self.work - before > self.budget // 100:  # enough to tell how the whole will go
                    self._afford(before + (self.work - before) * total // done)
        if self._races:
            self._races.finish_launch()

    def apply(self, region: Region, operands: Values) -> Values:
        """Run a region of scalar operations on each element of arrays of one shape."""
        shape, outer = operands[0].shape, self._frame
        frame = Frame(operands[0].size, outer)
        results = self._region(region, frame, [operand.reshape(-1) for operand in operands])
        self._frame = outer
        return [np.broadcast_to(result, frame.count).reshape(shape) for result in results]

    def accessing(self, addresses: np.ndarray, mask: np.ndarray, kind: AccessKind) -> None:
        """Report the lanes of the access that the current operation is about to make."""
        if self._coverage and (guard := self.kernel.guards.get(id(self._op))):
            self._coverage.access(guard, addresses, mask, self._frame)
        if self._races and kind != "atomic":
            self._races.access(self._op, kind == "store", addresses, mask, self._frame[_PROGRAM])

    def _record(self, op: TtirOp, operands: Values, frame: Frame) -> None:
        if self._coverage and op.name == "llvm.intr.assume" and not operands[0].all():
            self._coverage.false_assumptions.add(op.place)
        if self._coverage and (guard := self.kernel.guards.get(id(op))):
            self._coverage.operation(guard, op, operands, frame)

    def _record_passes(self, op: TtirOp, passes: np.ndarray) -> None:
        if self._coverage and (guard := self.kernel.guards.get(id(op))):
            self._coverage.loop(guard, passes)

    def _refuse_unknown(self) -> None:
        for op in (op for region in self.kernel.functions.values() for op in walk(region)):
            what = None
            if op.name in libdevice.HANDLERS and libdevice.find(op) is None:
                what = op.text("symbol") if "symbol" in op.attributes else "this inline assembly"
            elif not (op.name in _HANDLERS or op.name in self._control or _ends_a_block(op)):
                what = op.name
            for kind in op.types:
                what = what if kind.element in formats.STORAGE else f"the type {kind.element}"
            if what:
                message = f"{what} cannot be evaluated on the CPU: run this source on a GPU"
                raise refusal("unsupported", message, *(op.place or ()))

    def _afford(self, work: int) -> None:
        if work > self.budget:
            message = (
                f"{self.kernel.name} would take more than {self.budget:,} element operations, the "
                "limit for an example on the CPU: give small example inputs, and put the real "
                "sizes in get_bench_inputs() or --bench-input"
            )
            raise refusal("limit", message)

    def _region(self, region: Region, frame: Frame, arguments: Values, label: str = "") -> Values:
        block = region[label] if label else entry(region)
        while True:
            frame.update(zip(block.arguments, arguments, strict=True))
            *ops, last = block.ops
            for op in ops:
                self._execute(op, frame)
            if not last.successors:
                return [frame[operand] for operand in last.operands]
            targets = successors(last)
            test = frame[last.operands[0]] if len(targets) == 2 else np.ones(1, bool)
            self._record(last, [test], frame)
            if test.any() and not test.all():
                return self._fork(
                    test,
                    frame,
                    *(functools.partial(self._jump, region, *target) for target in targets),
                )
            label, operands = targets[0 if test.all() else 1]
            block, arguments = region[label], [frame[operand] for operand in operands]

    def _jump(self, region: Region, label: str, operands: list[int], frame: Frame) -> Values:
        return self._region(region, frame, [frame[operand] for operand in operands], label)

    def _execute(self, op: TtirOp, frame: Frame) -> None:
        operands = [frame[operand] for operand in op.operands]
        self._op, self._frame, self.count = op, frame, frame.count
        if op.name not in access.HANDLERS and op.name not in _LOOPS:  # those report for themselves
            self._record(op, operands, frame)
        try:
            if op.name in self._control:
                results = self._control[op.name](op, frame, *operands)
            else:
                results = self._compute(op, operands)
        except KernelFaultError as fault:
            raise refusal(fault.kind, f"{self.kernel.name} {fault}", *(op.place or ())) from None
        frame.update(zip(op.results, results, strict=True))

    def _compute(self, op: TtirOp, operands: Values) -> Values:
        if self.mode.precise and op.name in _STEPS:
            operands = [formats.rounded(x, op.operand_types[0].element) for x in operands]
        results = _HANDLERS[op.name](self, op, *operands)
        if not isinstance(results, list):
            results = [] if results is None else [results]
        self.work += _WORK_PER_OPERATION + max((x.size for x in results + operands), default=0)
        if op.name == "tt.dot":
            self.work += results[0].size * op.operand_types[0].shape[-1] // 32
        return [self._settle(*pair) for pair in zip(results, op.types, strict=True)]

    def _settle(self, value: np.ndarray, kind: Type) -> np.ndarray:
        """Round or wrap a result to its type."""
        if self.mode.flushed and kind.element == "f32" and value.dtype.kind == "f":
            value = np.where(np.abs(value) < np.finfo(np.float32).tiny, value * 0, value)
        if kind.pointer:
            return value.astype(np.int64, copy=False)
        if kind.element == "i1":
            return value if value.dtype == bool else (value & 1).astype(bool)
        if not self.mode.precise:
            value = value.astype(formats.STORAGE[kind.element], copy=False)
        return value.astype(formats.held(kind.element, self.mode.precise), copy=False)

    def _programs(self, op: TtirOp, frame: Frame) -> Values:
        return [np.array([self._grid[op.integer("axis")]], np.int32)]

    def _call(self, op: TtirOp, frame: Frame, *operands: np.ndarray) -> Values:
        callee = self.kernel.functions[op.callee]
        return self._region(callee, Frame(frame.count, frame), list(operands))

    def _fork(self, test: np.ndarray, frame: Frame, *arms: Callable[[Frame], Values]) -> Values:
        test = np.broadcast_to(test, frame.count)
        groups = zip((np.flatnonzero(test), np.flatnonzero(~test)), arms, strict=True)
        parts = [(members, arm(frame.subset(members))) for members, arm in groups if len(members)]
        return merge(frame.count, parts)

    def _if(self, op: TtirOp, frame: Frame, test: np.ndarray) -> Values:
        def arm(region: Region, group: Frame) -> Values:
            return self._region(region, group, []) if region else []

        return self._fork(test, frame, *(functools.partial(arm, region) for region in op.regions))

    def _for(self, op: TtirOp, frame: Frame, *operands: np.ndarray) -> Values:
        start, stop, step, *state = operands
        distance = stop.astype(np.int64) - start
        if ((step <= 0) & (distance > 0)).any():
            raise KernelFaultError("source", "has a loop whose step is not positive")
        turns = np.broadcast_to(np.maximum(-(-distance // np.maximum(step, 1)), 0), frame.count)
        self._record_passes(op, turns)
        self._afford(self.work + int(turns.max()) * _WORK_PER_OPERATION)
        everyone, done = np.arange(frame.count), 0
        for until in np.unique(turns[turns > 0]).tolist():
            members = np.flatnonzero(turns >= until)
            group = frame.subset(members)
            first, stride, *carried = (take(value, members) for value in (start, step, *state))
            for turn in range(done, until):
                carried = self._region(op.regions[0], group, [first + turn * stride, *carried])
                self._afford(self.work)
            state, done = merge(frame.count, [(everyone, state), (members, carried)]), until
        return state

    def _while(self, op: TtirOp, frame: Frame, *operands: np.ndarray) -> Values:
        state, members, group = list(operands), np.arange(frame.count), frame
        finished = []
        for turn in range(MAX_WHILE_TURNS):
            test, *state = self._region(op.regions[0], group, state)
            if not test.all():
                self._record_passes(op, np.array(turn))
                finished.append((members, state))
                if not test.any():
                    return merge(frame.count, finished)
                staying = np.flatnonzero(test)
                members, state = members[staying], [take(value, staying) for value in state]
                group = frame.subset(members)
            state = self._region(op.regions[1], group, state)
            self._afford(self.work)
        message = f"is still in a while loop after {MAX_WHILE_TURNS:,} turns, the limit on the CPU"
        raise KernelFaultError("limit", message)


def _ends_a_block(op: TtirOp) -> bool:
    return op.name in _ENDS or op.name.endswith(".return")
