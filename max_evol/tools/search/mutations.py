"""Ways to make a genome from others. They know a knob's kind and class, and never its name."""

import random
from collections.abc import Sequence

from max_evol.tools.compiler.schedule import Knob
from max_evol.tools.compiler.static import Number
from max_evol.tools.search.genes import Genome, place

# One change often pays only with a second: a larger tile with more warps, or with fewer stages.
_FURTHER_CHANGE = 0.4
_LONG_JUMP = 0.2


def classes(knobs: Sequence[Knob]) -> list[str]:
    return sorted({knobs[index].group for index in _free(knobs)})


def mutate(knobs: Sequence[Knob], genome: Genome, group: str, rng: random.Random) -> Genome:
    """Changes one knob of the class, and sometimes further knobs of any class."""
    child, free = list(genome), _free(knobs)
    index = rng.choice([index for index in free if knobs[index].group == group])
    while True:
        child[index] = _step(knobs[index], child[index], rng)
        free.remove(index)
        if not free or rng.random() > _FURTHER_CHANGE:
            return tuple(child)
        index = rng.choice(free)


def crossover(first: Genome, second: Genome, rng: random.Random) -> Genome:
    return tuple(map(rng.choice, zip(first, second, strict=True)))


def rescue(
    knobs: Sequence[Knob], parent: Genome, child: Genome, too_large: bool, rng: random.Random
) -> Genome:
    """Keeps what a rejected child changed, and moves another knob to make room for it."""
    options = [index for index in _free(knobs) if child[index] == parent[index]]
    if too_large:
        options = [i for i in options if is_size(knobs[i]) and child[i] > knobs[i].choices[0]]
    if not options:
        return child
    index = rng.choice(options)
    knob = knobs[index]
    if too_large:
        value = max(choice for choice in knob.choices if choice < child[index])
    else:
        value = _step(knob, child[index], rng)
    return (*child[:index], value, *child[index + 1 :])


def is_size(knob: Knob) -> bool:
    """Whether a larger value holds more on chip."""
    return knob.kind in ("tile", "stages")


def _free(knobs: Sequence[Knob]) -> list[int]:
    return [index for index, knob in enumerate(knobs) if len(knob.choices) > 1]


def _step(knob: Knob, value: Number, rng: random.Random) -> Number:
    others = [choice for choice in knob.choices if choice != value]
    if knob.kind == "option" or rng.random() < _LONG_JUMP:
        return rng.choice(others)
    here = place(knob, value)
    return rng.choice([choice for choice in others if abs(place(knob, choice) - here) <= 1])
