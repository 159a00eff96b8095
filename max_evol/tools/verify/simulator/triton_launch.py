"""A `pallas_call` as the Triton back end runs it: unchecked addresses, unordered programs."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Literal

from max_evol.compat import jax_pallas
from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator import ptx, values
from max_evol.tools.verify.simulator.evaluate import HazardError, JaxprEvaluator, SimulatedCall
from max_evol.tools.verify.simulator.host import HostRef
from max_evol.tools.verify.simulator.memory import ATOMICS, GlobalBuffer, Grid, poison
from max_evol.tools.verify.simulator.plan import PrimitiveRule


@dataclass(frozen=True)
class _Block:
    buffer: GlobalBuffer
    starts: tuple[int, ...]
    sizes: tuple[int | None, ...]  # None where the dimension is squeezed
    masked: tuple[int, ...] = ()  # the axes past whose ends a load gives no data


def launch(eqn: Any, operands: Sequence[Any], run: SimulatedCall) -> list[np.ndarray]:
    """Run each program of a `pallas_call` in turn, and return the outputs."""
    return _Launch(eqn, run).execute(operands)


class _Launch:
    def __init__(self, eqn: Any, run: SimulatedCall) -> None:
        self._eqn, self._turn = eqn, run.turn
        self._mapping = eqn.params["grid_mapping"]
        self._grid = Grid(tuple(self._mapping.grid))
        self._ids: tuple[int, ...] = ()
        self._axes = [
            i for i in range(len(self._grid.shape)) if i not in self._mapping.vmapped_dims
        ]
        self._overread: HazardError | None = None
        rules: dict[str, PrimitiveRule] = {
            **values.MOVES,
            **values.ARITHMETIC,
            **_AS_LOWERED,
            "program_id": lambda eqn: self._ids[self._axes[eqn.params["axis"]]],
            "num_programs": lambda eqn: self._grid.shape[self._axes[eqn.params["axis"]]],
            "axis_index": self._axis_index,
            "get": lambda e, ref, *at: self._load(e, ref, e.params["tree"].unflatten(at)),
            "swap": lambda e, ref, x, *at: self._store(e, ref, e.params["tree"].unflatten(at), x),
            "masked_load": lambda e, *args: self._load(e, *e.params["args_tree"].unflatten(args)),
            "masked_swap": lambda e, *args: self._store(e, *e.params["args_tree"].unflatten(args)),
            "addupdate": self._add_update,
            "atomic_rmw": self._atomic_rmw,
            "atomic_cas": self._atomic_cas,
        }
        self._evaluator = JaxprEvaluator(rules, run)

    def execute(self, operands: Sequence[Any]) -> list[np.ndarray]:
        kernel, mappings = self._eqn.params["jaxpr"], self._mapping.block_mappings
        if any(isinstance(operand, HostRef) for operand in operands):
            raise HazardError("unchecked", "the simulator cannot pass a Ref to a pallas_call")
        aliases = {out: source for source, out in self._eqn.params["input_output_aliases"]}
        names = walk.ref_names(kernel, len(operands), len(self._eqn.outvars))
        buffers = [
            GlobalBuffer(names[i], operand, self._grid, writable=i in aliases.values())
            for i, operand in enumerate(operands)
        ]
        for i, out in enumerate(self._eqn.outvars):
            fresh = poison(out.aval.shape, out.aval.dtype, self._turn)
            name = names[len(buffers)]
            own = GlobalBuffer(name, fresh, self._grid, writable=True)
            buffers.append(buffers[aliases[i]] if i in aliases else own)
        for now, ids in enumerate(itertools.product(*map(range, self._grid.shape))):
            self._ids = ids
            self._grid.start(now)
            self._evaluator.run(kernel, list(map(self._block, buffers, mappings)))
        # A stray store says more than the stray load before it, so loads are reported last.
        if self._overread:
            raise self._overread
        return [buffer.data.reshape(buffer.shape) for buffer in buffers[len(operands) :]]

    def _block(self, buffer: GlobalBuffer, mapping: Any) -> _Block:
        ids = [np.asarray(i, np.int32) for i in self._ids]
        indices = self._evaluator.run(mapping.index_map_jaxpr, ids)
        dims = mapping.block_shape
        starts = [
            int(index) * (dim.block_size if isinstance(dim, pl.Blocked) else 1)
            for index, dim in zip(indices, dims, strict=True)
        ]
        sizes = tuple(getattr(dim, "block_size", None) for dim in dims)
        masked = _overhanging(dims, buffer.shape) if jax_pallas.OVERHANG_IS_MASKED else ()
        return _Block(buffer, tuple(starts), sizes, masked)

    def _axis_index(self, eqn: Any) -> int:
        return self._ids[self._axes[self._mapping.grid_names.index(eqn.params["axis_name"])]]

    def _load(self, eqn: Any, ref: _Block, at: Any, mask: Any = None, other: Any = None) -> Any:
        coordinates, offsets, live = _address(ref, at, mask)
        buffer = ref.buffer
        inside = live & (offsets >= 0) & (offsets < buffer.data.size)
        held = inside
        for axis in ref.masked:
            held = held & (coordinates[axis] >= 0) & (coordinates[axis] < buffer.shape[axis])
        if held.all():
            return buffer.load(offsets.reshape(-1)).reshape(offsets.shape)
        result = poison(offsets.shape, buffer.dtype, self._turn + self._grid.now)
        if other is not None:
            np.copyto(result, other, "unsafe", where=~live)
        result[held] = buffer.load(offsets[held])
        if not self._overread and (stray := live & ~inside).any():
            self._overread = self._stray(eqn, "reads", buffer, coordinates, stray)
        return result

    def _store(self, eqn: Any, ref: _Block, at: Any, value: Any, mask: Any = None) -> Any:
        offsets, live = self._for_writing(eqn, ref, at, mask)
        old = np.array(np.broadcast_to(value, live.shape), ref.buffer.dtype)
        new = old[live]
        if eqn.outvars[0] in self._used:
            old[live] = ref.buffer.load(offsets)
        ref.buffer.store(offsets, new)
        return old

    def _update(self, eqn: Any, ref: _Block, at: Any, value: Any, mask: Any, combine: Any) -> Any:
        offsets, live = self._for_writing(eqn, ref, at, mask)
        old = poison(live.shape, ref.buffer.dtype, self._turn)
        acquires = any(out in self._used for out in eqn.outvars)
        new = np.broadcast_to(value, live.shape)[live]
        old[live] = ref.buffer.update(offsets, new, combine, acquires=acquires)
        return old

    def _add_update(self, eqn: Any, ref: _Block, value: Any, *at: Any) -> None:
        self._update(eqn, ref, eqn.params["tree"].unflatten(at), value, None, np.add)

    def _atomic_rmw(self, eqn: Any, *args: Any) -> Any:
        ref, at, value, mask = eqn.params["args_tree"].unflatten(args)
        return self._update(eqn, ref, at, value, mask, ATOMICS[eqn.params["atomic_type"].value])

    def _atomic_cas(self, eqn: Any, ref: _Block, expected: Any, value: Any) -> Any:
        # The lowering takes the array's own address, whatever the block is.
        first = _Block(ref.buffer, (0,) * len(ref.starts), (None,) * len(ref.starts))
        return self._update(eqn, first, (), value, None, lambda x, y: np.where(x == expected, y, x))

    def _for_writing(self, eqn: Any, ref: _Block, at: Any, mask: Any) -> tuple[Any, Any]:
        coordinates, offsets, live = _address(ref, at, mask)
        for coordinate, size in zip(coordinates, ref.buffer.shape, strict=True):
            outside = (coordinate < 0) | (coordinate >= size)
            if outside.any() and (stray := live & outside).any():
                raise self._stray(eqn, "writes", ref.buffer, coordinates, stray)
        return offsets[live], live

    def _stray(
        self, eqn: Any, verb: str, buffer: GlobalBuffer, coordinates: Any, stray: Any
    ) -> Any:
        first = [int(np.broadcast_to(c, stray.shape)[stray][0]) for c in coordinates]
        message = (
            f"{self._grid.name(self._grid.now)} {verb} outside {buffer}, first at {first}."
            " A GPU does not clip an access as the interpreter does: it needs a mask"
        )
        return HazardError("out_of_bounds", message, eqn)

    @functools.cached_property
    def _used(self) -> set[Any]:
        eqns = list(walk.equations(self._eqn))
        atoms = [atom for eqn in eqns for atom in eqn.invars]
        atoms += [
            atom for eqn in eqns for inner in walk.inner_jaxprs(eqn) for atom in inner.outvars
        ]
        return {atom for atom in atoms if not isinstance(atom, Literal)}


def _overhanging(dims: Sequence[Any], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the axes that are not cut into whole blocks."""
    return tuple(
        axis
        for axis, (dim, size) in enumerate(zip(dims, shape, strict=True))
        if isinstance(dim, pl.Element) or size % getattr(dim, "block_size", 1)
    )


def _address(ref: _Block, at: Any, mask: Any) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """Return each lane's coordinates, flat offset and liveness, as the lowering has them."""
    whole = [pl.Slice(0, size) for size in ref.sizes if size is not None]
    indices = iter(at[0].indices if at else whole)
    shape = at[0].get_indexer_shape() if at else tuple(part.size for part in whole)
    sliced = remaining = len(shape) - (len(at[0].int_indexer_shape) if at else 0)
    coordinates = []
    for start, size in zip(ref.starts, ref.sizes, strict=True):
        index = 0 if size is None else next(indices)
        if isinstance(index, pl.Slice):
            remaining -= 1
            line = _offset(index.start) + np.arange(index.size) * index.stride
            coordinates.append(start + line.reshape(-1, *(1,) * remaining))
        else:
            lanes = _offset(index)
            coordinates.append(
                start + lanes.reshape(lanes.shape + (1,) * sliced * bool(lanes.ndim))
            )
    offsets: Any = np.zeros((), np.int64)
    for axis, coordinate in enumerate(coordinates):
        offsets = offsets + coordinate * math.prod(ref.buffer.shape[axis + 1 :])
    live = np.broadcast_to(True if mask is None else mask, shape)
    return coordinates, np.broadcast_to(offsets, shape), live


def _offset(index: Any) -> np.ndarray:
    """Wrap an index to the 32 bits of an offset. A narrower one is extended without its sign."""
    array = np.asarray(index)
    narrow = array.view(f"u{array.itemsize}") if array.itemsize < 4 else array.astype(np.int32)
    return narrow.astype(np.int64)


def _dot(eqn: Any, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    ((left,), (right,)), _ = eqn.params["dimension_numbers"]
    a, b = a.T if left == 0 else a, b.T if right == 1 else b
    precision = eqn.params["precision"]
    if precision is None or isinstance(precision, tuple):
        name = "F32" if precision and all(p.name == "HIGHEST" for p in precision) else "TF32"
    else:
        name = "F32" if "_X" in precision.name else precision.name.split("_")[0]
    if name in ("TF32", "DEFAULT"):
        a, b = values.to_tf32(a), values.to_tf32(b)
    elif narrow := {"F16": "float16", "BF16": "bfloat16"}.get(name):
        a, b = a.astype(narrow), b.astype(narrow)
    if eqn.outvars[0].aval.dtype != np.float16 and getattr(precision, "name", "") != "F16_F16_F16":
        return values.matmul(a, b)
    total = np.zeros((), np.float16)  # a float16 result is accumulated in float16
    for k in range(0, a.shape[1], 16):
        total = (total + values.matmul(a[:, k : k + 16], b[k : k + 16])).astype(np.float16)
    return total


def _multiple_of(eqn: Any, x: np.ndarray) -> np.ndarray:
    if x.ndim == 0 and int(x) % (factor := eqn.params["values"][0]):
        message = f"pl.multiple_of promises a multiple of {factor}, but the value is {x}"
        raise HazardError("out_of_bounds", message)
    return x


_AS_LOWERED: dict[str, PrimitiveRule] = {
    "max": values.pointwise(np.fmax),
    "min": values.pointwise(np.fmin),
    "clamp": values.pointwise(lambda low, x, high: np.fmin(np.fmax(low, x), high)),
    "reduce_max": values.reduction(np.fmax),
    "reduce_min": values.reduction(np.fmin),
    "dot_general": _dot,
    "multiple_of": _multiple_of,
    "elementwise_inline_asm": ptx.inline_asm,
    "debug_barrier": lambda _: (),
}
