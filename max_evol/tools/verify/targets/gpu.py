"""Mosaic GPU."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import Literal

from max_evol.compat.jax_core import primitive_name
from max_evol.compat.jax_mlir import MOSAIC_GPU_CALL
from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator import mosaic_launch
from max_evol.tools.verify.targets import TargetChecks, compute_capability, wgmma


def _miscompiled(kernel: Any) -> Iterator[tuple[str, Any]]:
    """Yield the operations that Mosaic lowers to something else, without a word."""
    semantics = getattr(kernel.params.get("compiler_params"), "lowering_semantics", None)
    by_lane = getattr(semantics, "name", "") == "Lane"
    makers = {out: eqn for eqn in walk.equations(kernel) for out in eqn.outvars}
    for eqn in walk.live_within(kernel):
        name = eqn.primitive.name
        if name == "optimization_barrier" and any(_is_permuted(x, makers) for x in eqn.invars):
            yield "`optimization_barrier` permutes a tile of under 32 bits: cast it first", eqn
        if name == "bitcast_convert_type" and by_lane:
            kinds = {atom.aval.dtype.kind for atom in (*eqn.invars, *eqn.outvars)}
            if kinds == {"i", "u"}:
                yield "with Lane semantics, a bit cast keeps its operand's sign: use `astype`", eqn


def _is_permuted(tile: Any, makers: dict[Any, Any]) -> bool:
    """Whether it is narrow, and not known to have the layout of a product, which is safe."""
    shape, pending, seen = tile.aval.shape, [tile], set()
    if not shape or tile.aval.dtype.itemsize >= 4 or tile.aval.dtype.kind == "b":
        return False
    while pending:
        eqn = makers.get(pending.pop())
        if eqn is None or id(eqn) in seen or eqn.primitive.name == "layout_cast":
            continue
        seen.add(id(eqn))
        within = walk.equations(eqn)
        if any(primitive_name(each) == "wgmma_accumulator_deref" for each in within):
            return False
        pending += [x for x in eqn.invars if x.aval.shape == shape and not isinstance(x, Literal)]
    return True


BACKEND = TargetChecks(
    custom_calls=(MOSAIC_GPU_CALL,),
    runs_on=lambda device: int(compute_capability(device)) == 9,
    launchers={"mpmd_map": mosaic_launch.launch},
    errors=(
        (r"available shared memory|register (allocation|spill)|too many res", "on_chip_memory"),
        (r"multiple of|divisible|<= ?256|layout|tiling|swizzle", "illegal_tile"),
    ),
    illegal=wgmma.off_hopper,
    inexact=lambda kernel: (*_miscompiled(kernel), *wgmma.kept_in_registers(kernel)),
)
