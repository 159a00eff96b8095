"""Picks one of a source's benchmark sizes, where it gives several by name."""

import functools
from typing import Any

from max_evol.capture import tensors
from max_evol.capture.examples import InputBuilder, as_arguments
from max_evol.capture.records import BenchSize
from max_evol.capture.spec import refusal


class BenchPicker:
    """A builder of one size's inputs. Once it has run, `sizes` lists all, if there are several."""

    def __init__(self, builder: InputBuilder, index: int, file: str) -> None:
        functools.update_wrapper(self, builder)  # errors name the user's function
        self._builder, self._index, self._file = builder, index, file
        self.sizes: tuple[BenchSize, ...] = ()

    def __call__(self) -> Any:
        made = self._builder()
        if not (made and isinstance(made, dict)):
            return made
        sizes = [BenchSize(str(name), self._shapes(args)) for name, args in made.items()]
        for at, size in enumerate(sizes):
            if twin := next((each for each in sizes[:at] if each.shapes == size.shapes), None):
                message = (
                    f"the benchmark sizes {twin.name} and {size.name} have the same shapes, "
                    "by which alone a port tells them apart: leave one out"
                )
                raise refusal("usage", message, self._file)
        self.sizes = tuple(sizes) if sizes[1:] else ()
        return list(made.values())[self._index]

    def _shapes(self, args: object) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(each.shape) for each in tensors.within(as_arguments(args, self._file)))
