"""Which of its operands a Mosaic GPU launch updates in place."""

from typing import Any


def updated_by_mosaic_gpu(eqn: Any) -> list[Any]:
    """Return the refs that a Mosaic GPU launch writes. Any other equation has none."""
    if not any("mosaic_gpu" in type(mesh).__module__ for mesh in eqn.params.get("meshes", ())):
        return []
    kernels = eqn.params["jaxprs"]
    written = {
        kernel.invars.index(effect.input)
        for kernel in kernels
        for effect in kernel.effects
        if type(effect).__name__ in ("WriteEffect", "AccumEffect")
    }
    return [x for at, x in enumerate(eqn.invars) if at in written and hasattr(x.aval, "inner_aval")]
