"""Joins a source's ports for a GPU and for a TPU into one module.

Each keeps its text. What both define alike is written once, and any other name that both have gets
its platform's ending. The source's functions then pick by the platform that they are lowered for.
"""

import re
from collections.abc import Mapping

from max_evol.compiler.emit.definitions import runtime_definitions
from max_evol.compiler.emit.names import free_name
from max_evol.compiler.emit.port_text import EmittedPort, module_text, shared_names
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.syntax import docstring

_HELPERS = ("_FOR_CPU", "_by_platform", "_call_on_platform")
_IMPORTS = (
    *("import contextvars", "import dataclasses", "import functools"),
    *("from collections.abc import Callable", "from typing import Any"),
    *("import jax", "from jax import lax"),
)


def join_ports(gpu: str, tpu: str) -> str:
    """Return one module with both ports. Raise RefusedError if they cannot share one."""
    halves = {"cuda": EmittedPort(gpu), "tpu": EmittedPort(tpu)}
    first, second = halves.values()
    if "REQUIRES_X64" in {*first.defined, *second.defined}:
        raise RefusedError("one port needs `jax.enable_x64`, under which no TPU kernel compiles")
    shared = shared_names(first, second, own=("Config", "forward"))
    both = [name for name in first.defined if name in second.defined and name not in shared]
    entries = [name for name in both if first.is_entry(name) and second.is_entry(name)]
    taken = {*first.defined, *second.defined, *re.findall(r"\w+", gpu + tpu)}
    names: dict[str, dict[str, str]] = {}
    for platform, half in halves.items():
        # The checker knows the GPU's helpers by their names.
        own = [n for n in both if platform == "tpu" or not n.startswith("_") or n in entries]
        own += [n for n in ("Config", "SMALL_TILES") if n in half.defined]
        names[platform] = {name: free_name(_on(platform, name), taken) for name in own}
    parts = [first.text(each, names["cuda"]) for each in first.statements]
    parts.append("# The port for a TPU.")
    parts += [second.text(s, names["tpu"]) for s in second.statements if not s.names & shared]
    parts.append("# The source's functions, for whichever platform they are lowered for.")
    helpers = runtime_definitions("platforms")
    parts += [helpers[name] for name in _HELPERS if name not in {*first.defined, *second.defined}]
    parts += _entry_points(entries, names)
    return module_text(_docstring(halves), [*_IMPORTS, *first.imports, *second.imports], parts)


def _on(platform: str, name: str) -> str:
    if name == "Config":
        return f"{platform.capitalize()}Config"
    return f"{name}_{platform.upper() if name.isupper() else platform}"


def _entry_points(entries: list[str], names: Mapping[str, Mapping[str, str]]) -> list[str]:
    configs = {platform: own["Config"] for platform, own in names.items() if "Config" in own}
    fields = [f"    {platform}: {kind} | None = None" for platform, kind in configs.items()]
    config = ["@dataclasses.dataclass(frozen=True)", "class Config:", *(fields or ["    pass"])]
    small = [f"{p}={own['SMALL_TILES']}" for p, own in names.items() if "SMALL_TILES" in own]
    functions = (
        f"{n} = _by_platform(cuda={names['cuda'][n]}, tpu={names['tpu'][n]})" for n in entries
    )
    tiles = [f"SMALL_TILES = Config({', '.join(small)})"] if small else []
    return ["\n".join(config), "\n".join([*functions, *tiles])]


def _docstring(halves: Mapping[str, EmittedPort]) -> str:
    """Return the text before the notes, the notes that both have, and then each one's own."""
    split = {platform: re.split(r"\n(?=- )", half.docstring) for platform, half in halves.items()}
    (head, *ours), (other_head, *theirs) = split.values()
    lines = [head, other_head.rpartition("\n")[2]] if head != other_head else [head]
    lines.append("- Each function runs the port for the platform that it is lowered for.")
    lines += [note for note in ours if note in theirs]
    lines += [f"- On a GPU: {note[2:]}" for note in ours if note not in theirs]
    lines += [f"- On a TPU: {note[2:]}" for note in theirs if note not in ours]
    return docstring("\n".join(filter(None, lines)))
