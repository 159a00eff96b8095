"""A grid of one kernel's schedules, each timed once, over which searches can be replayed."""

import functools
import itertools
import json
import math
from dataclasses import dataclass
from pathlib import Path

from max_evol import wire
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Knob
from max_evol.tools.search.genomes import Genome

FORMAT_VERSION = 1
TABLES = Path(__file__).resolve().parent / "tables"


@dataclass(frozen=True)
class ScheduleTable:
    """`modules` and `tile_volumes` have an entry for each genome of `grid`."""

    kernel: str
    target: str
    device: str
    method: str
    knobs: tuple[Knob, ...]
    fixed: dict[str, Number]  # the values of the other knobs
    modules: tuple[int | None, ...]  # an index of `ms`. None: pruned, refused or not reached
    tile_volumes: tuple[int, ...]
    ms: tuple[float | None, ...]  # of each distinct module. None: it failed on the device
    format_version: int = FORMAT_VERSION

    @functools.cached_property
    def grid(self) -> dict[Genome, int]:
        """Every genome with its index. The last knob varies fastest."""
        product = itertools.product(*(knob.choices for knob in self.knobs))
        return {genome: index for index, genome in enumerate(product)}

    @functools.cached_property
    def best_ms(self) -> float:
        return min(filter(None, self.ms))

    def ms_of(self, genome: Genome) -> float:
        """Return a schedule's time, which is infinite if it has none."""
        module = self.modules[self.grid[genome]]
        return math.inf if module is None else self.ms[module] or math.inf

    def save(self, path: Path) -> None:
        fields = wire.encode(self).items()
        lines = (f'"{name}":{json.dumps(value, separators=(",", ":"))}' for name, value in fields)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def load(path: Path) -> ScheduleTable:
    """Read a table, or raise ValueError."""
    table = wire.loads(ScheduleTable, path.read_bytes())
    if table.format_version != FORMAT_VERSION:
        raise ValueError(f"it has format version {table.format_version}, not {FORMAT_VERSION}")
    if not len(table.modules) == len(table.tile_volumes) == len(table.grid):
        raise ValueError("it does not have one entry for each schedule of its grid")
    if not any(table.ms):
        raise ValueError("it has no time")
    return table
