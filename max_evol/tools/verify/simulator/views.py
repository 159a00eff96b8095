"""Which elements of its buffer a Mosaic GPU ref stands for, after its transforms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.experimental import pallas as pl

from max_evol.tools.verify.simulator.evaluate import HazardError

OUTSIDE = -1


@dataclass(frozen=True)
class _Axis:
    start: int
    step: int
    size: int


@dataclass(frozen=True)
class RefView:
    """A box in `table`, which holds flat offsets. A slice of a slice may reach beyond the first."""

    table: np.ndarray
    axes: tuple[_Axis, ...]
    order: tuple[int, ...]  # the axes that have not been indexed away
    swizzled: bool = False
    tiling: tuple[int, ...] = ()  # of the last axes, where the kernel states one

    @classmethod
    def whole(cls, table: np.ndarray) -> "RefView":
        axes = tuple(_Axis(0, 1, size) for size in table.shape)
        return cls(table, axes, tuple(range(table.ndim)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.axes[axis].size for axis in self.order)

    @property
    def contiguous(self) -> bool:
        """Whether the box would be one run of addresses, if the array were large enough."""
        expected = stride = 1
        for axis, size in zip(reversed(self.axes), reversed(self.table.shape), strict=True):
            if axis.size != 1 and axis.step * stride != expected:
                return False
            expected, stride = expected * axis.size, stride * size
        return True

    def __str__(self) -> str:
        spans = (f"{a.start}:{a.start + a.size * a.step}" for a in self.axes)
        return f"[{', '.join(spans)}]"

    def offsets(self) -> np.ndarray:
        """Return each element's flat offset in the buffer, or OUTSIDE."""
        box = self.table
        for number, axis in enumerate(self.axes):
            last = axis.start + (axis.size - 1) * axis.step
            before = (slice(None),) * number
            if axis.start >= 0 and last < box.shape[number]:
                box = box[(*before, slice(axis.start, last + 1, axis.step))]
                continue
            line = axis.start + np.arange(axis.size) * axis.step
            outside = (line < 0) | (line >= box.shape[number])
            box = box.take(line, number, mode="clip")
            box[(*before, outside)] = OUTSIDE
        dropped = [axis for axis in range(box.ndim) if axis not in self.order]
        return box.transpose(*self.order, *dropped).reshape(self.shape) if box.ndim else box

    def through(self, transforms: Sequence[Any]) -> "RefView":
        """Apply the transforms of one access, such as an index or a transpose."""
        view = self
        for transform in transforms:
            name = type(transform).__name__
            if name not in _TRANSFORMS:
                raise HazardError("unchecked", f"the simulator does not know a ref's {name}")
            view = _TRANSFORMS[name](view, transform)
        return view

    def allocated_with(self, transforms: Sequence[Any]) -> "RefView":
        """Apply an allocation's tiling and swizzle.

        JAX 0.12 states them only there, while 0.11 undoes them at every access.
        """
        if all(type(transform).__name__ in _TRANSFORMS for transform in transforms):
            return self
        view = self
        for transform in transforms:
            name = type(transform).__name__
            if name not in _LAYOUTS:
                raise HazardError("unchecked", f"the simulator cannot allocate with a {name}")
            view = _LAYOUTS[name](view, transform)
        return view

    def reshaped(self, shape: Sequence[int]) -> "RefView":
        whole = RefView.whole(self.offsets().reshape(shape))
        return replace(whole, swizzled=self.swizzled, tiling=self.tiling)

    def check_copy(self, tiling: tuple[int, ...], itemsize: int, *, any_shape: bool) -> None:
        """Raise if a copy starts badly in global memory, which Mosaic GPU takes on trust.

        With `any_shape`, a tiled axis is always clipped, and a row may start anywhere.
        """
        flat = 0
        tiles = dict(zip(reversed(self.order), reversed(tiling), strict=False))
        for number, (axis, size) in enumerate(zip(self.axes, self.table.shape, strict=True)):
            flat = axis.start + (0 if any_shape else flat * size)
            if axis.start % tiles.get(number, 1):
                message = f"a copy of {self} does not start on a tile of {list(tiling)}"
                raise HazardError("out_of_bounds", message)
            tile = tiles.get(number, 1) if tiling else axis.size
            is_clipped = (any_shape and number in tiles) or max(size, axis.size) > tile
            if not is_clipped and not 0 <= axis.start < size:
                message = f"a copy of {self} is not clipped along an axis that has only one tile"
                raise HazardError("out_of_bounds", message)
        if flat * itemsize % 16:
            raise HazardError("out_of_bounds", f"a copy of {self} does not start on 16 bytes")


def _index(view: RefView, indexer: Any) -> RefView:
    axes, order = list(view.axes), []
    for number, index in zip(view.order, indexer.indices, strict=True):
        old = axes[number]
        if isinstance(index, pl.Slice):
            start = old.start + int(index.start) * old.step
            axes[number] = _Axis(start, old.step * index.stride, int(index.size))
            order.append(number)
        elif np.ndim(index):
            raise HazardError("unchecked", "the simulator does not know Mosaic GPU's gathers")
        else:
            axes[number] = _Axis(old.start + int(index) * old.step, 1, 1)
    return replace(view, axes=tuple(axes), order=tuple(order))


def _untile(view: RefView, transform: Any) -> RefView:
    """Undo a tiling. Every access goes through it, so where the elements lie is immaterial."""
    rank = len(transform.tiling)
    counts, tiles = view.shape[-2 * rank : -rank], view.shape[-rank:]
    shape = [*view.shape[: -2 * rank], *map(math.prod, zip(counts, tiles, strict=True))]
    return replace(view.reshaped(shape), tiling=transform.tiling)


def _swizzle(view: RefView, transform: Any) -> RefView:
    return replace(view, swizzled=transform.swizzle > 16)


_LAYOUTS = {
    "TilingTransform": lambda view, transform: replace(view, tiling=transform.tiling),
    "SwizzleTransform": _swizzle,
}
_TRANSFORMS = {
    "NDIndexer": _index,
    "UntilingTransform": _untile,
    "UnswizzleRef": _swizzle,
    "IdentityTransform": lambda view, _: view,
    "ReshapeTransform": lambda view, transform: view.reshaped(transform.shape),
    "TransposeTransform": lambda view, transform: replace(
        view, order=tuple(view.order[axis] for axis in transform.permutation)
    ),
}
