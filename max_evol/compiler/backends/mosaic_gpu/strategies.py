"""How a kernel of whole tiles reaches memory: by TMA, by `cp.async`, or from each thread."""

from max_evol.compiler import ir
from max_evol.compiler.analysis.poly import Poly
from max_evol.compiler.backends.mosaic_gpu.alignment import starts_anywhere
from max_evol.compiler.backends.mosaic_gpu.gathers import lanes_obstacle, lower_lanes
from max_evol.compiler.backends.mosaic_gpu.row_copies import load_rows, rows_obstacle
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.backends.mosaic_gpu.tma_loads import load_element, load_tile, select
from max_evol.compiler.backends.mosaic_gpu.tma_stores import split_mask, store_element, store_tile
from max_evol.compiler.ir import Op, dtypes
from max_evol.compiler.memory.access_patterns import Pattern
from max_evol.compiler.memory.refs import Access
from max_evol.compiler.memory.strategies import Strategy

_ADDED = ("float32", "float16", "bfloat16", "int32", "uint32")  # by the copy engine
_ONLY_SUMS = "the only atomics on Mosaic GPU add a tile, and give no result"


def _element_obstacle(kernel: GpuKernel, access: Access) -> str | None:
    if access.pattern is not Pattern.SCALAR:
        return "it is more than one element"
    return _ONLY_SUMS if isinstance(access.op, ir.Atomic) else None


def tma_obstacle(kernel: GpuKernel, access: Access) -> str | None:
    op, ref, atoms = access.op, access.ref, kernel.indexing.atoms
    if ref in kernel.flat:
        return kernel.flat[ref]
    slices = [dim for dim in access.dims if dim.lanes]
    if isinstance(op, ir.Atomic):
        only_adds = (
            op.combiner == "add" and op.result.dtype in _ADDED and not kernel.uses[op.result]
        )
        if not (only_adds and slices and access.is_box):
            return _ONLY_SUMS
    if not access.is_box:
        return f"`{ref.name}` is gathered or strided, and copies move whole tiles"
    if len(slices) > 2 or access.pattern not in (Pattern.ALIGNED, Pattern.UNALIGNED):
        return f"a tile of `{ref.name}` must be one or two axes of adjacent elements"
    if ref.arg.dtype == "bool" or dtypes.BITS[ref.arg.dtype] == 64:
        return f"the Mosaic GPU target has no tiles of {ref.arg.dtype}"
    for dim in slices if op.mask else ():
        loaded = [Poly.atom(atom) for atom in dim.start.atoms if atoms[atom].loaded]
        if not atoms.prover.holds(dim.start, [*kernel.indexing.facts(op), *loaded]):
            return f"a tile of `{ref.name}` may start before its row does"
    if starts_anywhere(kernel, access):
        return f"a tile of `{ref.name}` may start off the 8 rows and 16 bytes that copies align to"
    is_masked = isinstance(op, ir.Store) and op.mask and kernel.indexing.axes(op.mask)
    if is_masked and split_mask(kernel, access) is None:
        return f"the store to `{ref.name}` is masked by more than the array's edges"
    return None


def _lanes_obstacle(kernel: GpuKernel, access: Access) -> str | None:
    return (lanes_obstacle if access.ref in kernel.flat else tma_obstacle)(kernel, access)


def _lower_element(kernel: GpuKernel, access: Access) -> None:
    (load_element if access.is_load else store_element)(kernel, access)


def _lower_tma(kernel: GpuKernel, access: Access) -> None:
    (load_tile if access.is_load else store_tile)(kernel, access)


STRATEGIES = (
    Strategy("direct access", _element_obstacle, _lower_element),
    Strategy("TMA through shared memory", tma_obstacle, _lower_tma),
    Strategy("cp.async by rows, through shared memory", rows_obstacle, load_rows),
    Strategy("straight to registers, lane by lane", _lanes_obstacle, lower_lanes),
)


def lower_other(kernel: GpuKernel, op: Op) -> None:
    """Guard the source's own selects as a load's are, and drop barriers: hazards have their own."""
    if op.fn == "select":
        select(kernel, op, op.args)
    elif not isinstance(op, ir.DebugBarrier):
        kernel.builder.ops.append(op)
