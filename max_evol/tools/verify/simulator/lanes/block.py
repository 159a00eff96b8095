"""Runs a block of a kernel that uses the compiler's inline code, all of its warps at once.

Such a kernel's tiles do not lie where Mosaic thinks that they do, so it may use Mosaic's own
operations only where each element stays in its place.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from max_evol.compat.jax_core import primitive_name
from max_evol.compiler.emit.runtime.gpu_layouts import _Block, _sharing
from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator import values
from max_evol.tools.verify.simulator.evaluate import HazardError, JaxprEvaluator, SimulatedCall
from max_evol.tools.verify.simulator.lanes.accesses import SharedSlots
from max_evol.tools.verify.simulator.lanes.helpers import Helpers
from max_evol.tools.verify.simulator.lanes.trust import UNKNOWN_CODE, is_known
from max_evol.tools.verify.simulator.memory import poison
from max_evol.tools.verify.simulator.plan import PrimitiveRule, StagedRule, pure

_ACROSS_ELEMENTS = ("reduce_", "arg", "cumsum")
_WITHOUT_EFFECT = ("_emit_arange", "_emit_math", "_emit_ptx")


def inline_code(kernel: Any) -> list[Any]:
    return [eqn for eqn in walk.equations(kernel) if primitive_name(eqn) == "inline_mgpu"]


class LaneBlock:
    def __init__(self, mesh: Any, kernel: Any, run: SimulatedCall) -> None:
        self._mesh, self._kernel, self._turn = mesh, kernel, run.turn
        self._block = _block_of(kernel, mesh)
        self._sharing = _sharing(self._block.warps)
        # One more axis of the grid, if several programs share a block.
        self.programs = (self._sharing,) if self._sharing > 1 else ()
        pointwise = (n for n in values.ARITHMETIC if not n.startswith(_ACROSS_ELEMENTS))
        rules: dict[str, PrimitiveRule] = {
            **{name: values.ARITHMETIC[name] for name in pointwise},
            **{name: values.MOVES[name] for name in ("select_n", "layout_cast", "copy")},
            **dict.fromkeys(("broadcast_in_dim", "broadcast_to"), pure(_splat)),
            "axis_index": self._axis_index,
            "run_scoped": StagedRule(self._scoped, lambda _: False),
            "inline_mgpu": StagedRule(self._inline, _only_computes),
        }
        self._evaluator = JaxprEvaluator(rules, run, _moves_elements)

    def execute(self, ids: tuple[int, ...], refs: Sequence[Any]) -> None:
        self._ids, turn = (ids[:-1], ids[-1]) if self.programs else (ids, 0)
        self._helpers = Helpers(self._block, turn)
        self._evaluator.run(self._kernel, refs)
        self._helpers.accesses.finish()

    def _axis_index(self, eqn: Any) -> int:
        axis = list(self._mesh.shape).index(eqn.params["axis_name"])
        if axis >= len(self._ids):
            raise HazardError("unchecked", "beside the compiler's helpers, warpgroups act as one")
        return self._ids[axis]

    def _scoped(self, eqn: Any) -> Callable[..., list[Any]]:
        body = eqn.params["jaxpr"]
        avals = [variable.aval for variable in body.all_invars[len(eqn.invars) :]]
        alone = len(body.eqns) == 1 == len(inline_code(body))
        fresh = [poison(self._own(x), x.dtype, self._turn) for x in avals]
        return lambda *constants: self._evaluator.run(
            body, [*constants, *(SharedSlots(array.copy(), alone) for array in fresh)]
        )

    def _own(self, aval: Any) -> tuple[int, ...]:
        """Return the shape of one program's part of a buffer. They take 128 bytes in turn."""
        if self._sharing == 1:
            return tuple(aval.shape)
        slot = math.prod(aval.shape[1:]) * aval.dtype.itemsize
        return (aval.shape[0] * slot // (128 * self._sharing) * 128 // slot, *aval.shape[1:])

    def _inline(self, eqn: Any) -> Callable[..., list[Any]]:
        emit, _, shape, _, options = eqn.params["mgpu_fn"].args
        name, shapes = emit.__name__.removeprefix("_emit_"), [x.aval.shape for x in eqn.outvars]

        def call(*operands: Any) -> list[Any]:
            tiles = [x[0] if isinstance(x, np.ndarray) and x.ndim else x for x in operands]
            result = getattr(self._helpers, name)(shape, *tiles, **options)
            return [values.repeated(result, each) for each in shapes]

        return call


def _only_computes(eqn: Any) -> bool:
    return eqn.params["mgpu_fn"].args[0].__name__ in _WITHOUT_EFFECT


def _block_of(kernel: Any, mesh: Any) -> _Block:
    """Return the one block that all of a kernel's helpers were told of, and that is launched."""
    blocks = set()
    for eqn in inline_code(kernel):
        body = eqn.params["mgpu_fn"]
        if not is_known(body) or len(eqn.invars) != eqn.params["pytree_args"].num_leaves:
            raise HazardError("unchecked", UNKNOWN_CODE, eqn)
        _, block, shape, _, _ = body.args
        whole = not any(eqn.params["pytree_ref_transforms"].unflatten([]))
        sizes = (*shape, block.warps, block.vector)
        if not whole or any(n.bit_count() != 1 for n in sizes):
            raise HazardError("unchecked", "the helpers take whole refs, and powers of two", eqn)
        if any(out.aval.shape[1:] != shape for out in eqn.outvars):
            raise HazardError("unchecked", UNKNOWN_CODE, eqn)
        blocks.add(_Block(*block))
    launched = {max(block.warps, 4) for block in blocks}
    if launched != {4 * (mesh.num_threads or 1)} or len(blocks) > 1:
        raise HazardError("race", "the helpers do not all assume the block that is launched")
    return blocks.pop()


def _splat(eqn: Any, x: np.ndarray) -> np.ndarray:
    shape = eqn.outvars[0].aval.shape
    if x.shape != shape and math.prod(x.shape) != 1:
        _moves_elements(eqn)
    return values.repeated(x, shape)


def _moves_elements(eqn: Any, *_: Any) -> Any:
    message = f"beside the compiler's helpers, the simulator does not know `{eqn.primitive.name}`"
    raise HazardError("unchecked", message)
