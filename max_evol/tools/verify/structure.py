"""Whether a port's work is done in its kernels, read from its jaxpr."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jax.extend.core import Literal

from max_evol.capture import data
from max_evol.capture.records import Case
from max_evol.compat.jax_core import is_ref, primitive_name
from max_evol.failure import Failure, FailureError
from max_evol.tools.verify import in_place, walk
from max_evol.tools.verify.op_families import FAMILIES, OpFamily, host_may
from max_evol.tools.verify.primitives import ON_HOST
from max_evol.tools.verify.records import SourceOperations

_ESCAPES = ("pure_callback", "io_callback", "ffi_call", "buffer_callback")
_RESIZING = ("reshape", "squeeze", "pad", "slice", "broadcast_in_dim", "convert_element_type")


@dataclass(frozen=True)
class _Use:
    """A live equation on the host that works on the caller's data."""

    eqn: Any
    after_kernel: bool


def check(jaxpr: Any, operations: SourceOperations | None, path: str) -> list[Any]:
    """Raise unless the work is where it should be, and return the launches.

    Without `operations` nothing is known of the source's, and the port need not launch at all.
    """

    def refuse(message: str, eqn: Any = None) -> FailureError:
        return FailureError(Failure("compile", "structure", message, path, walk.line_of(eqn, path)))

    for eqn in walk.equations(jaxpr):
        if eqn.primitive.name in _ESCAPES:
            raise refuse(f"`{eqn.primitive.name}` runs code that is not a Pallas kernel", eqn)
    kernels, uses = _split(jaxpr)
    if operations and not kernels:
        dead = any(map(walk.is_kernel, walk.equations(jaxpr)))
        raise refuse("no output depends on a Pallas kernel" if dead else "it has no Pallas kernel")
    for kernel in kernels:
        if kernel.params.get("interpret"):
            message = (
                "the kernel would be interpreted even on a GPU."
                ' Choose the interpreter by `jax.default_backend() == "cpu"`'
            )
            raise refuse(message, kernel)
    for message, eqn in in_place.unfenced(jaxpr):
        raise refuse(message, eqn)
    inside = {name for kernel in kernels for name in _work_within(kernel)}
    largest = max((math.prod(out.aval.shape) for out in jaxpr.outvars), default=0)
    for family in FAMILIES:
        if not (operations and family.source & set(operations.kernel)):
            continue
        missing = not family.evidence & inside
        for use in uses:
            if _misplaced(use, family, operations, missing=missing, largest=largest):
                message = (
                    f"the source's kernel computes {family.title}, but the port computes"
                    f" `{use.eqn.primitive.name}` outside its kernels"
                )
                raise refuse(message, use.eqn)
    for eqn in _on_host(jaxpr):
        if primitive_name(eqn) not in ON_HOST:
            message = f"the structure check does not know `{eqn.primitive.name}` outside a kernel"
            line = walk.line_of(eqn, path)
            raise FailureError(Failure("compile", "unchecked", message, path, line))
    return kernels


def needs_launch(case: Case) -> bool:
    """Return whether a case must launch a kernel: a forward pass, unless given an empty input."""
    empty = any(0 in leaf.shape for leaf in data.leaves(case.args))
    return not case.gradient and not (empty and case.purpose == "given")


def launches(jaxpr: Any) -> list[Any]:
    """Return the launches that some output depends on."""
    return _split(jaxpr)[0]


def host_works(jaxpr: Any) -> bool:
    """Return whether the host does more to the data than change its size and type."""
    return any(use.eqn.primitive.name not in _RESIZING for use in _split(jaxpr)[1])


def _misplaced(
    use: _Use, family: OpFamily, operations: SourceOperations, *, missing: bool, largest: int
) -> bool:
    if use.eqn.primitive.name not in family.primitives:
        return False
    on_floats = any("float" in atom.aval.dtype.name for atom in use.eqn.invars)
    # A `dot_general` also sums, and the source's own `mm` may stand before a kernel that does.
    own = use.eqn.primitive.name == "dot_general" and {"mm", "bmm", "addmm"} & {*operations.host}
    allowed = bool(own) or host_may(family, operations.host)
    if family.weight == "light":
        if not on_floats or (family.finishes_atomics and "atomic" in operations.kernel):
            return False
        size = math.prod(use.eqn.outvars[0].aval.shape)
        return not allowed and (missing or size > max(largest / 2, 1))
    if missing:
        return on_floats or not use.after_kernel or "atomic" not in operations.kernel
    # Partial results may be combined afterwards, and index tables may be prepared beforehand.
    return on_floats and not allowed and not (family.weight == "reduction" and use.after_kernel)


def _split(jaxpr: Any) -> tuple[list[Any], list[_Use]]:
    """Return the live launches, and the host's equations that work on the caller's data."""
    kernels: list[Any] = []
    uses: list[_Use] = []

    def visit(inner: Any, levels: Sequence[int]) -> int:
        """Levels: 0 for a constant, 1 for the caller's data, 2 for what a kernel has made."""
        level = dict(zip(reversed(inner.all_invars), reversed(levels), strict=False))
        for eqn in walk.live(inner):
            given = [0 if isinstance(a, Literal) else level.get(a, 0) for a in eqn.invars]
            reached = max(given, default=0)
            nested = list(walk.inner_jaxprs(eqn))
            if walk.is_kernel(eqn):
                kernels.append(eqn)
                reached = 2
            elif reached and (not nested or eqn.primitive.name.startswith("scatter")):
                uses.append(_Use(eqn, reached == 2))
            else:
                for body in nested:
                    # A loop feeds its results back, so there any operand may reach any other.
                    direct = eqn.primitive.name not in ("scan", "while")
                    passed = given if direct else [reached] * len(body.all_invars)
                    reached = max(reached, visit(body, passed))
            refs = [atom for atom in eqn.invars if is_ref(atom)]
            level.update(dict.fromkeys([*eqn.outvars, *refs], reached))
        return max(
            (level.get(a, 0) for a in inner.outvars if not isinstance(a, Literal)), default=0
        )

    visit(jaxpr, [1] * len(jaxpr.invars))
    return kernels, uses


def _on_host(jaxpr: Any) -> Iterator[Any]:
    for eqn in walk.live(jaxpr):
        if not walk.is_kernel(eqn):
            yield eqn
            for inner in walk.inner_jaxprs(eqn):
                yield from _on_host(inner)


def _work_within(kernel: Any) -> Iterator[str]:
    """Yield a kernel's primitives, less the integer arithmetic that all have for addresses."""
    for eqn in walk.live_within(kernel):
        pointwise = eqn.primitive.name in ("add", "sub", "mul", "div", "max", "min")
        if not pointwise or "float" in eqn.outvars[0].aval.dtype.name:
            yield primitive_name(eqn)
