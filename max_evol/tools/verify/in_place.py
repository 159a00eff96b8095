"""Finds a Mosaic GPU launch that updates an array in place without a barrier on each side.

XLA fuses a slice before such a launch, or an update of a slice after it, into the launch, and the
kernel then runs on memory that never got the array. The slice may be the caller's, as in
`f(x[:n])`, so no run of the port alone shows it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from jax.extend.core import Literal as Constant

from max_evol.compat.jax_core import is_ref, primitive_name
from max_evol.compat.jax_refs import updated_by_mosaic_gpu
from max_evol.tools.verify import walk

_ADVICE = (
    "XLA may then fuse a slice, even the caller's `f(x[:n])` or `y.at[:n].set(f(x))`, into the"
    " launch, and on a GPU the kernel loses the array's contents. Write"
    " `ref = jax.new_ref(lax.optimization_barrier(x))` before the launch, and"
    " `lax.optimization_barrier(jax.freeze(ref))` after it"
)
_BEFORE = "a kernel updates an array in place that does not come from `lax.optimization_barrier`"
_AFTER = "an array that a kernel updates in place does not go into `lax.optimization_barrier`"
_KEEPING = ("reshape", "squeeze", "copy", "name", "stop_gradient")
_LOOPS_AND_BRANCHES = ("scan", "while", "cond")


@dataclass
class _Provenance:
    """What made an array, or a ref's present contents."""

    # "whole" cannot become a slice: a barrier's result, a kernel's, or one number repeated.
    made: Literal["anyhow", "whole", "undefined"] = "anyhow"
    updated: bool = False  # by a launch, with no barrier since
    eqn: Any = None  # that last put it into a ref or took it out, where the barrier belongs


def unfenced(jaxpr: Any) -> Iterator[tuple[str, Any]]:
    """Yield a message for each missing barrier, with the equation beside which it belongs."""
    if not any(map(updated_by_mosaic_gpu, walk.equations(jaxpr))):
        return
    faults: list[tuple[str, Any]] = []
    _use(_follow(jaxpr, [_Provenance() for _ in jaxpr.invars], faults), faults)
    yield from ((f"{problem}. {_ADVICE}", eqn) for problem, eqn in faults)


def _follow(
    jaxpr: Any, given: Sequence[_Provenance], faults: list[tuple[str, Any]]
) -> list[_Provenance]:
    """Return the provenance of each result. That of a ref among `given` is changed."""
    known = dict(zip(reversed(jaxpr.all_invars), reversed(given), strict=False))

    def of(atom: Any) -> _Provenance:
        return (
            _Provenance() if isinstance(atom, Constant) else known.setdefault(atom, _Provenance())
        )

    for eqn in walk.live(jaxpr):
        for ref in map(of, updated_by_mosaic_gpu(eqn)):
            if ref.made == "anyhow":
                faults.append((_BEFORE, ref.eqn))
            # A launch on undefined memory has nothing to lose.
            ref.updated = ref.made != "undefined"
            ref.made = "whole"
        results = _results(eqn, [*map(of, eqn.invars)], faults)
        known.update(zip(eqn.outvars, results, strict=False))
    return [*map(of, jaxpr.outvars)]


def _results(
    eqn: Any, operands: list[_Provenance], faults: list[tuple[str, Any]]
) -> list[_Provenance]:
    """Return the provenance of an equation's results, or nothing if they may be anything."""
    name, bodies = primitive_name(eqn), list(walk.inner_jaxprs(eqn))
    fill = name == "broadcast_in_dim" and not eqn.invars[0].aval.shape
    if name == "optimization_barrier" or fill or walk.is_kernel(eqn):
        return [_Provenance("whole") for _ in eqn.outvars]
    if name in ("empty", "empty_ref"):
        return [_Provenance("undefined")]
    if name in _KEEPING:
        return [replace(operands[0])]
    reads_all = name == "get" and eqn.outvars[0].aval.size == eqn.invars[0].aval.size
    if name in ("new_ref", "freeze") or reads_all:
        return [replace(operands[0], eqn=eqn)]
    if name == "run_state":
        refs = [replace(each, eqn=eqn) for each in operands]
        _follow(bodies[0], refs, faults)
        return refs
    if name in _LOOPS_AND_BRANCHES:
        _through_control_flow(eqn, operands, faults)
    elif any(map(walk.is_kernel, walk.equations(eqn))) or name == "jit":
        return _follow(bodies[0], operands, faults)
    elif name != "free_ref":
        _use(operands, faults)
        if name in ("swap", "addupdate"):
            operands[0].made = "anyhow"
    return []


def _through_control_flow(
    eqn: Any, operands: list[_Provenance], faults: list[tuple[str, Any]]
) -> None:
    """Follow the refs into each body. Arrays need their barriers inside, since a loop may slice."""
    pairs = list(zip(eqn.invars, operands, strict=True))
    _use([each for atom, each in pairs if not is_ref(atom)], faults)
    passed = [each if is_ref(atom) else _Provenance() for atom, each in pairs]
    is_while = eqn.primitive.name == "while"
    bodies = [eqn.params["body_jaxpr"]] if is_while else list(walk.inner_jaxprs(eqn))
    for body in bodies * 2:  # a pass may leave a ref to the next
        _use(_follow(body, passed, faults), faults)


def _use(values: Sequence[_Provenance], faults: list[tuple[str, Any]]) -> None:
    faults += [(_AFTER, value.eqn) for value in values if value.updated]
