"""An autotuner's configs as symbols, so that one trace stands for all of them."""

import copy
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import triton

from max_evol.compat.triton_tracing import Autotuner
from max_evol.compiler.host import algebra, scalars, user_code
from max_evol.compiler.host.recorder import current
from max_evol.compiler.host.statements import PathGuard, Precondition
from max_evol.compiler.ir.host import HostConstant, variables
from max_evol.compiler.ir.static import Expr, Number, Sym, call

OPTIONS = ("num_warps", "num_stages")
TUNED = "tuned#"  # is in the name of a tuned value's symbol
_MAX_TESTS = 8


@dataclass
class KernelTuning:
    """One kernel's autotune configs."""

    index: int
    name: str  # the kernel's
    configs: list[triton.Config] = field(default_factory=list)
    kept: list[triton.Config] = field(default_factory=list)  # those that no case has pruned
    agreed: bool = True  # whether the cases have any config in common
    rewritten: bool = False  # its `early_config_prune` makes configs of its own

    @functools.cached_property
    def numbers(self) -> list[dict[str, Number]]:
        """The values of each config. It is asked for only once there are configs."""
        return [*map(values, self.configs)]

    def symbol(self, name: str) -> Sym:
        """Return the symbol for a tuned parameter."""
        exact = all(isinstance(each[name], int) for each in self.numbers)
        return Sym(f"{'' if exact else 'float:'}{TUNED}{self.index}:{name}")

    def chose(self, name: str, value: Expr) -> bool:
        """Return whether `value` is this kernel's own tuned parameter `name`."""
        return isinstance(value, Sym) and value.name.endswith(f"{TUNED}{self.index}:{name}")


def values(config: triton.Config) -> dict[str, Number]:
    """Return a config's numbers by name, with `num_warps` and `num_stages`."""
    return {name: x for name, x in _expressions(config).items() if isinstance(x, int | float)}


def symbolic_config(
    tuning: KernelTuning, tuner: Autotuner, named: dict[str, Any], kwargs: dict[str, Any]
) -> triton.Config:
    """Return a config whose numbers are symbols, and record the checks of `early_config_prune`."""
    recorder = current()
    if not tuning.configs:
        tuning.configs = tuning.kept = _alike(tuning.name, tuner.configs)
    elif tuning.numbers[0] not in map(values, tuner.configs):
        raise user_code.refuse(f"{tuning.name} is launched through two different autotuners")
    prune = tuner.early_config_prune if len(tuner.configs) > 1 else None
    if prune and recorder.case and not tuning.rewritten:
        with recorder.unrecorded():
            left = [*map(_as_traced, prune(list(tuning.configs), dict(named), **kwargs))]
        tuning.rewritten = any(each not in tuning.numbers for each in left)
        common = [config for config in tuning.kept if values(config) in left]
        tuning.kept, tuning.agreed = common or tuning.kept, tuning.agreed and bool(common)
    config = _in_symbols(tuning)
    if not prune:
        return config
    # On most targets a port has no such options, or means something else by them.
    shown, traced = copy.copy(config), _as_traced(config)
    vars(shown).update({name: traced[name] for name in OPTIONS if name in traced})
    if tuning.rewritten:
        return _rewritten(tuning, lambda: prune([shown], dict(named), **kwargs))
    _check_kept(tuning, lambda: any(_same(c, shown) for c in prune([shown], dict(named), **kwargs)))
    return config


def _rewritten(tuning: KernelTuning, prune: Callable[[], Iterable[triton.Config]]) -> triton.Config:
    """Return what the pruner makes of the port's config, as by clamping a tile to its array."""
    recorder = current()
    before = len(recorder.steps)
    with recorder.pinning():
        made = next(iter(prune()), None)
    if made is None:
        raise ValueError(f"{tuning.name}'s early_config_prune rejects this config at these sizes")
    tests = [step.test for step in recorder.steps[before:] if isinstance(step, PathGuard)]
    if any(TUNED in name for name in variables(tests)):  # each config would need its own trace
        tuning.kept = tuning.kept[:1]
    return made


def _as_traced(config: triton.Config) -> dict[str, Number]:
    """Return a config's numbers, with this run's in the place of stand-ins."""
    return {name: current().hint(value) for name, value in _expressions(config).items()}


def _expressions(config: triton.Config) -> dict[str, Expr]:
    given = {**config.kwargs, **{name: getattr(config, name) for name in OPTIONS}}
    return {name: scalars.unwrap(x) for name, x in given.items() if scalars.is_numeric(x)}


def _same(made: triton.Config, config: triton.Config) -> bool:
    ours, theirs = _expressions(made), _expressions(config)
    tests = (algebra.build("eq", x, theirs[name]) for name, x in ours.items() if x != theirs[name])
    return ours.keys() == theirs.keys() and all(map(current().decide, tests))


def best_config(tuner: Autotuner) -> triton.Config:
    """Stand in for the attribute of that name, which in a port follows its `Config`."""
    tuning = current().trace_state.tunings.get(tuner.base_fn.__code__)
    if not (tuning and tuning.configs):
        raise AttributeError("best_config")
    return _in_symbols(tuning)


def _in_symbols(tuning: KernelTuning) -> triton.Config:
    recorder = current()
    chosen = tuning.kept[recorder.trace_state.config_index % len(tuning.kept)]
    numbers = {}
    for name, value in values(chosen).items():
        recorder.hints[tuning.symbol(name).name] = value
        numbers[name] = scalars.wrap(tuning.symbol(name))
    options = {name: numbers.pop(name) for name in OPTIONS if name in numbers}
    return triton.Config({**chosen.kwargs, **numbers}, pre_hook=chosen.pre_hook, **options)


def _rest(config: triton.Config) -> object:
    others = {k: v for k, v in config.kwargs.items() if k not in values(config)}
    return others, values(config).keys(), getattr(config.pre_hook, "__code__", config.pre_hook)


def _alike(kernel: str, configs: list[triton.Config]) -> list[triton.Config]:
    """Return the configs that differ from the first in numbers alone, which a Config can hold."""
    alike = [config for config in configs if _rest(config) == _rest(configs[0])]
    if len(alike) < len(configs):
        note = f"{len(configs) - len(alike)} of {kernel}'s configs are left out: they differ"
        current().trace_state.notes[
            f"{note} from the first in a hook or a value that is no number."
        ] = None
    return alike


def _check_kept(tuning: KernelTuning, is_kept: Callable[[], bool]) -> None:
    """Make the port refuse a config that its source prunes, with which a kernel may be wrong."""
    condition = _condition(is_kept) if tuning.agreed else None
    if condition is None or condition is False:
        note = f"The port does not apply {tuning.name}'s early_config_prune at other sizes."
        current().trace_state.notes[note] = None
    elif condition is not True:
        message = f"{tuning.name}'s early_config_prune rejects this config at these sizes"
        current().add(Precondition(condition, "ValueError", HostConstant(message)))


def _condition(predicate: Callable[[], bool], forced: tuple[bool, ...] = ()) -> Expr | None:
    """Return a predicate as an expression, found by taking both sides of each of its tests."""
    with current().unrecorded(forced):
        try:
            outcome = predicate()
        except Exception:
            return None
        guards = [step for step in current().steps if isinstance(step, PathGuard)]
    if len(guards) > _MAX_TESTS or any(guard.kind != "branch" for guard in guards):
        return None
    if len(guards) == len(forced):
        return outcome
    guard = guards[len(forced)]
    test = guard.test if guard.outcome else algebra.negation(guard.test)
    yes, no = (_condition(predicate, (*forced, side)) for side in (True, False))
    if yes is None or no is None or yes == no:
        return None if no is None else yes
    if isinstance(yes, bool) and not isinstance(no, bool):
        test, yes, no = algebra.negation(test), no, yes
    if no is False:
        return algebra.every([test, yes])
    if no is True:
        return algebra.negation(test) if yes is False else call("or", algebra.negation(test), yes)
    return call("if", test, yes, no)
