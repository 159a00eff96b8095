"""The record of a target, and the registry of them.

A target is a package in `backends/` whose `__init__.py` defines `TARGET`. The rest of max_evol asks
that record, and never compares a target's name. Reading it imports none of the compiler.
"""

import functools
import importlib
import pkgutil
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from max_evol.compiler import backends

AUTO = "auto"  # what `--target` takes besides a target's name

type Platform = Literal["cuda", "tpu"]


@dataclass(frozen=True)
class Mix:
    """The two targets that another one chooses between, for each kernel."""

    main: str
    other: str
    knob: str  # after a kernel's prefix, it moves that kernel to `other`


@dataclass(frozen=True)
class Target:
    """What the rest of max_evol needs to know about one back end."""

    name: str  # as `--target` takes it
    title: str
    package: str  # its `backend` module compiles for the target
    checks: str  # "module:name" of its `TargetChecks`, which a candidate's worker imports
    pallas_module: str  # the module of `jax.experimental.pallas` that its ports import
    platform: Platform
    # Its place in the order that `--target auto` tries. None leaves it out.
    auto_rank: int | None = None
    # The cards that can run it, as a family's name and a pattern for a device's name.
    cards: tuple[str, str] | None = None
    deprecation: str | None = None  # what to tell a user who gets a port for it
    # Whether Pallas picks it, on its platform, for a `pallas_call` that names no back end.
    pallas_default: bool = False
    # What people call `pallas_module`, for the docs index. The first is the one shown.
    pallas_aliases: tuple[str, ...] = ()
    docs_folder: str | None = None  # the folder of JAX's docs that is about it alone
    mix: Mix | None = None  # if it has no back end of its own

    @property
    def parts(self) -> tuple[str, ...]:
        """The targets whose kernels its ports have."""
        return (self.mix.main, self.mix.other) if self.mix else (self.name,)

    @property
    def pallas_import(self) -> str:
        """The full name of `pallas_module`."""
        return f"jax.experimental.pallas.{self.pallas_module}"

    def unmet_need(self, device: str) -> str | None:
        """Return why this card cannot run the target, or None. On "cpu" any card is assumed."""
        if self.cards is None or device == "cpu" or re.search(self.cards[1], device):
            return None
        return f"{self.name} needs a {self.cards[0]} card, and this is {device}"


@functools.cache
def targets() -> dict[str, Target]:
    """Return every target by name."""
    packages = pkgutil.iter_modules(backends.__path__, f"{backends.__name__}.")
    found = [importlib.import_module(each.name).TARGET for each in packages if each.ispkg]
    return {target.name: target for target in sorted(found, key=lambda target: target.name)}


def back_ends() -> list[Target]:
    """Return the targets that are no mix of others."""
    return [target for target in targets().values() if not target.mix]


def target_choices() -> tuple[str, ...]:
    """Return what `--target` takes. A pair asks for one module with a port for each."""
    gpus, tpus = ([t.name for t in back_ends() if t.platform == p] for p in ("cuda", "tpu"))
    return (AUTO, *targets(), *(f"{gpu},{tpu}" for gpu in gpus for tpu in tpus))


def targets_to_try(choice: str) -> list[str]:
    """Return the names of the targets that a value of `--target` stands for, in order."""
    if choice != AUTO:
        return choice.split(",")
    ranks = {name: each.auto_rank for name, each in targets().items() if each.auto_rank is not None}
    return sorted(ranks, key=ranks.__getitem__)


def pallas_default(platform: Platform) -> Target:
    """Return the target of a `pallas_call` that names no back end."""
    return next(t for t in targets().values() if t.platform == platform and t.pallas_default)


def in_words(names: Iterable[str]) -> str:
    """Join names for a message, as in "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last
