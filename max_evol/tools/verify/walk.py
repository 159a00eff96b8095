"""Finding one's way around a jaxpr."""

from collections.abc import Iterator
from typing import Any

from jax.core import Tracer
from jax.extend.core import Jaxpr, Literal

_KERNELS = ("pallas_call", "mpmd_map", "core_map")


def is_kernel(eqn: Any) -> bool:
    return eqn.primitive.name in _KERNELS


def inner_jaxprs(eqn: Any) -> Iterator[Any]:
    for value in eqn.params.values():
        for item in value if isinstance(value, tuple | list) else (value,):
            if isinstance(item, Jaxpr):
                yield item


def equations(root: Any) -> Iterator[Any]:
    """Every equation of a jaxpr, or an equation and all inside it, at any depth."""
    for eqn in root.eqns if isinstance(root, Jaxpr) else (root,):
        yield eqn
        for jaxpr in inner_jaxprs(eqn):
            yield from equations(jaxpr)


def has_leak(jaxpr: Any) -> bool:
    """Whether it uses a value that belongs to another trace."""
    defined = {*jaxpr.all_invars, *(out for eqn in jaxpr.eqns for out in eqn.outvars)}
    used = [*jaxpr.outvars, *(atom for eqn in jaxpr.eqns for atom in eqn.invars)]
    foreign = any(not isinstance(atom, Literal) and atom not in defined for atom in used)
    return foreign or any(isinstance(constant, Tracer) for constant in jaxpr.consts)


def line_of(eqn: Any, path: str) -> int | None:
    """The innermost line of the port that led to this equation."""
    traceback = eqn and eqn.source_info.traceback
    frames = traceback.frames if traceback else ()
    return next((frame.line_num for frame in frames if frame.file_name == path), None)


def ref_names(kernel: Any, inputs: int, outputs: int) -> list[str]:
    """The kernel's own names for its refs, where tracing has kept them."""
    names = list(kernel.debug_info.arg_names or ())
    if len(names) == inputs + outputs and all(name.isidentifier() for name in names):
        return names
    return [f"input {i}" for i in range(inputs)] + [f"output {i}" for i in range(outputs)]
