"""Predicts which of several children most deserves the device, with a Gaussian process.

A prediction only orders the queue. It is never recorded or reported.
"""

import math
from collections.abc import Sequence

import numpy as np

from max_evol.compiler.schedule import Knob
from max_evol.tools.search.evidence import Evidence
from max_evol.tools.search.genomes import Genome

# The genomes that it learns from. From a hundred on, NumPy's solver would start threads, which
# on a host that is busy compiling makes it many times slower.
_FASTEST, _LATEST, _PENDING = 40, 43, 16
_KERNEL_DECAY = 0.15  # how fast two genomes stop resembling each other, for each step between them
_LEAST_RELEVANCE = 0.3  # of a step that has shown no effect, in standard deviations of the score
_NOISE = 0.03
# Scores tell a gap of a few per cent from none, and a slow candidate hardly from a failed one.
_NEAR, _HOPELESS = 0.1, 0.7
_CAUTION = 0.5  # below 1, since a candidate that cannot be built costs less than one that runs


def most_promising(children: Sequence[Genome], evidence: Evidence) -> Genome:
    """Return the child with the largest expected improvement, lessened by its risk of failing."""
    fastest = evidence.fastest_first()[:_FASTEST]
    known = fastest + [genome for genome in evidence.ms if genome not in fastest][-_LATEST:]
    gaps = np.array([evidence.ms[genome] for genome in known]) / evidence.ms[fastest[0]] - 1
    scores = -np.log(_NEAR + np.minimum(gaps, _HOPELESS))
    scores = (scores - scores.mean()) / (scores.std() or 1.0)
    pending, unbuilt = evidence.pending[:_PENDING], evidence.unbuilt[-_LATEST:]
    steps = _steps(evidence.knobs, [*children, *known, *pending, *unbuilt])
    asked, timed, running, refused = np.split(
        steps, np.cumsum([len(children), len(known), len(pending)])
    )
    scale = _relevance(timed, scores)
    mean = _posterior(timed * scale, asked * scale)[0] @ scores
    # What is on the device will soon be known, so its neighbours have less to teach.
    _, std = _posterior(np.vstack([timed, running]) * scale, asked * scale)
    gain = _expected_improvement(mean - scores.max(), std)
    weights, _ = _posterior(np.vstack([refused, timed[:_FASTEST]]), asked)
    risk = weights[:, : len(refused)].sum(axis=1)
    gain *= (1 - risk.clip(0, 0.98)) ** _CAUTION * _novelty(children, [*known, *pending], evidence)
    return children[int(np.argmax(gain))]


def _novelty(children: Sequence[Genome], known: Sequence[Genome], evidence: Evidence) -> np.ndarray:
    """Return each child's chance of being a new module, and not a known one with idle knobs moved.

    A knob that has been idle once may matter elsewhere, so it is never ruled out.
    """
    if not evidence.twins:
        return np.ones(len(children))
    idle = (np.array(list(evidence.twins)) != np.array(list(evidence.twins.values()))).sum(axis=0)
    moved = np.array(children)[:, None] != np.array(known)[None]
    return np.asarray((moved / (1 + idle) ** 2).max(axis=2).min(axis=1))


def _steps(knobs: Sequence[Knob], genomes: Sequence[Genome]) -> np.ndarray:
    """Place genomes so that the squared distance of two is the number of steps between them.

    Any two values of an option are one step apart. Other knobs' values lie in a row.
    """
    columns = []
    for knob, values in zip(knobs, np.array(genomes, dtype=float).T[:, :, None], strict=True):
        if knob.kind == "option" and len(knob.choices) > 2:
            columns.append((values == np.array(knob.choices)) * math.sqrt(0.5))
        else:
            columns.append((values > np.array(knob.choices[:-1])) * 1.0)
    return np.hstack(columns)


def _relevance(known: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return a scale for each column, by its effect in a ridge regression: most have none."""
    centred = known - known.mean(axis=0)
    effects = centred.T @ np.linalg.solve(centred @ centred.T + np.eye(len(known)), scores)
    relevance = np.abs(effects) + _LEAST_RELEVANCE
    return np.sqrt(relevance / relevance.mean())


def _posterior(known: np.ndarray, asked: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weight of each known point in each asked one's mean, and its deviation."""
    points = np.vstack([known, asked])
    norms = (points * points).sum(axis=1)
    distances = norms[:, None] + norms[: len(known)] - 2 * points @ known.T
    among, across = np.split(np.exp(-_KERNEL_DECAY * distances), [len(known)])
    weights = np.linalg.solve(among + _NOISE * np.eye(len(known)), across.T).T
    return weights, np.sqrt((1 - (weights * across).sum(axis=1)).clip(1e-6))


def _expected_improvement(lead: np.ndarray, std: np.ndarray) -> np.ndarray:
    z = lead / std
    chance = np.array([math.erfc(-value / math.sqrt(2)) / 2 for value in z])
    return lead * chance + std * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)
