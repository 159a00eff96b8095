"""The uses of `wgmma` that lower, but that a card or its assembler would not get right."""

from collections.abc import Iterator
from typing import Any

import jax
from jax.extend.core import Literal

from max_evol.compat.jax_core import is_ref, primitive_name
from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator.lanes.block import inline_code
from max_evol.tools.verify.simulator.lanes.trust import is_tile_helper

_KEPT_IN_REGISTERS = (
    "the left operand of this `wgmma` stays in registers throughout a loop, where ptxas 13.0"
    " may overwrite it without a word: store it to shared memory before the loop, and pass that ref"
)
# They give back each operand as it is.
_IDENTITIES = ("optimization_barrier", "layout_cast", "copy")


def off_hopper(kernel: Any) -> Iterator[tuple[str, Any]]:
    """Yield each `wgmma`, if the card has no such instruction."""
    device = jax.devices()[0]
    if not getattr(device, "compute_capability", "9.0").startswith("9."):
        for eqn in filter(_is_wgmma, walk.equations(kernel)):
            yield f"only Hopper has `wgmma`, and the port is for {device.device_kind}", eqn


def kept_in_registers(kernel: Any) -> Iterator[tuple[str, Any]]:
    """Yield each `wgmma` in a loop whose left operand is in registers, and the same in each pass.

    Whatever is computed from such values alone counts too, since a compiler hoists it. A kernel
    that the faulty ptxas cannot compile has none.
    """
    bodies = (eqn.params["mgpu_fn"] for eqn in inline_code(kernel))
    if any(is_tile_helper(body) and body.func.__name__ == "_issue_new_ptx" for body in bodies):
        return
    for loop in (eqn for eqn in walk.equations(kernel) if _is_loop(eqn)):
        found: list[Any] = []
        _fixed_results(*_body(loop), found)
        yield from ((_KEPT_IN_REGISTERS, eqn) for eqn in found)


def _is_wgmma(eqn: Any) -> bool:
    return primitive_name(eqn) in ("wgmma", "wgmma_ref")


def _is_loop(eqn: Any) -> bool:
    name = eqn.primitive.name
    return name == "while" or (name == "scan" and eqn.params["length"] > 1)


def _body(loop: Any) -> tuple[Any, list[bool]]:
    """Return a loop's body, and whether each of its inputs is the same in every pass."""
    if loop.primitive.name == "while":
        body, constants = loop.params["body_jaxpr"], loop.params["body_nconsts"]
        carried = len(body.invars) - constants
    else:
        body = loop.params["jaxpr"]
        constants, carried, _ = (len(group) for group in loop.params["ft_in"].unpack())
    origins: dict[Any, Any] = {}
    for eqn in (eqn for eqn in body.eqns if eqn.primitive.name in _IDENTITIES):
        pairs = zip(eqn.outvars, eqn.invars, strict=False)
        origins |= {out: origins.get(x, x) for out, x in pairs if not isinstance(x, Literal)}
    carries = zip(body.invars[constants:], body.outvars[:carried], strict=False)
    same = [not isinstance(out, Literal) and origins.get(out, out) is x for x, out in carries]
    return body, [not is_ref(x) for x in body.invars[:constants]] + same


def _fixed_results(
    jaxpr: Any, given: list[bool], found: list[Any], scoped: bool = False
) -> list[bool]:
    """Return whether each result is fixed, if the leading inputs are as `given`.

    `found` receives each `wgmma` whose left operand is a fixed value.
    A `scoped` body, that of `run_scoped`, takes its operands as constants.
    """
    inputs = jaxpr.all_invars if scoped else jaxpr.invars
    # `run_state` passes each value as a ref, which is that value for as long as it is only read.
    others = (eqn for eqn in jaxpr.eqns if eqn.primitive.name != "get")
    mutable = {x for eqn in others for x in eqn.invars if is_ref(x)}
    fixed = {x for x, same in zip(inputs, given, strict=False) if same} - mutable

    def are_fixed(atoms: Any) -> list[bool]:
        return [isinstance(atom, Literal) or atom in fixed for atom in atoms]

    for eqn in jaxpr.eqns:
        operands, name = are_fixed(eqn.invars), eqn.primitive.name
        results = [all(operands)] * len(eqn.outvars)
        if _is_wgmma(eqn) and operands[1]:
            found.append(eqn)
        elif name == "optimization_barrier":
            results = operands
        elif name == "cond":
            for branch in eqn.params["branches"]:
                _fixed_results(branch, operands[1:], found)
        elif not _is_loop(eqn):  # what is fixed here is fixed in an inner loop, which has its turn
            for inner in walk.inner_jaxprs(eqn):
                within = _fixed_results(inner, operands, found, name == "run_scoped")
                results = within if len(within) == len(results) else results
        fixed.update(x for x, same in zip(eqn.outvars, results, strict=True) if same)
    return are_fixed(jaxpr.outvars)
