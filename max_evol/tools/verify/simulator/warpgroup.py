"""What one warpgroup of a Mosaic GPU kernel can do."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from max_evol.compat import jax_pallas
from max_evol.compat.jax_core import primitive_name
from max_evol.tools.verify.simulator import values
from max_evol.tools.verify.simulator.block import (
    Barrier,
    Clock,
    ReductionScratch,
    RegisterBuffer,
    Scheduler,
    SharedAccess,
    SharedBuffer,
)
from max_evol.tools.verify.simulator.cluster import Cluster, CollectiveCopy
from max_evol.tools.verify.simulator.evaluate import HazardError, JaxprEvaluator, SimulatedCall
from max_evol.tools.verify.simulator.memory import ATOMICS, GlobalBuffer, poison
from max_evol.tools.verify.simulator.pending_copies import THREADS, PendingCopies
from max_evol.tools.verify.simulator.plan import PrimitiveRule
from max_evol.tools.verify.simulator.views import OUTSIDE, RefView

_NO_EFFECT = "set_max_registers async_prefetch print_layout delay griddepcontrol_wait"


@dataclass(frozen=True)
class SimulatedRef:
    """A kernel's ref: some memory, and the part of it that the ref covers."""

    memory: Any  # a GlobalBuffer, a SharedBuffer, or a list of barriers
    view: RefView

    @classmethod
    def to(cls, memory: Any, shape: tuple[int, ...] | None = None) -> "SimulatedRef":
        shape = memory.shape if shape is None else shape
        return cls(memory, RefView.whole(np.arange(math.prod(shape)).reshape(shape)))

    def at(self, tree: Any, leaves: Iterator[Any]) -> "SimulatedRef":
        """Apply the transforms in `tree`, taking their operands from `leaves`."""
        taken = [next(leaves) for _ in range(tree.num_leaves)] if tree else []
        return self.through(tree.unflatten(taken) if tree else ())

    def through(self, transforms: Sequence[Any]) -> "SimulatedRef":
        return SimulatedRef(self.memory, self.view.through(transforms))

    def allocated_with(self, transforms: Sequence[Any]) -> "SimulatedRef":
        return SimulatedRef(self.memory, self.view.allocated_with(transforms))

    def offsets(self, verb: str) -> np.ndarray:
        """Return the ref's flat offsets, or raise if it reaches outside its memory."""
        offsets = self.view.offsets()
        if (offsets == OUTSIDE).any():
            name = "an array of barriers" if isinstance(self.memory, list) else self.memory
            raise HazardError("out_of_bounds", f"{verb} {self.view}, which is outside {name}")
        return offsets


@dataclass
class BlockProgram:
    """One block of the grid, and the state that its warpgroups share."""

    mesh: Any
    ids: tuple[int, ...]
    scheduler: Scheduler
    cluster: Cluster
    partners: list["BlockProgram"]  # every block of the cluster, by rank
    shared: list[SharedBuffer] = field(default_factory=list)
    pending_copies: PendingCopies = field(default_factory=PendingCopies)
    collective: dict[tuple[int, int], list[SimulatedRef]] = field(default_factory=dict)
    row_barriers: dict[SharedBuffer, list[Any]] = field(default_factory=dict)  # of inline code
    scratch: SharedBuffer = field(default_factory=ReductionScratch)
    takes_any_shape: bool = False  # its copies are those of `_tile_kernel`


class Warpgroup:
    """Runs a kernel as one warpgroup, with a vector clock of what it has waited for."""

    def __init__(
        self, number: int, per_block: int, run: SimulatedCall, run_inline: Callable[..., Any]
    ) -> None:
        """`number` counts through all the blocks of a cluster."""
        self._number, self._run, self._turn = number, run, run.turn
        self.rank, self._index = divmod(number, per_block)
        self.name = f"warpgroup {self._index}" + f" of block {self.rank}" * (self.rank > 0)
        self._wgmmas, self._stores = (number, "wgmmas"), (number, "stores")
        self._landings = number, "landings"  # a store has read its source well before it lands
        self.clock: Clock = Counter()
        self._issued: Counter[Any] = Counter()
        rules: dict[str, PrimitiveRule] = {
            **values.MOVES,
            **values.ARITHMETIC,
            **dict.fromkeys(
                (n for n in values.ARITHMETIC if n.startswith("reduce_")), self._reduce
            ),
            **dict.fromkeys(_NO_EFFECT.split(), lambda *_: ()),
            **dict.fromkeys(("get", "load"), self._get),
            "swap": self._swap,
            "mgpu_atomic_store": self._atomic,
            "axis_index": self._axis_index,
            "program_id": lambda eqn: self.program.ids[eqn.params["axis"]],
            "run_scoped": self._run_scoped,
            "run_state": self._run_state,
            "copy_gmem_to_smem": self._copy_in,
            "copy_smem_to_gmem": self._copy_out,
            "commit_group": lambda _: self._issued.update([self._stores]),
            "commit_smem": self._commit_smem,
            "wait_smem_to_gmem": self._wait_for_stores,
            "barrier_arrive": self._barrier_arrive,
            "barrier_wait": self._barrier_wait,
            "wgmma_ref": self._wgmma,
            "wgmma_wait": lambda eqn: self._drain(self._wgmmas, eqn.params["n"]),
            "wgmma_accumulator_deref": self._deref,
            "wgmma_accumulator_store": self._store_accumulator,
            "inline_mgpu": functools.partial(run_inline, self),
        }
        self._evaluator = JaxprEvaluator(rules, run)

    def execute(self, program: BlockProgram, kernel: Any, refs: Sequence[SimulatedRef]) -> None:
        self.program = program
        self.clock, self._issued = Counter({self._number: 1}), Counter()
        self._synchronised = 0  # the epoch up to which all of its threads are known to have come
        self._outermost = next((e for e in kernel.eqns if primitive_name(e) == "run_scoped"), None)
        self._evaluator.run(kernel, refs)

    def _axis_index(self, eqn: Any) -> int:
        names = list(self.program.mesh.shape)
        return (*self.program.ids, self._index)[names.index(eqn.params["axis_name"])]

    def _reduce(self, eqn: Any, x: np.ndarray) -> Any:
        """Rows lie in different warps. Mosaic gives all warpgroups one buffer to combine them."""
        if 0 in eqn.params.get("axes", ()):
            self.program.scratch.touch(np.zeros(1, int), self._access(writes=True), self.clock)
        return values.ARITHMETIC[primitive_name(eqn)](eqn, x)

    def _run_scoped(self, eqn: Any, *constants: Any) -> list[Any]:
        body = eqn.params["jaxpr"]
        avals = [variable.aval for variable in body.all_invars[len(constants) :]]
        # The warpgroups meet at the same allocation, however far apart they are in time.
        self._issued[id(eqn)] += 1
        key = (id(eqn), self._issued[id(eqn)])
        program, layouts = self.program, list(zip(avals, eqn.params["ref_transforms"], strict=True))

        def allocate(rank: int) -> list[SimulatedRef]:
            return [self._allocate(rank, aval).allocated_with(each) for aval, each in layouts]

        if eqn is self._outermost and key not in program.collective and program.partners[1:]:
            # The kernel's own scratch is there in every block before any of them starts.
            for rank, partner in enumerate(program.partners):
                partner.collective[key] = allocate(rank)
            for same in zip(*(each.collective[key] for each in program.partners), strict=True):
                program.cluster.link([ref.memory for ref in same])
        refs = program.collective.get(key) or allocate(self.rank)
        if eqn.params["collective_axes"]:
            program.collective[key] = refs
        own = [
            self._allocate(self.rank, aval) if _in_registers(aval) else ref
            for aval, ref in zip(avals, refs, strict=True)
        ]
        return self._evaluator.run(body, [*constants, *own])

    def _allocate(self, rank: int, aval: Any) -> SimulatedRef:
        kind, program = type(aval.dtype).__name__, self.program.partners[rank]
        if kind == "BarrierType" or (
            kind == "ClusterBarrierType" and not aval.dtype.leader_tracked
        ):
            lines = getattr(aval.dtype, "collective_axes", ())
            blocks = tuple({peer for axes in lines for peer in program.cluster.peers(rank, axes)})
            arrivals = aval.dtype.num_arrivals * (len(blocks) or 1)
            barriers = [Barrier(arrivals, blocks) for _ in range(math.prod(aval.shape))]
            return SimulatedRef.to(barriers, aval.shape)
        if _in_registers(aval):
            return SimulatedRef.to(RegisterBuffer(np.zeros(aval.shape, aval.dtype)))
        if type(aval).__name__ != "AbstractRef" or not isinstance(aval.dtype, np.dtype):
            raise HazardError("unchecked", f"the simulator cannot allocate a {aval}")
        program.shared.append(SharedBuffer(poison(aval.shape, aval.dtype, self._turn)))
        return SimulatedRef.to(program.shared[-1])

    def _run_state(self, eqn: Any, *initial: Any) -> list[Any]:
        if not all(eqn.params["is_initialized"]):
            raise HazardError("unchecked", "the simulator needs initial values for `run_state`")
        refs = [
            x if isinstance(x, SimulatedRef) else SimulatedRef.to(RegisterBuffer(x))
            for x in initial
        ]
        self._evaluator.run(eqn.params["jaxpr"], refs)
        self._drain(self._wgmmas, 0)
        return [x if x is ref else self._read(ref) for x, ref in zip(initial, refs, strict=True)]

    def _access(self, *, writes: bool) -> SharedAccess:
        epoch = self.clock[self._number]
        return SharedAccess(self._number, epoch, self.name, writes, False)

    def _read(self, ref: SimulatedRef, access: SharedAccess | None = None) -> np.ndarray:
        offsets = ref.offsets("reads")
        if isinstance(ref.memory, GlobalBuffer):
            return self._load(ref.memory, offsets.reshape(-1)).reshape(offsets.shape)
        ref.memory.touch(offsets, access or self._access(writes=False), self.clock)
        return ref.memory.data[offsets]

    def write(
        self, ref: SimulatedRef, value: np.ndarray, access: SharedAccess | None = None
    ) -> None:
        offsets = ref.offsets("writes")
        value = np.broadcast_to(value, offsets.shape)
        if isinstance(ref.memory, GlobalBuffer):
            self._store(ref.memory, offsets.reshape(-1), value.reshape(-1))
        else:
            ref.memory.touch(offsets, access or self._access(writes=True), self.clock)
            ref.memory.data[offsets] = value

    def _load(self, buffer: GlobalBuffer, offsets: np.ndarray) -> np.ndarray:
        self.program.pending_copies.require_landed(buffer, offsets, "reads", self.clock)
        return buffer.load(offsets)

    def _store(self, buffer: GlobalBuffer, offsets: np.ndarray, tile: np.ndarray) -> np.ndarray:
        """Write to global memory, and return the offsets that have changed."""
        changed = buffer.store(offsets, tile)
        self.program.pending_copies.require_landed(buffer, changed, "writes", self.clock)
        return changed

    def scatter(self, buffer: GlobalBuffer, offsets: np.ndarray, tile: np.ndarray) -> None:
        changed = self._store(buffer, offsets, tile)
        self.program.pending_copies.add(buffer, changed, THREADS, 1, adds=False)

    def _update(
        self, buffer: GlobalBuffer, offsets: np.ndarray, tile: np.ndarray, how: str
    ) -> None:
        self.program.pending_copies.require_landed(buffer, offsets, "updates", self.clock)
        buffer.update(offsets, tile, ATOMICS[how], acquires=False)

    def _get(self, eqn: Any, ref: SimulatedRef, *leaves: Any) -> np.ndarray:
        return self._read(ref.at(eqn.params["tree"], iter(leaves)))

    def _swap(self, eqn: Any, ref: SimulatedRef, value: np.ndarray, *leaves: Any) -> np.ndarray:
        ref = ref.at(eqn.params["tree"], iter(leaves))
        old = ref.memory.data[ref.offsets("writes")]
        self.write(ref, value)
        return old

    def _atomic(self, eqn: Any, *args: Any) -> None:
        whole, transforms, value = eqn.params["args_tree"].unflatten(args)
        ref = whole.through(transforms)
        if not isinstance(ref.memory, GlobalBuffer):
            raise HazardError("unchecked", "the simulator has no atomics in shared memory")
        offsets = ref.offsets("writes")
        lanes = np.broadcast_to(value, offsets.shape).reshape(-1)
        self._update(ref.memory, offsets.reshape(-1), lanes, eqn.params["atomic_type"].name.lower())

    def _check_copy(self, in_global: SimulatedRef, in_shared: SimulatedRef) -> None:
        tiling, size = in_shared.view.tiling, in_global.memory.dtype.itemsize
        in_global.view.check_copy(tiling, size, any_shape=self.program.takes_any_shape)

    def _copy_in(self, eqn: Any, source: SimulatedRef, target: SimulatedRef, *rest: Any) -> None:
        params, leaves = eqn.params, iter(rest)
        if params["leader_tracked"] is not None or not params["has_barrier"]:
            raise HazardError("unchecked", "the simulator needs a barrier in each copy's own block")
        barriers = next(leaves)
        source = source.at(params["src_transforms_treedef"], leaves)
        target = target.at(params["dst_transforms_treedef"], leaves)
        barrier = _barrier(barriers.at(params["barrier_transforms_treedef"], leaves))
        if barrier.blocks:
            raise HazardError(
                "unchecked", "the simulator has no copy that signals a cluster barrier"
            )
        if next(leaves, True):
            self._run.copies += 1
            self._check_copy(source, target)
            mode = "ZEROS" if params["oob_mode"] is None else params["oob_mode"].name
            # A plain copy stops at the array's end, which must then fall on 16 bytes.
            stops = self.program.takes_any_shape or source.memory.data.nbytes % 16 == 0
            stops |= _is_tiled_copy(source, target)
            clips = mode == "ZEROS" or (mode == "UNDEFINED" and stops)
            offsets = source.view.offsets() if clips else source.offsets("copies from")
            inside, dtype = offsets != OUTSIDE, source.memory.dtype
            tile = np.zeros(offsets.shape, dtype)
            if mode != "ZEROS":
                tile = poison(offsets.shape, dtype, self._turn)
            tile[inside] = self._load(source.memory, offsets[inside])
            cluster = self.program.cluster
            if (peers := cluster.peers(self.rank, tuple(params["collective_axes"] or ())))[1:]:
                places = source.memory, offsets, target.memory, target.offsets("writes")
                copy = CollectiveCopy(*places, tile, barrier, self.clock.copy())
                self.clock[self._number] += 1
                cluster.multicast(self.rank, peers, copy)
                return
            access = SharedAccess(barrier, len(barrier.phases) + 1, "a copy from GMEM", True, True)
            self.write(target, tile, access)
        elif not jax_pallas.SKIPPED_COPY_ARRIVES:
            return
        self.arrive(barrier)

    def _copy_out(self, eqn: Any, source: SimulatedRef, target: SimulatedRef, *rest: Any) -> None:
        params, leaves = eqn.params, iter(rest)
        source = source.at(params["src_transforms_treedef"], leaves)
        target = target.at(params["dst_transforms_treedef"], leaves)
        if next(leaves, True):
            self._run.copies += 1
            self._check_copy(target, source)
            epoch = self._issued[self._stores] + 1
            tile = self._read(
                source, SharedAccess(self._stores, epoch, "a copy to GMEM", False, True)
            )
            reduction = params["reduction_op"]
            clips = reduction or _is_tiled_copy(target, source)
            verb = "a contiguous copy without a swizzle is not clipped, and this one writes"
            offsets = target.view.offsets() if clips else target.offsets(verb)
            inside = offsets != OUTSIDE
            if not reduction:
                changed = self._store(target.memory, offsets[inside], tile[inside])
            elif reduction in ATOMICS:
                changed = offsets[inside]
                self._update(target.memory, changed, tile[inside], reduction)
            else:
                raise HazardError("unchecked", f"the simulator cannot reduce by {reduction!r}")
            self.program.pending_copies.add(
                target.memory, changed, self._landings, epoch, adds=bool(reduction)
            )
        self._issued[self._stores] += params["commit_group"]

    def _wait_for_stores(self, eqn: Any) -> None:
        self._drain(self._stores, eqn.params["n"])
        if not eqn.params["wait_read_only"]:
            landed = self._issued[self._stores] - eqn.params["n"]
            self.clock[self._landings] = max(self.clock[self._landings], landed)

    def _commit_smem(self, _: Any) -> None:
        for access in (access for shared in self.program.shared for access in shared.history):
            access.fenced |= self.clock[access.agent] >= access.epoch
        self._synchronised = self.clock[self._number]
        self.clock[self._number] += 1

    def _drain(self, queue: Any, left: int) -> None:
        self.clock[queue] = max(self.clock[queue], self._issued[queue] - left)

    def arrive(self, barrier: Barrier) -> None:
        if barrier.blocks:
            # One thread arrives for the warpgroup, and does not wait for the others to finish.
            clock = self.clock.copy()
            clock[self._number] = self._synchronised
            self.program.cluster.arrive(self.rank, barrier, clock)
        else:
            barrier.arrive(self.clock)
        self.clock[self._number] += 1

    def _barrier_arrive(self, eqn: Any, barriers: SimulatedRef, *rest: Any) -> None:
        leaves = iter(rest)
        barrier = _barrier(barriers.at(eqn.params["transforms_treedef"], leaves))
        if next(leaves, True):
            self.arrive(barrier)

    def _barrier_wait(self, eqn: Any, barriers: SimulatedRef, *leaves: Any) -> None:
        self.wait(_barrier(barriers.at(eqn.params["transforms_treedef"], iter(leaves))))

    def wait(self, barrier: Barrier) -> None:
        phase = barrier.awaited[self._number]
        self.program.scheduler.wait(self._number, lambda: len(barrier.phases) > phase)
        if len(barrier.phases) > phase + 1:
            message = f"a barrier can complete twice before {self.name} waits on it"
            raise HazardError("race", message)
        self.clock |= barrier.phases[phase]
        self._synchronised = max(self._synchronised, barrier.phases[phase][self._number])
        barrier.awaited[self._number] += 1

    def _wgmma(
        self, eqn: Any, accumulator: SimulatedRef, a: Any, b: SimulatedRef, *rest: Any
    ) -> None:
        leaves = iter(rest)
        accumulator = accumulator.at(eqn.params["acc_transforms_tree"], leaves)
        self._issued[self._wgmmas] += 1

        def access(*, writes: bool) -> SharedAccess:
            return SharedAccess(self._wgmmas, self._issued[self._wgmmas], "a wgmma", writes, True)

        operands = []
        for operand, tree in ((a, "a_transforms_tree"), (b, "b_transforms_tree")):
            if isinstance(operand, SimulatedRef):
                operand = self._read(operand.at(eqn.params[tree], leaves), access(writes=False))
            operands.append(values.to_tf32(operand))
        total = self._read(accumulator, access(writes=False)) + values.matmul(*operands)
        self.write(accumulator, total, access(writes=True))

    def _deref(self, eqn: Any, accumulator: SimulatedRef) -> np.ndarray:
        if eqn.params["wait_n"] is not None:
            self._drain(self._wgmmas, eqn.params["wait_n"])
        return self._read(accumulator)

    def _store_accumulator(
        self, _: Any, accumulator: SimulatedRef, value: np.ndarray
    ) -> np.ndarray:
        self.write(accumulator, value)  # Mosaic only fences here, and waits for no wgmma
        return value


def _in_registers(aval: Any) -> bool:
    return type(aval).__name__ == "WGMMAAbstractAccumulatorRef"


def _barrier(ref: SimulatedRef) -> Barrier:
    return ref.memory[int(ref.offsets("uses").reshape(-1)[0])]


def _is_tiled_copy(in_global: SimulatedRef, in_shared: SimulatedRef) -> bool:
    """Return whether a copy surely goes by tiles, since only such a one knows the bounds.

    An inferred swizzle cannot be seen here, nor relied on.
    """
    return in_shared.view.swizzled or not in_global.view.contiguous
