"""Chooses the sizes and the values at which a source is called."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch

from max_evol.capture import (
    combinations,
    data,
    gradient_cases,
    input_validity,
    integer_values,
    optional_arguments,
    plain_arguments,
    scalars,
    tied_axes,
    values,
)
from max_evol.capture.call import CallInputs
from max_evol.capture.cases import CaseSet, KeptCall
from max_evol.capture.examples import (
    Args,
    Examples,
    InputBuilder,
    InputFamily,
    as_arguments,
    build,
    fixed_sizes,
    stretched,
)
from max_evol.capture.guard_search import GuardSearch
from max_evol.capture.reference import ReferenceRun, required
from max_evol.capture.sizes import Shapes, SizeSearch

_HEAVY_WORK = input_validity.MAX_VARIATION_WORK // 8
_PROBE_WORK = _HEAVY_WORK // 2
_OTHER_SIZES = 2
_GUARDS_AT_LENGTH = 3


@dataclass
class CaseCollector:
    """Gathers the example and its variations."""

    kept: CaseSet
    examples: Examples
    _sized: list[KeptCall] = field(default_factory=list)  # one case of each size
    _differentiated: list[KeptCall] = field(default_factory=list)  # others, for the backward pass

    def collect(self, bench: Args | None) -> None:
        """Store the example, the user's inputs, and other sizes, values and gradients."""
        self.own_calls()
        base = self._reseeded(*self._sizes(bench))
        self._scalars(base.run)
        mixed, unusual = self._values(base.run)
        self._far_sizes(bench)
        self._untied(base.run)
        self._arguments(mixed, [base.run] * (mixed is not base.run) + unusual)
        self._ragged_probes()
        self._long_probes(base.run)
        if self.kept.example.first.launches.differentiable:
            gradient_cases.collect(self.kept, self._sized, base, self._differentiated, mixed)

    def own_calls(self) -> KeptCall:
        """Store the example and the other inputs that the user gives, and return the example."""
        example = self.kept.example
        self._sized.append(self.kept.keep("example", "example", example))
        lists = self._build(self.examples.given) if self.examples.given else ()
        for number, args in enumerate(lists, 1):
            inputs = CallInputs(as_arguments(args, example.loaded.file), example.inputs.parameters)
            # The user vouches for these, so the source's failure on one is an error.
            run = required(example.loaded, inputs)
            self._sized.append(self.kept.keep(f"given{number}", "given", run))
        return self._sized[0]

    def _sizes(self, bench: Args | None) -> tuple[KeptCall, InputBuilder]:
        """Add other sizes, and return a light example to vary the values of, with its builder."""
        kept, example = self.kept, self.kept.example
        base, builder = self._sized[0], self.examples.example
        heavy = example.budget is None or example.first.launches.work > _HEAVY_WORK
        for family in (self.examples.family, self._stretched):
            enough = len(self._shapes()) > _OTHER_SIZES
            if enough and not heavy:
                break
            search = SizeSearch(example, family(), kept.next_seed(), self._shapes())
            lighter = [("lighter", run)] if heavy and (run := search.lighter()) else []
            if found := kept.keep_sizes("size", lighter, search.seed):
                base, builder, heavy = found[0], search.builder(search.base), False
                self._sized.append(base)
            taken, others = {case.name for case in kept.cases}, search.others(bench)
            named = ((name + "2" * (name in taken), run) for name, run in others)
            self._sized += kept.keep_sizes("size", () if enough else named, search.seed)
            kept.dropped = search.reasons | kept.dropped
        for case in kept.cases:
            kept.dropped.pop(case.name, None)
        if len(self._shapes()) <= _OTHER_SIZES:
            kept.dropped["sizes"] = (
                "too few other sizes were found: list some in get_check_inputs()"
            )
        return base, builder

    def _far_sizes(self, bench: Args | None) -> None:
        """Add the benchmark's extent along each axis, and sizes that take a guard another way."""
        kept, example = self.kept, self.kept.example
        if example.budget is None:
            return
        search = SizeSearch(example, self.examples.family(), kept.next_seed(), self._shapes())
        if not search.axes:
            search = SizeSearch(example, self._stretched(), search.seed, self._shapes())
        if bench:
            self._sized += kept.keep_sizes("extent", search.extents(bench), search.seed)
        thresholds = ((f"threshold{n}", run) for n, run in enumerate(search.past_thresholds(), 1))
        further = itertools.chain(search.for_guards(kept.reached()), thresholds)
        self._sized += kept.keep_sizes("extent", further, search.seed)
        if single := search.one_row():
            kept.keep("one_row", "extent", single, search.seed)

    def _untied(self, base: ReferenceRun) -> None:
        torch.manual_seed(self.kept.next_seed())
        if run := tied_axes.untied(base, self._shapes()):
            self._sized.append(self.kept.keep("untied", "extent", run))

    def _reseeded(self, base: KeptCall, builder: InputBuilder) -> KeptCall:
        """Add fresh data, and return the case from which all other values are derived."""
        with self.kept.dropping("seed"):
            inputs = [values.reseeded(base.run.inputs, self._build(builder))]
            checks = input_validity.OTHER_VALUES
            return self.kept.keep_first("seed", "seed", base.run, inputs, checks) or base
        return base

    def _scalars(self, base: ReferenceRun) -> None:
        scaled, turned_on = scalars.scaled(base.inputs), scalars.nonzero(base)
        self.kept.keep_first("scalars", "seed", base, scaled, input_validity.OTHER_MAGNITUDE)
        checks = input_validity.TURNED_ON
        self._differentiate([self.kept.keep_first("nonzero", "seed", base, turned_on, checks)])

    def _values(self, base: ReferenceRun) -> tuple[ReferenceRun, list[ReferenceRun]]:
        """Add other magnitudes, special values, and what the guards ask for.

        Return a run with both special and ordinary integers, and then the runs of those cases.
        """
        kept = self.kept
        found = [self._varied(base, variation) for variation in values.variations(base)]
        masked = values.masked(base)
        found.append(kept.keep_first("masked", "magnitude", base, masked, input_validity.MASKED))
        kept.keep_first("halves", "probe", base, values.halves(base), input_validity.EXACT)
        search = GuardSearch(base, kept.reached())
        searched = [
            kept.keep(f"guard{number}", "special", run)
            for number, run in enumerate(search.found(), 1)
        ]
        changes = combinations.GuardChanges(base, [each.run for each in searched])
        if emptied := search.emptied():
            searched.append(kept.keep("vacant", "special", emptied))
        for number, run in enumerate(search.unlevelled(), 1):
            searched.append(kept.keep(f"uneven{number}", "probe", run))
        strays = [kept.keep(name, "stray", run) for name, run in search.strays()]
        self._differentiate([*searched, *strays])
        self._value_probes(base, changes)
        return changes.mixed(), [each.run for each in (*searched, *found) if each]

    def _value_probes(self, base: ReferenceRun, changes: combinations.GuardChanges) -> None:
        """Add two guards at once, untidy tables, and garbage where the source does not read."""
        kept = self.kept
        for name, runs in (
            ("pair", changes.pairs()),
            ("wide", integer_values.wide(base)),
            ("started", integer_values.accumulating(base)),
        ):
            self._differentiate(
                kept.keep(f"{name}{number}", "probe", run) for number, run in enumerate(runs, 1)
            )
        for name, candidates in (
            ("slack", integer_values.with_slack(base)),
            ("shuffled", integer_values.shuffled(base)),
        ):
            self._differentiate(
                kept.keep_first(name, "probe", base, [inputs], input_validity.FOUND)
                for inputs in candidates
            )
        garbage = values.with_garbage(base)
        kept.keep_first("garbage", "probe", base, garbage, input_validity.UNCHANGED)

    def _arguments(self, base: ReferenceRun, unusual: list[ReferenceRun]) -> None:
        """Add another value of each plain argument, on data at which that changes the result."""
        kept, varied = self.kept, []
        given = [
            plain_arguments.of(each.run) for each in self._sized if each.case.purpose == "given"
        ]
        for argument in plain_arguments.of(base) if base.budget else ():
            if argument.value is not None or not all(argument in each for each in given):
                continue
            match optional_arguments.filled_in(base, argument):
                case ReferenceRun() as run:
                    varied.append(run)
                    self._differentiate([kept.keep(argument.label, "probe", run)])
                case CallInputs() as inputs:
                    kept.keep_unknown(argument.name or argument.label, inputs)
        scaled = "scalars" not in kept.dropped
        for name, run in scalars.deciding(base, unusual, kept.reached(), scaled):
            probe = kept.keep(name, "probe", run)
            varied.append(run)
            if run.first.tree != base.first.tree:  # the backward pass's own search leaves it out
                self._differentiate([probe])
        if together := combinations.all_arguments(base, varied):
            self._differentiate([kept.keep("arguments", "probe", together)])
        # A port may refuse these, so they have no part in that combination.
        self._differentiate([kept.keep(name, "probe", run) for name, run in scalars.negated(base)])

    def _ragged_probes(self) -> None:
        """Add values that lose to a padded lane, at a size that has such lanes."""
        ragged = [each.run for each in self._sized if each.case.name in ("smaller", "larger")]
        for run in (run for run in ragged[-1:] if _is_light(run)):
            self._differentiate(self._varied(run, v) for v in values.against_padding(run))

    def _long_probes(self, base: ReferenceRun) -> None:
        """Add special values at the longest cheap size, where a port's tiles may be several."""
        runs = (each.run for each in self._sized if _is_light(each.run))
        longest = max((base, *runs), key=_length)
        self._differentiate(self._varied(longest, v) for v in values.left_padded(longest))
        if longest is not base:
            found = GuardSearch(longest, longest.coverage.reached, steering=False).found()
            self._differentiate(
                self.kept.keep(f"long_guard{number}", "probe", run)
                for number, run in enumerate(itertools.islice(found, _GUARDS_AT_LENGTH), 1)
            )

    def _varied(self, base: ReferenceRun, variation: values.Variation) -> KeptCall | None:
        torch.manual_seed(self.kept.next_seed())
        candidates = list(variation.candidates(base.inputs))
        return self.kept.keep_first(
            variation.name, variation.purpose, base, candidates, variation.checks
        )

    def _differentiate(self, calls: Iterable[KeptCall | None]) -> None:
        self._differentiated += filter(None, calls)

    def _stretched(self) -> InputFamily:
        example = self.kept.example
        return stretched(example.inputs.args, fixed_sizes(example.loaded))

    def _shapes(self) -> set[Shapes]:
        return {tuple(leaf.shape for leaf in data.leaves(case.args)) for case in self.kept.cases}

    def _build(self, builder: InputBuilder) -> Args:
        return build(builder, self.kept.next_seed(), self.kept.example.loaded.file)


def _is_light(run: ReferenceRun) -> bool:
    return run.budget is not None and run.first.launches.work <= _PROBE_WORK


def _length(run: ReferenceRun) -> int:
    """Return the longest row among a run's inputs. A vector counts only if all are vectors."""
    shapes = [shape for shape in run.inputs.shapes() if shape]
    rows = [max(shape[1:]) for shape in shapes if shape[1:]]
    return max(rows or [shape[0] for shape in shapes], default=0)
