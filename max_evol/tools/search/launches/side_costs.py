"""Shares out the time between a port's kernels, in fills and copies, among the knobs that cause it.

A kernel's own time does not show the fill that it saves, or the transpose that it needs.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.launches.kernel_search import KernelSearch

_ITERATIONS = 20


def assign_side_costs(
    rounds: Sequence[Mapping[KernelSearch, Genome]], rest_ms: Sequence[float], noise_ms: float
) -> None:
    """Set each search's `side_ms`, by a lasso over the rounds: few knobs have any such effect."""
    causes = [
        (search, index, value)
        for search in rounds[0]
        for index, knob in enumerate(search.space.knobs)
        if knob.structural or knob.kind == "tile" or knob.group == "sparsity"
        for value in dict.fromkeys(each[search][index] for each in rounds)
    ]
    present = np.array([[each[s][i] == value for s, i, value in causes] for each in rounds], float)
    effects = _lasso(present - present.mean(axis=0), np.array(rest_ms), noise_ms)
    for search in rounds[0]:
        own = [(i, v, ms) for (s, i, v), ms in zip(causes, effects, strict=True) if s is search]
        costs = {g: sum(float(ms) for i, v, ms in own if g[i] == v) for g in search.own_ms}
        least = min(costs.values(), default=0.0)
        search.side_ms = {genome: ms - least for genome, ms in costs.items()}


def _lasso(columns: np.ndarray, values: np.ndarray, penalty: float) -> np.ndarray:
    """Solve by reweighted ridge regression, in which columns that are alike share an effect."""
    centred = values - values.mean()
    effects = np.full(columns.shape[1], np.abs(centred).max())
    for _ in range(_ITERATIONS):
        weighted = columns * np.abs(effects)
        gram = weighted @ columns.T + penalty * np.eye(len(values))
        effects = weighted.T @ np.linalg.solve(gram, centred)
    return effects
