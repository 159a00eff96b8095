"""The variables of a finished host function: which are live, and which names are free."""

from collections.abc import Iterable, Sequence

from max_evol.compiler.host.naming import unique
from max_evol.compiler.host.passes import is_pause
from max_evol.compiler.ir import host
from max_evol.compiler.ir.host import Assign, Raise, Return
from max_evol.compiler.ir.program import Function, Statement


class Variables:
    """Gives out names that hide nothing in some functions, nor any of `taken`."""

    def __init__(self, functions: Iterable[Function], taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._temporaries: dict[str, str] = {}
        for function in functions:
            self._taken |= {function.name, *(each.name for each in function.parameters)}
            self._taken.update(*(each.definitions() for each in host.walk(function.body)))

    def new(self, wanted: str) -> str:
        name = unique(wanted, self._taken)
        self._taken.add(name)
        return name

    def temporary(self, wanted: str) -> str:
        """Name what only the next launch reads. Each branch gets the same, so that twins merge."""
        if wanted not in self._temporaries:
            self._temporaries[wanted] = self.new(wanted)
        return self._temporaries[wanted]


def bound_in(body: Sequence[Statement]) -> set[str]:
    """Return the variables that a block binds, on any of its paths."""
    return {name for each in host.walk(body) for name in each.definitions()}


def live_before(body: Sequence[Statement]) -> set[str]:
    """Return the variables that a block may read before it binds them."""
    live: set[str] = set()
    _sweep(body, live, prune=False)
    return live


def remove_dead_assignments(body: Sequence[Statement]) -> tuple[Statement, ...]:
    """Drop each assignment whose variables are all bound again, or left, before they are read."""
    return _sweep(body, set(), prune=True)


def _sweep(body: Sequence[Statement], live: set[str], prune: bool) -> tuple[Statement, ...]:
    """Walk a block backwards. `live` starts as what is needed after it, and ends as before it."""
    kept: list[Statement] = []
    for statement in reversed(body):
        if isinstance(statement, Return | Raise):
            live.clear()
        dead = isinstance(statement, Assign) and live.isdisjoint(statement.definitions())
        if prune and dead and not is_pause(statement):
            continue
        if blocks := statement.blocks():
            starts = [set(live) for _ in blocks]
            pairs = zip(blocks, starts, strict=True)
            statement = statement.with_blocks([_sweep(*pair, prune) for pair in pairs])
            live.clear()
            live.update(*starts)
        live.difference_update(statement.definitions())
        live.update(statement.uses())
        kept.append(statement)
    return tuple(kept[::-1])
