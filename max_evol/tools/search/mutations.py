"""Ways to make a genome from others. They know a knob's kind and class, and never its name."""

import random
from collections.abc import Sequence

from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Knob
from max_evol.tools.search.genomes import Genome, choice_index

_FURTHER_CHANGE = 0.35
_LONG_JUMP = 0.2
_COMPANION = 0.35


def classes(knobs: Sequence[Knob]) -> list[str]:
    """Return the mutation classes that have a knob with a choice."""
    return sorted({knobs[index].group for index in _free(knobs)})


def mutate(knobs: Sequence[Knob], genome: Genome, group: str, rng: random.Random) -> Genome:
    """Changes one knob of the class, and sometimes further knobs of any class."""
    child, free = list(genome), _free(knobs)
    first = rng.choice([index for index in free if knobs[index].group == group])
    free.remove(first)
    rng.shuffle(free)
    child[first] = _step(knobs[first], genome[first], rng)
    if is_size(knobs[first]):
        # A larger tile often pays only with more warps to hold it, or with another size cut.
        way = 1 if child[first] > genome[first] else -1
        warps = [(index, way) for index in free if knobs[index].kind == "warps"]
        sizes = [(index, -way) for index in free if is_size(knobs[index])]
        for index, steps in warps[:1] + sizes[:1]:
            if rng.random() < _COMPANION:
                child[index] = _shift(knobs[index], genome[index], steps)
    while free and rng.random() < _FURTHER_CHANGE:
        index = free.pop()
        child[index] = _step(knobs[index], genome[index], rng)
    return tuple(child)


def is_size(knob: Knob) -> bool:
    """Whether a larger value holds more on chip."""
    return knob.kind in ("tile", "stages")


def _free(knobs: Sequence[Knob]) -> list[int]:
    return [index for index, knob in enumerate(knobs) if len(knob.choices) > 1]


def _shift(knob: Knob, value: Number, steps: int) -> Number:
    return knob.choices[min(max(choice_index(knob, value) + steps, 0), len(knob.choices) - 1)]


def _step(knob: Knob, value: Number, rng: random.Random) -> Number:
    others = [choice for choice in knob.choices if choice != value]
    if knob.kind == "option" or rng.random() < _LONG_JUMP:
        return rng.choice(others)
    here = choice_index(knob, value)
    return rng.choice([choice for choice in others if abs(choice_index(knob, choice) - here) <= 1])
