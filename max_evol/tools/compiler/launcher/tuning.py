"""An autotuner's configs as symbols, so that one trace stands for all of them."""

from dataclasses import dataclass, field
from typing import Any

import triton
from triton.runtime.autotuner import Autotuner

from max_evol.tools.compiler.launcher import frames, scalars
from max_evol.tools.compiler.launcher.recorder import current
from max_evol.tools.compiler.static import Number, Sym

OPTIONS = ("num_warps", "num_stages")


@dataclass
class Tuning:
    index: int
    name: str  # the kernel's
    configs: list[triton.Config] = field(default_factory=list)
    kept: list[triton.Config] = field(default_factory=list)  # those that no case has pruned

    def symbol(self, name: str) -> Sym:
        exact = all(isinstance(values(config)[name], int) for config in self.configs)
        return Sym(f"{'' if exact else 'float:'}config:{self.index}:{name}")


def values(config: triton.Config) -> dict[str, Number]:
    given = {**config.kwargs, **{name: getattr(config, name) for name in OPTIONS}}
    plain = {name: scalars.unwrap(value) for name, value in given.items()}
    return {name: value for name, value in plain.items() if isinstance(value, int | float)}


def symbolic_config(
    tuning: Tuning, tuner: Autotuner, named: dict[str, Any], kwargs: dict[str, Any]
) -> triton.Config:
    recorder = current()
    if not tuning.configs:
        tuning.configs = tuning.kept = _alike(tuning.name, tuner.configs)
    elif not any(values(config) == values(tuning.configs[0]) for config in tuner.configs):
        raise frames.refuse(f"{tuning.name} is launched through two different autotuners")
    prune = tuner.early_config_prune if len(tuner.configs) > 1 else None
    if prune and recorder.case:
        _prune(tuning, prune, named, kwargs)
    chosen = tuning.kept[recorder.session.config_index % len(tuning.kept)]
    numbers = {}
    for name, value in values(chosen).items():
        recorder.hints[tuning.symbol(name).name] = value
        numbers[name] = scalars.wrap(tuning.symbol(name))
    options = {name: numbers.pop(name) for name in OPTIONS if name in numbers}
    return triton.Config({**chosen.kwargs, **numbers}, pre_hook=chosen.pre_hook, **options)


def _alike(kernel: str, configs: list[triton.Config]) -> list[triton.Config]:
    """The configs that differ from the first in numbers alone, which is all a Config can hold."""

    def rest(config: triton.Config) -> object:
        others = {k: v for k, v in config.kwargs.items() if k not in values(config)}
        return others, values(config).keys(), getattr(config.pre_hook, "__code__", config.pre_hook)

    alike = [config for config in configs if rest(config) == rest(configs[0])]
    if len(alike) < len(configs):
        note = f"{len(configs) - len(alike)} of {kernel}'s configs are left out: they differ"
        current().session.notes[
            f"{note} from the first in a hook or a value that is no number."
        ] = None
    return alike


def _prune(tuning: Tuning, prune: Any, named: dict[str, Any], kwargs: dict[str, Any]) -> None:
    recorder = current()
    with recorder.unrecorded():
        left = [values(config) for config in prune(list(tuning.configs), dict(named), **kwargs)]
    tuning.kept = [config for config in tuning.kept if values(config) in left] or tuning.kept
    note = (
        f"{tuning.name}'s configs are those that its early_config_prune keeps at the traced sizes. "
        "The port does not prune again at other sizes."
    )
    recorder.session.notes[note] = None
